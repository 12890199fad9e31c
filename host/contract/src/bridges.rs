//! Which topics leave for outside systems, and which come in from them.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::registry::check_name;
use crate::{BridgeManifest, Manifest, Problems, Registry, TopicId};

#[derive(Debug)]
pub struct BridgeWiring {
    pub name: Arc<str>,
    pub is_inbound: bool,
    pub topics: Vec<TopicId>,
}

impl Registry {
    /// The pipeline's importers must be known by now.
    pub(crate) fn add_bridge(
        &mut self,
        name: &str,
        BridgeManifest { send, receive, instead_of }: &BridgeManifest,
        manifest: &Manifest,
        problems: &mut Problems,
    ) {
        check_name(name, problems);
        if send.is_empty() == receive.is_empty() {
            return problems.push("it goes one way; name its topics in either `send` or `receive`");
        }
        let (name, is_inbound) = (Arc::<str>::from(name), send.is_empty());
        let (mut topics, mut is_replacing) = (Vec::new(), false);
        for key in send.iter().chain(receive).collect::<BTreeSet<_>>() {
            let Ok(id) = self.by_key(key).map_err(|problem| problems.push(problem)) else {
                continue;
            };
            let own = manifest.topics.get(key);
            if !own.is_some_and(|own| own.export || (is_inbound && own.from.is_some())) {
                let pipeline = &self.name;
                problems.push(format!(
                    "`{pipeline}` does not export `{key}`; set `export = true` on it there"
                ));
            }
            topics.push(id);
            if !is_inbound {
                let topic = self.topic_mut(id);
                topic.bridges.push(name.clone());
                let is_replaced = |(own, _): &mut (Arc<str>, _)| instead_of.as_deref() == Some(own);
                is_replacing |= topic.importers.extract_if(.., is_replaced).count() > 0;
            }
        }
        if let Some(pipeline) = instead_of.as_ref().filter(|_| !is_replacing) {
            problems.push(format!(
                "`instead_of` names `{pipeline}`, which gets nothing that the bridge sends"
            ));
        }
        self.bridges.push(Arc::new(BridgeWiring { name, is_inbound, topics }));
    }
}
