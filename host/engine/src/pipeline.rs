//! The pipelines as they are wired at one time.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use prost_reflect::MethodDescriptor;
use stagehost_contract::{Definition, Registry, TopicId, no_stage, suggest};
use stagehost_runtime::{Runtime, Settings};

use crate::Error;
use crate::bridge::Bridges;
use crate::cluster::Wanted;
use crate::swap::{Reader, Slot};

pub struct Wiring {
    pub runtime: Arc<Runtime>,
    pub pipelines: Vec<Arc<Pipeline>>,
    pub bridges: Bridges,
}

pub struct Pipeline {
    pub definition: Definition,
    pub registry: Arc<Registry>,
    pub settings: Arc<Settings>,
    /// The table of the configuration that declares its scopes.
    pub(crate) scope_table: Option<String>,
    /// Why this host leaves it to others, although it was told to run it.
    pub(crate) aside: Mutex<Option<String>>,
    /// In the order of the registry's stages, and replaced whole. Empty if this host does not run it.
    pub(crate) slots: RwLock<Arc<[Slot]>>,
    /// What state must stay readable. A delivery holds this from its check until it has submitted.
    pub(crate) readers: tokio::sync::RwLock<Vec<Reader>>,
}

impl Wiring {
    pub fn running(&self) -> impl Iterator<Item = &Arc<Pipeline>> {
        self.pipelines.iter().filter(|pipeline| pipeline.is_running())
    }

    pub fn pipeline(&self, name: &str) -> Result<&Arc<Pipeline>, Error> {
        let names = self.pipelines.iter().map(|pipeline| &*pipeline.registry.name);
        let found = self.pipelines.iter().find(|pipeline| &*pipeline.registry.name == name);
        found.ok_or_else(|| {
            Error::NotFound(format!("there is no pipeline `{name}`; {}", suggest(name, names)))
        })
    }

    /// Finds `pipeline/stage`, or a stage whose name only one pipeline uses.
    pub fn stage(&self, name: &str) -> Result<(&Arc<Pipeline>, usize), Error> {
        if let Some((pipeline, stage)) = name.split_once('/') {
            let pipeline = self.pipeline(pipeline)?;
            return Ok((pipeline, pipeline.registry.stage(stage).map_err(Error::NotFound)?));
        }
        let mut found = self
            .pipelines
            .iter()
            .filter_map(|pipeline| Some((pipeline, pipeline.registry.stage(name).ok()?)));
        match (found.next(), found.next()) {
            (Some(only), None) => Ok(only),
            (Some((first, _)), _) => Err(Error::Invalid(format!(
                "several pipelines have that stage; write `{}/{name}`",
                first.registry.name
            ))),
            (None, _) => {
                let stages = self.pipelines.iter().flat_map(|pipeline| &pipeline.registry.stages);
                Err(Error::NotFound(no_stage(name, stages)))
            }
        }
    }

    /// The full names of a stage's instances, or else just the name that is given.
    pub fn instances(&self, name: &str) -> Vec<String> {
        let (pipeline, stage) =
            name.split_once('/').map_or((None, name), |(own, stage)| (Some(own), stage));
        let of = |own: &Arc<Pipeline>| {
            let stages = own.registry.stages.iter().enumerate();
            let stages = stages.filter(|(_, own)| own.manifest.written_name(&own.name) == stage);
            Some(stages.map(|(place, _)| own.full_name(place)).collect::<Vec<_>>())
                .filter(|own| !own.is_empty())
        };
        let pipelines = self
            .pipelines
            .iter()
            .filter(|own| pipeline.is_none_or(|name| *own.registry.name == *name));
        let found = <[_; 1]>::try_from(pipelines.filter_map(of).collect::<Vec<_>>());
        found.map_or_else(|_| vec![name.to_owned()], |[only]| only)
    }

    /// As [`Self::stage`], for one that this host runs.
    pub fn slot(&self, name: &str) -> Result<(&Arc<Pipeline>, usize, Slot), Error> {
        let (pipeline, stage) = self.stage(name)?;
        let slot = pipeline.slot(stage).ok_or_else(|| pipeline.not_run())?;
        Ok((pipeline, stage, slot))
    }

    /// Each method that a stage implements, here or on another host, with that stage.
    pub fn methods(&self) -> impl Iterator<Item = (MethodDescriptor, &Arc<Pipeline>, usize)> {
        self.pipelines.iter().flat_map(|pipeline| {
            pipeline.registry.stages.iter().enumerate().flat_map(move |(stage, wiring)| {
                let methods = wiring.service.iter().flat_map(|(service, _)| service.methods());
                methods.map(move |method| (method, pipeline, stage))
            })
        })
    }
}

impl Pipeline {
    pub(crate) const OTHER_WIRING: &str =
        "its pipeline.toml or contract differs from that of other hosts";

    /// `pipeline/stage`.
    pub(crate) fn full_name(&self, stage: usize) -> String {
        format!("{}/{}", self.registry.name, self.registry.stages[stage].name)
    }

    pub fn slots(&self) -> Arc<[Slot]> {
        self.slots.read().clone()
    }

    pub fn is_running(&self) -> bool {
        !self.slots.read().is_empty() && self.aside.lock().is_none()
    }

    /// `None` if this host does not run the pipeline.
    pub fn slot(&self, stage: usize) -> Option<Slot> {
        self.slots().get(stage).filter(|_| self.is_running()).cloned()
    }

    pub fn why_aside(&self) -> Option<String> {
        self.aside.lock().clone()
    }

    pub(crate) fn stand_aside(&self, why: &str) {
        tracing::error!(
            pipeline = &*self.registry.name,
            why,
            "this host leaves a pipeline to the others"
        );
        *self.aside.lock() = Some(why.to_owned());
    }

    /// A scope's settings, or the pipeline's own. Fails for a scope that it does not declare.
    pub fn settings_of(&self, scope: Option<&str>) -> Result<&str, Error> {
        self.settings.of(scope).ok_or_else(|| {
            let (pipeline, scope) = (&self.registry.name, scope.unwrap_or_default());
            let fix = suggest(scope, self.settings.declared_scopes());
            Error::NotFound(format!("`{pipeline}` has no scope `{scope}`; {fix}"))
        })
    }

    /// A topic that an operator may publish to in this scope.
    pub fn open_topic(&self, key: &str, scope: &str) -> Result<TopicId, Error> {
        let topic = self.registry.by_key(key).map_err(Error::NotFound)?;
        if self.registry.topic(topic).source != topic {
            return Err(Error::Invalid("only a rejection makes a dead letter".to_owned()));
        }
        self.settings_of(Some(scope)).and(Ok(topic))
    }

    /// A scope's settings, if it gets any periodic message.
    pub(crate) fn settings_if_ticking(&self, scope: &str) -> Option<&str> {
        let mut all = self.registry.periodic.iter();
        self.settings
            .of(Some(scope))
            .filter(|settings| all.any(|(own, ..)| own.is_sent_with(settings)))
    }

    pub(crate) fn not_run(&self) -> Error {
        Error::Elsewhere(Wanted::Pipeline(self.registry.name.clone()))
    }
}
