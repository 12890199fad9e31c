//! The checks of wiring, components and settings that need no database.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::join_all;
use stagehost_contract::{Problems, Registry};
use stagehost_runtime::{Component, Runtime};

use super::{PipelineSource, Sources, Wasm};
use crate::message::check_key;
use crate::{Pipeline, Wiring};

impl Sources {
    /// All that a first start would refuse.
    pub async fn check(&self) -> Result<(), Problems> {
        let (wiring, mut problems) = self.wire();
        for (pipeline, source) in wiring.pipelines.iter().zip(&self.pipelines) {
            let compile = |(stage, own): (usize, &Arc<stagehost_contract::StageWiring>)| {
                Some(pipeline.compile(
                    &self.runtime,
                    stage,
                    source.components.as_ref()?.get(&*own.name)?,
                ))
            };
            let compiled =
                join_all(pipeline.registry.stages.iter().enumerate().filter_map(compile));
            compiled.await.into_iter().filter_map(Result::err).for_each(|own| problems.merge(own));
        }
        problems.or(())
    }

    /// No stage has a component yet.
    pub(super) fn wire(&self) -> (Wiring, Problems) {
        let mut problems = self.problems.clone();
        let compiled =
            self.pipelines.iter().map(|own| (own.manifest.clone(), own.contract.clone()));
        let registries = Registry::wire(&compiled.collect::<Vec<_>>(), &mut problems);
        let pipeline = |(registry, source): (_, &PipelineSource)| {
            Arc::new(Pipeline {
                aside: None.into(),
                definition: source.definition.clone(),
                registry: Arc::new(registry),
                settings: Arc::new(source.settings.clone()),
                scope_table: source.manifest.scopes.clone(),
                slots: Default::default(),
                readers: Default::default(),
            })
        };
        let pipelines: Vec<_> = registries.into_iter().zip(&self.pipelines).map(pipeline).collect();
        for (pipeline, scope) in pipelines
            .iter()
            .flat_map(|own| own.settings.declared_scopes().map(move |scope| (own, scope)))
        {
            if let Err(problem) = check_key("its name", scope) {
                problems.push(format!("{}: {problem}", pipeline.place(Some(scope))));
            }
        }
        let mut services = BTreeMap::new();
        for stage in pipelines.iter().flat_map(|pipeline| &pipeline.registry.stages) {
            if let Some((service, _)) = &stage.service
                && let Some(other) = services.insert(service.full_name(), &stage.name)
            {
                let (stage, service) = (&stage.name, service.full_name());
                problems
                    .push(format!("stages `{other}` and `{stage}` both serve {service}; keep one"));
            }
        }
        (
            Wiring { runtime: self.runtime.clone(), pipelines, bridges: self.bridges.clone() },
            problems,
        )
    }
}

impl Pipeline {
    /// Compiles a stage's component, and has it check the settings.
    pub(super) async fn compile(
        &self,
        runtime: &Arc<Runtime>,
        stage: usize,
        wasm: &Wasm,
    ) -> Result<Arc<Component>, Problems> {
        let Self { registry, settings, .. } = self;
        let (stage, mut problems) = (&registry.stages[stage], Problems::default());
        match Component::load(runtime, registry, stage, settings, wasm).await {
            Ok(component) => {
                for (scope, problem) in component.check_settings().await {
                    problems.push(format!("{}: {problem}", self.place(scope)));
                }
                problems.or(Arc::new(component))
            }
            Err(own) => {
                let stage = stage.manifest.written_name(&stage.name);
                problems.extend(&format!("pipeline `{}`: stage `{stage}`", registry.name), own);
                Err(problems)
            }
        }
    }

    /// Where the configuration has a scope's settings.
    fn place(&self, scope: Option<&str>) -> String {
        match self.scope_table.as_ref().zip(scope) {
            Some((table, scope)) => format!("[{table}.{}]", scope.escape_debug()),
            None => format!("[pipelines.{}]", self.registry.name),
        }
    }
}
