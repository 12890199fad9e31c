//! Where messages go, as an operator is shown it.

use std::sync::Arc;

use crate::{Binding, Consumer, Registry, Unmatched};

pub struct Route<'a> {
    pub to: Destination,
    /// Unless it gets the topics by name.
    pub through: Option<(&'a Consumer, &'a Binding)>,
    pub topics: Vec<String>,
}

pub enum Destination {
    Stage(Arc<str>),
    Pipeline(Arc<str>),
    Bridge(Arc<str>),
    DeadLetters,
    Nowhere,
}

impl Registry {
    /// Every route, or those that `key` takes. A key that the contract lacks is tried on every exchange.
    pub fn routes(&self, key: Option<&str>) -> Vec<Route<'_>> {
        let mut routes = Vec::new();
        for stage in &self.stages {
            let (to, mut named) =
                (|| Destination::Stage(stage.name.clone()), stage.manifest.consumes.clone());
            for consumer in &stage.consumers {
                for binding in &consumer.bindings {
                    named.retain(|own| !binding.topics.contains(own));
                    let through = Some((consumer, binding));
                    routes.push(Route { to: to(), through, topics: binding.topics.clone() });
                }
            }
            routes.extend((!named.is_empty()).then(|| Route {
                to: to(),
                through: None,
                topics: named,
            }));
        }
        for topic in self.topics() {
            let importers =
                topic.importers.iter().map(|(name, _)| Destination::Pipeline(name.clone()));
            let unmatched = topic.unmatched.map(|own| match own {
                Unmatched::DeadLetter => Destination::DeadLetters,
                _ => Destination::Nowhere,
            });
            let all = importers
                .chain(topic.bridges.iter().cloned().map(Destination::Bridge))
                .chain(unmatched);
            routes.extend(all.map(|to| Route {
                to,
                through: None,
                topics: vec![topic.key.clone()],
            }));
        }
        let is_known = key.is_some_and(|key| self.find(key).is_some());
        routes.retain(|route| match (key, route.through) {
            (None, _) => true,
            (Some(key), Some((_, binding))) if !is_known => {
                binding.r#type.matches(&binding.key, key)
            }
            (Some(key), _) => route.topics.iter().any(|own| own == key),
        });
        routes
    }
}
