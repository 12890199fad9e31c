//! Matches a component's exports to its wiring at load, and keeps the result for every invocation.

use std::collections::HashMap;

use prost_reflect::{DynamicMessage, Kind, MethodDescriptor};
use stagehost_contract::{Problems, Registry, StageWiring, TopicId, wit};
use wasmtime::component::types::{ComponentFunc, ComponentItem, Variant};
use wasmtime::component::{Component, ComponentExportIndex, Type, Val};

use crate::codec::{Content, mismatch, tuple};
use crate::interface::{Lift, fields};
use crate::{Decision, Outgoing, Reply, Status};

pub(crate) struct Plan {
    pub handle: ComponentExportIndex,
    /// The case for each consumed topic. A dead letter has its source's.
    pub consumes: HashMap<TopicId, (String, Content)>,
    pub methods: HashMap<String, Method>,
    /// The topics that the stage may publish to, by case.
    publishes: HashMap<String, (TopicId, Content)>,
}

pub(crate) struct Method {
    pub export: ComponentExportIndex,
    pub request: Content,
    response: Content,
}

impl Plan {
    pub fn new(
        component: &Component,
        registry: &Registry,
        stage: &StageWiring,
    ) -> Result<Self, Problems> {
        let (handle, payload) = function(component, None, "handle")
            .and_then(|(handle, ty)| Some((handle, payload_of(&ty)?)))
            .ok_or_else(|| {
                "it does not export the `handle` of a stage; build it from the contract's world"
                    .to_owned()
            })?;
        let mut problems = Problems::default();
        let mut case = |id: TopicId, is_needed: bool| {
            let topic = registry.topic(registry.topic(id).source);
            let name = wit::name(&topic.key);
            let Some(case) = payload.cases().find(|case| case.name == name) else {
                if is_needed {
                    problems
                        .push(format!("it has no payload case for `{}`; rebuild it", topic.key));
                }
                return None;
            };
            let kind = Kind::Message(topic.message.clone());
            let content = Content::plan(case.ty.as_ref(), &kind, topic.message.full_name());
            Some((name, content.map_err(|problem| problems.push(problem)).ok()?))
        };
        let consumes =
            stage.consumes.iter().filter_map(|&id| Some((id, case(id, true)?))).collect();
        let publishes = (stage.publishes.iter())
            .filter_map(|&id| case(id, false).map(|(name, content)| (name, (id, content))))
            .collect();

        let mut methods = HashMap::new();
        if let Some((service, _)) = &stage.service {
            match interface(component, &wit::name(service.name())) {
                None => {
                    problems.push(format!("it does not export the service {}", service.full_name()))
                }
                Some(interface) => {
                    for method in service.methods() {
                        // A method that is newer than the component answers UNIMPLEMENTED.
                        let name = wit::name(method.name());
                        let found = function(component, Some(&interface), &name);
                        match found.map(|(export, ty)| Method::plan(export, &ty, &method)) {
                            Some(Ok(plan)) => drop(methods.insert(method.name().to_owned(), plan)),
                            Some(Err(problem)) => problems.push(problem),
                            None => {}
                        }
                    }
                }
            }
        }
        problems.or(Self { handle, consumes, methods, publishes })
    }

    pub fn lift_decision(&self, val: Val) -> Result<Decision, String> {
        let Val::Variant(case, content) = val else { return Err(mismatch()) };
        match (case.as_str(), content) {
            ("ack", None) => Ok(Decision::Publish(Vec::new())),
            ("publish", Some(publishes)) => Ok(Decision::Publish(self.lift_publishes(*publishes)?)),
            ("hold", Some(hold)) => {
                let [delay_ms, reason, publishes] = fields(*hold)?;
                Ok(Decision::Hold {
                    delay_ms: Lift::lift(delay_ms)?,
                    reason: Lift::lift(reason)?,
                    publishes: self.lift_publishes(publishes)?,
                })
            }
            ("reject", Some(rejection)) => Ok(Decision::Reject(Lift::lift(*rejection)?)),
            _ => Err(mismatch()),
        }
    }

    pub fn lift_reply(&self, method: &Method, val: Val) -> Result<Result<Reply, Status>, String> {
        let (response, publishes) = match val {
            Val::Result(Err(Some(status))) => return Ok(Err(Lift::lift(*status)?)),
            Val::Result(Ok(Some(reply))) if method.response.is_present() => {
                let [response, publishes] = fields(*reply)?;
                (Some(response), publishes)
            }
            Val::Result(Ok(Some(publishes))) => (None, *publishes),
            _ => return Err(mismatch()),
        };
        let response: DynamicMessage = method.response.lift_message(response)?;
        Ok(Ok(Reply { response, publishes: self.lift_publishes(publishes)? }))
    }

    fn lift_publishes(&self, val: Val) -> Result<Vec<Outgoing>, String> {
        let Val::List(publishes) = val else { return Err(mismatch()) };
        let outgoing = |val| {
            let [Val::Variant(case, payload), envelope] = fields(val)? else {
                return Err(mismatch());
            };
            let (topic, content) = self.publishes.get(&case).ok_or_else(|| {
                format!(
                    "it may not publish to `{case}`; add that to its `publishes` in pipeline.toml"
                )
            })?;
            let payload = content.lift_message(payload.map(|payload| *payload))?;
            Ok(Outgoing { topic: *topic, payload, envelope: Lift::lift(envelope)? })
        };
        publishes.into_iter().map(outgoing).collect()
    }
}

impl Method {
    fn plan(
        export: ComponentExportIndex,
        ty: &ComponentFunc,
        method: &MethodDescriptor,
    ) -> Result<Self, String> {
        let Some(Type::Result(result)) = ty.results().next() else {
            return Err(format!("its `{}` does not return a result", method.name()));
        };
        let request = ty.params().nth(1).map(|(_, ty)| ty);
        let response = result.ok().and_then(|reply| tuple(&reply).into_iter().next());
        let content = |ty: Option<Type>, message: prost_reflect::MessageDescriptor| {
            Content::plan(ty.as_ref(), &Kind::Message(message.clone()), message.full_name())
        };
        let (request, response) =
            (content(request, method.input())?, content(response, method.output())?);
        Ok(Self { export, request, response })
    }
}

fn function(
    component: &Component,
    interface: Option<&ComponentExportIndex>,
    name: &str,
) -> Option<(ComponentExportIndex, ComponentFunc)> {
    match component.get_export(interface, name)? {
        (ComponentItem::ComponentFunc(ty), export) => Some((export, ty)),
        _ => None,
    }
}

/// An exported interface, whatever its package is called.
fn interface(component: &Component, name: &str) -> Option<ComponentExportIndex> {
    let ty = component.component_type();
    let mut exports = ty.exports(component.engine()).map(|(export, _)| export);
    let export = exports.find(|export| export.split(['/', '@']).nth(1) == Some(name))?;
    component.get_export_index(None, export)
}

fn payload_of(handle: &ComponentFunc) -> Option<Variant> {
    let params: Vec<Type> = handle.params().map(|(_, ty)| ty).collect();
    match (&params[..], handle.results().next()) {
        ([Type::Record(_), Type::Variant(payload)], Some(Type::Variant(decision))) => {
            let cases = decision.cases().map(|case| case.name);
            cases.eq(["publish", "ack", "hold", "reject"]).then(|| payload.clone())
        }
        _ => None,
    }
}
