//! One version of a stage: compiled, checked against its wiring, and invoked.

use std::collections::BTreeMap;
use std::sync::Arc;

use prost_reflect::DynamicMessage;
use stagehost_contract::{Binding, Capability, Consumer, Problems, Registry, StageWiring, TopicId};
use wasmtime::component::{ComponentExportIndex, InstancePre, Val};
use wasmtime::format_err;

use crate::bindings::HostedPre;
use crate::guest::{Guest, Spares};
use crate::instance::Instance;
use crate::interface::Lower;
use crate::plan::Plan;
use crate::{
    Call, Decision, Delivery, Description, Reply, Runtime, Settings, Status, Transaction, Wasm,
};

const CAPABILITIES: [(Capability, &str); 3] = [
    (Capability::Git, "stagehost:stage/git@"),
    (Capability::Commands, "stagehost:stage/commands@"),
    (Capability::Http, "wasi:http/outgoing-handler@"),
];

pub struct Component {
    pub description: Description,
    host: Arc<Host>,
    pre: InstancePre<Instance>,
    plan: Arc<Plan>,
    spares: Spares,
}

/// What the instances of one component share.
#[derive(Clone)]
pub(crate) struct Host {
    pub runtime: Arc<Runtime>,
    pub pipeline: Arc<str>,
    pub stage: Arc<StageWiring>,
    pub settings: Arc<Settings>,
}

/// An invocation that gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// The guest trapped, passed a limit or broke the interface.
    #[error("{0}")]
    Failed(String),
    /// Only another version could handle it: this one would have to guess.
    #[error("{0}; deploy a version that fits")]
    Outdated(String),
}

impl Component {
    /// Compiles a stage's component, and reports every way in which it does not fit its wiring.
    pub async fn load(
        runtime: &Arc<Runtime>,
        registry: &Registry,
        stage: &Arc<StageWiring>,
        settings: &Arc<Settings>,
        wasm: &Wasm,
    ) -> Result<Self, Problems> {
        let (sandbox, wasm) = (runtime.sandbox.clone(), wasm.clone());
        let compile = move || sandbox.compile(&wasm);
        let turn = runtime.sandbox.compilations.acquire().await;
        let compiled =
            tokio::task::spawn_blocking(compile).await.map_err(|error| error.to_string())?;
        drop(turn);
        let component = compiled.map_err(|error| {
            format!("its file is no usable component ({error:#}); is it fully written, and built for wasm32-wasip2?")
        })?;
        let plan = Plan::new(&component, registry, stage)?;
        let unlinked = |error| format!("it does not fit this host's stage interface: {error:#}");
        let pre = runtime.sandbox.linker.instantiate_pre(&component).map_err(unlinked)?;
        let base = HostedPre::new(pre.clone()).map_err(unlinked)?;

        let mut problems = Problems::default();
        let ty = component.component_type();
        for (capability, interface) in CAPABILITIES {
            let is_used =
                ty.imports(component.engine()).any(|(import, _)| import.starts_with(interface));
            if is_used && !stage.manifest.capabilities.contains(&capability) {
                problems.push(format!("it uses `{capability}`; add that to its `capabilities`"));
            }
        }
        let own = |table| {
            Arc::new(Settings { pipeline: serde_json::json!(table).to_string(), scopes: None })
        };
        let host = Arc::new(Host {
            runtime: runtime.clone(),
            pipeline: registry.name.clone(),
            stage: stage.clone(),
            settings: stage.manifest.settings.as_ref().map_or_else(|| settings.clone(), own),
        });
        let description = (Guest::new(&host, None).await)
            .run(async |store| {
                base.instantiate_async(&mut *store).await?.call_describe(store).await
            })
            .await;
        let description = description.map_err(|fault| format!("`describe` failed: {fault}"))?;
        for key in stage.manifest.consumes.iter().filter(|key| !description.consumes.contains(key))
        {
            let name = &description.name;
            let mut bindings = stage
                .consumers
                .iter()
                .flat_map(|own| own.bindings.iter().map(move |binding| (own, binding)));
            problems.push(match bindings.find(|(_, binding)| binding.topics.contains(key)) {
                None => format!("it is wired to `{key}`, which the component `{name}` does not consume"),
                Some((Consumer { queue, .. }, Binding { exchange, .. })) => format!(
                    "its queue `{queue}` gets `{key}` from `{exchange}`, which the component `{name}` cannot \
                     decode; narrow the binding, or read another queue"
                ),
            });
        }
        for key in
            description.publishes.iter().filter(|key| !stage.manifest.publishes.contains(key))
        {
            problems.push(format!("it publishes to `{key}`; add that to its `publishes`"));
        }
        for shape in description.shapes.iter().filter(|shape| !shape.reads.contains(&shape.writes))
        {
            problems.push(format!("it could not read its own state under {:?}", shape.prefix));
        }
        problems.or(Self {
            description,
            host,
            pre,
            plan: Arc::new(plan),
            spares: Spares::default(),
        })
    }

    /// The same code with other settings, which it has not checked.
    pub fn with_settings(&self, settings: Settings) -> Self {
        let host = Arc::new(Host { settings: Arc::new(settings), ..Host::clone(&self.host) });
        Self {
            description: self.description.clone(),
            host,
            pre: self.pre.clone(),
            plan: self.plan.clone(),
            spares: Spares::default(),
        }
    }

    pub fn wiring(&self) -> &Arc<StageWiring> {
        &self.host.stage
    }

    /// Its own, if it has any, and otherwise its pipeline's.
    pub fn settings(&self) -> &Settings {
        &self.host.settings
    }

    /// Has the component check the settings of each scope. Returns the problems by scope.
    pub async fn check_settings(&self) -> Vec<(Option<&str>, String)> {
        let settings = &self.host.settings;
        // Many scopes have the same settings.
        let distinct: BTreeMap<&str, Option<&str>> = match &settings.scopes {
            Some(scopes) => scopes.iter().map(|(scope, json)| (&**json, Some(&**scope))).collect(),
            None => [(&*settings.pipeline, None)].into(),
        };
        let mut problems = Vec::new();
        for (json, scope) in distinct {
            let mut guest = Guest::new(&self.host, None).await;
            let found = guest.run(async |store| {
                let base = HostedPre::new(self.pre.clone())?.instantiate_async(&mut *store).await?;
                base.call_check(store, json).await
            });
            let failed =
                |fault| vec![format!("`{}` could not check it: {fault}", self.host.stage.name)];
            problems
                .extend(found.await.unwrap_or_else(failed).into_iter().map(|found| (scope, found)));
        }
        problems
    }

    pub async fn handle(
        &self,
        transaction: Arc<dyn Transaction>,
        delivery: Delivery,
        topic: TopicId,
        payload: &DynamicMessage,
    ) -> Result<Decision, Fault> {
        let (case, content) = (self.plan.consumes.get(&topic))
            .ok_or_else(|| Fault::Outdated("the component does not consume this topic".into()))?;
        let payload = content.lower_message(payload).map_err(Fault::Outdated)?;
        let params = [delivery.lower(), Val::Variant(case.clone(), payload.map(Box::new))];
        let decision = self.call_export(Some(transaction), &self.plan.handle, &params).await?;
        self.plan.lift_decision(decision).map_err(Fault::Failed)
    }

    pub async fn call(
        &self,
        transaction: Option<Arc<dyn Transaction>>,
        call: Call,
        method: &str,
        request: &DynamicMessage,
    ) -> Result<Result<Reply, Status>, Fault> {
        let method = (self.plan.methods.get(method))
            .ok_or_else(|| Fault::Outdated(format!("the component has no method {method}")))?;
        let request = method.request.lower_message(request).map_err(Fault::Outdated)?;
        let params: Vec<Val> = [call.lower()].into_iter().chain(request).collect();
        let reply = self.call_export(transaction, &method.export, &params).await?;
        self.plan.lift_reply(method, reply).map_err(Fault::Failed)
    }

    async fn call_export(
        &self,
        transaction: Option<Arc<dyn Transaction>>,
        export: &ComponentExportIndex,
        params: &[Val],
    ) -> Result<Val, Fault> {
        let (mut guest, warm) = match self.spares.take(&transaction) {
            Some((guest, instance)) => (guest, Some(instance)),
            None => (Guest::new(&self.host, transaction).await, None),
        };
        let called = guest.run(async |store| {
            let instance = match warm {
                Some(instance) => instance,
                None => self.pre.instantiate_async(&mut *store).await?,
            };
            let function = instance.get_func(&mut *store, export);
            let function = function.ok_or_else(|| format_err!("a planned export is missing"))?;
            let mut results = [Val::Bool(false)];
            function.call_async(store, params, &mut results).await?;
            Ok((results, instance))
        });
        let ([result], instance) = called.await?;
        self.spares.offer(guest, instance);
        Ok(result)
    }
}
