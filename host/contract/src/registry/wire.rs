//! Builds registries from manifests and contracts, and collects the mistakes in them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use prost_reflect::{Kind, MessageDescriptor, ServiceDescriptor};

use super::{FAILED_IN_ROUTING, Registry, StageWiring, Topic, TopicId, check_name};
use crate::contract::check_topic_name;
use crate::manifest::TopicManifest;
use crate::{
    Consumer, Contract, DEAD_LETTER_SUFFIX, Manifest, Periodic, Problems, Retry, StageManifest,
    Unmatched, json, routing, suggest,
};

impl Registry {
    /// Wires up a host's pipelines together, since they may share topics. The registries hold what
    /// could be wired, so that components can be checked for the same report; they must not run
    /// while there are problems.
    pub fn wire(pipelines: &[(Manifest, Contract)], problems: &mut Problems) -> Vec<Self> {
        let mut registries: Vec<Self> = Vec::new();
        for (manifest, contract) in pipelines {
            let mut own = Problems::default();
            registries.push(Self::new(manifest, contract, &mut own));
            problems.extend(&format!("pipeline `{}`", manifest.name), own);
        }
        for (importer, (manifest, _)) in pipelines.iter().enumerate() {
            for (key, topic) in &manifest.topics {
                let Some(from) = &topic.from else { continue };
                if let Err(problem) = import(pipelines, &mut registries, importer, key, from) {
                    let pipeline = &manifest.name;
                    problems.push(format!("pipeline `{pipeline}`: topic `{key}`: {problem}"));
                }
            }
        }
        for (registry, (manifest, _)) in registries.iter_mut().zip(pipelines) {
            for (name, bridge) in &manifest.bridges {
                let mut own = Problems::default();
                registry.add_bridge(name, bridge, manifest, &mut own);
                problems.extend(&format!("[bridges.{name}]"), own);
            }
            registry.find_unmatched(manifest, problems);
        }
        registries
    }

    fn new(manifest: &Manifest, contract: &Contract, problems: &mut Problems) -> Self {
        let mut registry = Self {
            name: manifest.name.as_str().into(),
            contract: contract.clone(),
            retention: manifest.retention,
            stages: Vec::new(),
            bridges: Vec::new(),
            periodic: Vec::new(),
            expiry: manifest.expiry.clone(),
            topics: Vec::new(),
            keys: BTreeMap::new(),
        };
        check_name(&manifest.name, problems);
        for (key, message) in contract.topics() {
            let settings = manifest.topics.get(key).cloned().unwrap_or_default();
            registry.add_topic(key, message, settings, manifest.retry, problems);
        }
        for key in manifest.topics.keys().filter(|key| !contract.topics().contains_key(*key)) {
            let fix = suggest(key, contract.topics().keys().map(String::as_str));
            problems.push(format!("[topics]: the contract has no topic `{key}`; {fix}"));
        }
        let (consumers, mut routed) =
            (routing::consumers(manifest, contract, problems), manifest.clone());
        for (stage, consumers) in routed.stages.values_mut().zip(&consumers) {
            for key in consumers.iter().flat_map(|own| &own.bindings).flat_map(|own| &own.topics) {
                if !stage.consumes.contains(key) && contract.topics().contains_key(key) {
                    stage.consumes.push(key.clone());
                }
            }
        }
        for ((name, stage), consumers) in routed.stages.iter().zip(consumers) {
            let mut own = Problems::default();
            registry.add_stage(name, stage, consumers, &routed, &mut own);
            problems.extend(&format!("stage `{}`", stage.written_name(name)), own);
        }
        for prefix in manifest.expiry.iter().flat_map(|own| &own.prefixes) {
            let mut written = manifest.stages.values().flat_map(|stage| &stage.writes);
            if prefix.is_empty()
                || prefix.starts_with('.')
                || !written.any(|own| prefix.starts_with(own))
            {
                problems.push(format!("[[expiry]]: {prefix:?} must start with one of a stage's `writes`, and not with `.`"));
            }
        }
        for periodic in &manifest.periodic {
            if let Err(problem) = registry.add_periodic(periodic) {
                problems.push(format!("[[periodic]] `{}`: {problem}", periodic.topic));
            }
        }
        registry
    }

    fn find_unmatched(&mut self, manifest: &Manifest, problems: &mut Problems) {
        let is_unread = |own: &&mut Topic| {
            own.subscribers.is_empty() && own.importers.is_empty() && own.bridges.is_empty()
        };
        for topic in self.topics.iter_mut().filter(is_unread) {
            let exchanges =
                manifest.exchanges.iter().filter(|(_, own)| own.topics.contains(&topic.key));
            let strictest = exchanges.min_by_key(|(_, own)| own.unmatched);
            topic.unmatched = strictest.map(|(_, own)| own.unmatched);
            if let Some((name, _)) = strictest.filter(|(_, own)| own.unmatched == Unmatched::Refuse)
            {
                problems.push(format!(
                    "pipeline `{}`: exchange `{name}`: no binding matches `{}`; bind a queue to it, or set \
                     `unmatched` to \"dead-letter\" or \"discard\"",
                    self.name, topic.key
                ));
            }
        }
    }

    fn add_topic(
        &mut self,
        key: &str,
        message: &MessageDescriptor,
        settings: TopicManifest,
        retry: Retry,
        problems: &mut Problems,
    ) {
        let name = settings.name.as_deref().unwrap_or(key);
        if let Err(problem) = check_topic_name(name) {
            problems.push(problem);
        } else if let Some(other) = self.by_name(name) {
            let other = &self.topic(other).key;
            problems.push(format!("topics `{other}` and `{key}` are both named `{name}`"));
        }
        let source = TopicId(self.topics.len());
        let retry = settings.retry.unwrap_or(retry);
        for (suffix, wakeups, retry, dead_letters) in [
            ("", settings.wakeups, retry, Some(TopicId(source.0 + 1))),
            (DEAD_LETTER_SUFFIX, false, retry.for_dead_letters(), None),
        ] {
            self.keys.insert(format!("{key}{suffix}"), TopicId(self.topics.len()));
            self.topics.push(Topic {
                key: format!("{key}{suffix}"),
                name: format!("{name}{suffix}").into(),
                message: message.clone(),
                wakeups,
                retry,
                dead_letters,
                source,
                subscribers: Vec::new(),
                importers: Vec::new(),
                bridges: Vec::new(),
                unmatched: None,
            });
        }
    }

    fn add_stage(
        &mut self,
        name: &str,
        stage: &StageManifest,
        consumers: Vec<Consumer>,
        pipeline: &Manifest,
        problems: &mut Problems,
    ) {
        check_name(stage.written_name(name), problems);
        if stage.written_name(name) == FAILED_IN_ROUTING {
            problems.push(format!(
                "dead letters use the name `{FAILED_IN_ROUTING}`; give the stage another"
            ));
        }
        let stage = &as_inserted(stage, pipeline, problems);
        let mut resolve = |keys: &[String]| -> Vec<TopicId> {
            let ids = keys.iter().map(|key| self.by_key(key).map_err(|error| problems.push(error)));
            ids.flatten().collect::<BTreeSet<_>>().into_iter().collect()
        };
        let (consumes, publishes) = (resolve(&stage.consumes), resolve(&stage.publishes));
        for topic in publishes.iter().map(|&id| self.topic(id)) {
            if topic.dead_letters.is_none() {
                problems
                    .push(format!("cannot publish to `{}`; reject a message instead", topic.key));
            }
        }
        if stage.before.is_some() && !stage.consumers.is_empty() {
            problems.push("it reads the queues of the stage behind it; remove its `consumers`");
        } else if stage.consumes.is_empty()
            && stage.consumers.is_empty()
            && stage.service.is_none()
            && stage.before.is_none()
        {
            problems.push("it would never run; give it `consumes`, `consumers` or a `service`");
        }
        if stage.timeout.is_zero() || !(1..=4096).contains(&stage.memory_mib) {
            problems.push("`timeout` must be above 0, and `memory_mib` from 1 to 4096");
        }
        let service = stage.service.as_ref().and_then(|service| {
            let found = self.service(&service.name, &service.scope);
            let found = found.map_err(|problem| problems.push(problem)).ok()?;
            let methods: Vec<_> = found.methods().map(|own| own.name().to_owned()).collect();
            for name in
                service.read.iter().chain(&service.submit).filter(|own| !methods.contains(own))
            {
                let fix = suggest(name, methods.iter().map(String::as_str));
                problems.push(format!("{} has no method `{name}`; {fix}", service.name));
            }
            if let Some(field_name) = &service.roles {
                check_roles_field(&found, field_name)
                    .unwrap_or_else(|problem| problems.push(problem));
            }
            Some((found, service.scope.clone()))
        });
        // An inserted stage has no position of its own: it shares that of the stage behind it.
        for topic in consumes.iter().filter(|_| stage.before.is_none()) {
            self.topics[topic.0].subscribers.push(self.stages.len());
        }
        let manifest = stage.clone();
        let others = pipeline.stages.values().enumerate();
        let inserted = others
            .filter(|(_, other)| other.before.as_deref() == Some(name))
            .map(|(place, _)| place)
            .collect();
        self.stages.push(Arc::new(StageWiring {
            name: name.into(),
            manifest,
            consumers,
            consumes,
            publishes,
            inserted,
            service,
        }));
    }

    fn service(&self, name: &str, scope: &str) -> Result<ServiceDescriptor, String> {
        let pool = self.contract.pool();
        let service = pool.get_service_by_name(name).ok_or_else(|| {
            let known: Vec<_> = pool.services().collect();
            let fix = suggest(name, known.iter().map(ServiceDescriptor::full_name));
            format!("the contract has no service `{name}`; {fix}")
        })?;
        let fields = service.methods().filter_map(|method| method.input().get_field_by_name(scope));
        let fields: Vec<_> = fields.collect();
        if fields.is_empty() || fields.iter().any(|f| f.kind() != Kind::String || f.is_list()) {
            return Err(format!(
                "`scope` must name a string field of {name}'s requests, not `{scope}`"
            ));
        }
        Ok(service)
    }

    fn add_periodic(&mut self, periodic: &Periodic) -> Result<(), String> {
        let topic = self.by_key(&periodic.topic)?;
        if periodic.every < Duration::from_millis(10) {
            return Err("`every` must be at least 10ms".to_owned());
        } else if !(1..=255).contains(&periodic.partition.len())
            || periodic.partition.contains(char::is_control)
        {
            return Err(
                "`partition` must have 1 to 255 bytes, and no control characters".to_owned()
            );
        } else if self.topic(topic).subscribers.is_empty() || self.topic(topic).source != topic {
            return Err(
                "ticks go to this pipeline's own stages, so name a topic that one of them consumes"
                    .to_owned(),
            );
        }
        let payload = serde_json::to_vec(&periodic.payload).map_err(|error| error.to_string())?;
        let payload = json::decode_request(&self.topic(topic).message, &payload);
        self.periodic.push((periodic.clone(), topic, payload.map_err(|error| error.to_string())?));
        Ok(())
    }
}

/// Fills in what a stage consumes if it stands before another.
fn as_inserted(
    stage: &StageManifest,
    pipeline: &Manifest,
    problems: &mut Problems,
) -> StageManifest {
    let mut stage = stage.clone();
    let Some(name) = &stage.before else { return stage };
    let consumers = || {
        pipeline
            .stages
            .iter()
            .filter(|(_, other)| other.before.is_none() && !other.consumes.is_empty())
    };
    match consumers().find(|(other, _)| *other == name) {
        None => {
            let fix = suggest(name, consumers().map(|(other, _)| other.as_str()));
            problems.push(format!(
                "`before` must name a stage that consumes a topic, not `{name}`; {fix}"
            ));
        }
        Some((_, behind)) if stage.consumes.is_empty() => {
            stage.consumes.clone_from(&behind.consumes)
        }
        Some((_, behind)) => {
            for key in stage.consumes.iter().filter(|key| !behind.consumes.contains(key)) {
                problems.push(format!("it stands before `{name}`, which does not consume `{key}`"));
            }
        }
    }
    stage
}

fn import(
    pipelines: &[(Manifest, Contract)],
    registries: &mut [Registry],
    importer: usize,
    key: &str,
    from: &str,
) -> Result<(), String> {
    let names = || pipelines.iter().map(|(manifest, _)| manifest.name.as_str());
    let exporter = names().position(|name| name == from).filter(|&found| found != importer);
    let exporter = exporter.ok_or_else(|| {
        format!("there is no other pipeline `{from}`; {}", suggest(from, names()))
    })?;
    if !pipelines[exporter].0.topics.get(key).is_some_and(|topic| topic.export) {
        return Err(format!("it is private to `{from}`; set `export = true` on it there"));
    }
    // A key that either contract lacks has been reported with that pipeline.
    let (Ok(ours), Ok(theirs)) =
        (registries[importer].by_key(key), registries[exporter].by_key(key))
    else {
        return Ok(());
    };
    let ours = registries[importer].topic(ours);
    let (read, written) = (&ours.message, &registries[exporter].topic(theirs).message);
    if read.full_name() != written.full_name() {
        let (read, written) = (read.full_name(), written.full_name());
        return Err(format!("it carries {written} in `{from}` but {read} here"));
    }
    let reader = (registries[importer].name.clone(), ours.name.clone());
    registries[exporter].topics[theirs.0].importers.push(reader);
    Ok(())
}

fn check_roles_field(service: &ServiceDescriptor, field_name: &str) -> Result<(), String> {
    let fields: Vec<_> = service
        .methods()
        .filter_map(|method| method.input().get_field_by_name(field_name))
        .collect();
    if fields.is_empty()
        || fields.iter().any(|field| field.kind() != Kind::String || !field.is_list())
    {
        let service_name = service.full_name();
        return Err(format!(
            "`roles` must name a repeated string field of {service_name}'s requests, not `{field_name}`"
        ));
    }
    Ok(())
}
