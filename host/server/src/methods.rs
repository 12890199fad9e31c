//! The methods that this host serves, whichever protocol calls them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use futures::future::BoxFuture;
use prost::Message;
use prost_reflect::{DynamicMessage, MethodDescriptor};
use stagehost_brokers::label::TRACE;
use stagehost_contract::{json, suggest};
use stagehost_engine::Error;
use stagehost_engine::cluster::Wanted;
use tonic::{Code, Status};

use crate::access::Caller;
use crate::access::audit::{self, Repeats};
use crate::access::policy::Policy;
use crate::metrics::CallMeters;
use crate::peers::{FORWARDED, Peers, Unanswered};
use crate::room::Room;
use crate::{Host, admin, not_taken};

/// Room for the largest payload, written as a JSON string.
const LARGEST_REQUEST: usize = 8 << 20;
/// Room for several components with an interpreter in each.
const LARGEST_DEPLOY: usize = 128 << 20;

/// They are looked up on each call, since a reload may change them.
pub(crate) struct Methods {
    pub host: Host,
    pub peers: Arc<Peers>,
    pub meters: CallMeters,
    repeats: Repeats,
    room: Room,
}

/// One call of a method.
#[derive(Clone)]
pub(crate) struct Method {
    pub descriptor: MethodDescriptor,
    pub methods: Arc<Methods>,
    pub caller: Caller,
    /// Another host sent it, and has checked and noted it.
    pub is_forwarded: bool,
    pub trace: Option<String>,
    policy: Policy,
    is_admin: bool,
}

impl Methods {
    pub fn new(host: Host, peers: Arc<Peers>) -> Self {
        let (meters, repeats, room) = Default::default();
        Self { host, peers, meters, repeats, room }
    }

    fn all(&self) -> Vec<MethodDescriptor> {
        let of_stages = self.host.engine.wiring();
        self.peers.admin.methods().chain(of_stages.methods().map(|(method, ..)| method)).collect()
    }

    /// Takes a path, as in `/package.Service/Method`. Fails unless the caller has the method's role.
    pub async fn open(
        self: &Arc<Self>,
        path: &str,
        caller: Caller,
        headers: &HeaderMap,
    ) -> Result<Arc<Method>, Status> {
        let (name, wiring) =
            (path.trim_start_matches('/').replace('/', "."), self.host.engine.wiring());
        let of_admin = self.peers.admin.methods().find(|own| own.full_name() == name);
        let of_stage = || {
            let (method, pipeline, stage) =
                wiring.methods().find(|(own, ..)| own.full_name() == name)?;
            Some((Policy::of_stage(&method, &pipeline.registry.stages[stage]), method, false))
        };
        let found = of_admin.map(|own| (Policy::of_admin(own.name()), own, true)).or_else(of_stage);
        let (policy, descriptor, is_admin) = found.ok_or_else(|| {
            let fix = suggest(&name, self.all().iter().map(MethodDescriptor::full_name));
            Status::unimplemented(format!("this host has no method {name}; {fix}"))
        })?;
        let trace = headers.get(TRACE).and_then(|value| Some(value.to_str().ok()?.to_owned()));
        let (methods, is_forwarded) = (self.clone(), headers.contains_key(FORWARDED));
        let method = Method { descriptor, methods, caller, is_forwarded, trace, policy, is_admin };
        match method.policy.check_role(&method.caller, method.descriptor.name()) {
            Ok(()) => Ok(Arc::new(method)),
            Err(refusal) => Err(method.deny(refusal).await),
        }
    }

    pub fn reflection(&self) -> tonic_reflection::server::Builder<'static> {
        let services = self.all().into_iter().map(|method| method.parent_service().clone());
        let services: BTreeMap<_, _> =
            services.map(|service| (service.full_name().to_owned(), service)).collect();
        services.into_iter().fold(
            tonic_reflection::server::Builder::configure(),
            |builder, (name, service)| {
                let file = service.parent_pool().file_descriptor_protos().cloned().collect();
                builder
                    .register_file_descriptor_set(prost_types::FileDescriptorSet { file })
                    .with_service_name(name)
            },
        )
    }
}

impl Method {
    pub fn largest_request(&self) -> usize {
        if self.is_admin && self.descriptor.name() == "Deploy" {
            LARGEST_DEPLOY
        } else {
            LARGEST_REQUEST
        }
    }

    pub async fn call(&self, mut request: DynamicMessage) -> Result<DynamicMessage, Status> {
        if let Err(refusal) = self.policy.check_reach(&self.caller, &request) {
            return Err(self.deny(refusal).await);
        }
        let started = Instant::now();
        if self.is_admin && self.policy.is_change && !self.is_forwarded {
            admin::sign(&mut request, &self.caller);
        }
        let answer = if self.is_audited(&request) {
            self.audited(request).await
        } else {
            self.route(request).await
        };
        let code = answer.as_ref().err().map_or(Code::Ok, Status::code);
        self.methods.meters.add(self.descriptor.name(), code, started.elapsed());
        answer
    }

    /// Calls an admin method on this call's behalf, on whichever host can answer it.
    pub fn delegate<T: Message + Default>(
        &self,
        name: &str,
        request: &impl Message,
    ) -> BoxFuture<'static, Result<T, Status>> {
        let (own, prepared) = (self.clone(), self.methods.peers.prepare(name, request));
        Box::pin(async move {
            let (descriptor, request) =
                prepared.ok_or_else(|| Status::internal("no such admin method"))?;
            let answer = Self { descriptor, is_admin: true, ..own }.route(request).await?;
            answer.transcode_to().map_err(|error| Status::internal(error.to_string()))
        })
    }

    fn is_publish(&self) -> bool {
        self.is_admin && self.descriptor.name().starts_with("Publish")
    }

    fn is_audited(&self, request: &DynamicMessage) -> bool {
        let is_trial =
            || request.get_field_by_name("is_trial").is_some_and(|own| own.as_bool() == Some(true));
        self.policy.is_change && !self.is_forwarded && !(self.is_publish() && is_trial())
    }

    async fn audited(&self, request: DynamicMessage) -> Result<DynamicMessage, Status> {
        let Methods { host: Host { engine, .. }, repeats, .. } = &*self.methods;
        let (actor, action) = (&*self.caller.name, self.descriptor.name());
        let kind = match action {
            _ if self.is_publish() => Some(audit::kind_of_publish(&engine.wiring(), &request)),
            "SignIn" | "SignOut" if self.is_admin => Some(action.to_owned()),
            _ => None,
        };
        let kind = kind.map(|kind| format!("{actor}\n{kind}"));
        if kind.as_ref().is_some_and(|kind| repeats.has(kind)) {
            return self.route(request).await;
        }
        let detail = audit::detail(&request);
        let entry =
            engine.audit(actor, action, &detail).await.map_err(|error| self.status(error))?;
        // What a scope does commits with the entry or after it. These have commits of their own.
        if self.is_admin && !self.is_publish() {
            engine.confirm_audit(&entry, None).await.map_err(|error| self.status(error))?;
        }
        let answer = self.route(request).await;
        let error = audit::error(&answer);
        match engine.confirm_audit(&entry, error).await {
            Ok(()) => {
                kind.filter(|_| error.is_none()).into_iter().for_each(|kind| repeats.add(kind))
            }
            Err(error) => {
                tracing::warn!(actor, action, detail, %error, "cannot complete an entry of the audit log")
            }
        }
        answer
    }

    async fn deny(&self, refusal: Status) -> Status {
        let (Methods { host, meters, repeats, .. }, action) =
            (&*self.methods, self.descriptor.name());
        meters.turn_away(refusal.code());
        let kind = format!("{}\nrefused {action}", self.caller.name);
        if self.policy.is_change
            && !repeats.has(&kind)
            && let Ok(entry) = host.engine.audit(&self.caller.name, action, "").await
        {
            repeats.add(kind);
            host.engine.confirm_audit(&entry, Some(refusal.message())).await.ok();
        }
        refusal
    }

    /// Makes the call here, or on the host that can. While none can, it waits for a take-over.
    async fn route(&self, mut request: DynamicMessage) -> Result<DynamicMessage, Status> {
        // The caller of a forwarded request is a host, which has set the original caller's roles.
        if !self.is_forwarded {
            self.policy.set_caller_roles(&self.caller, &mut request);
        }
        let Methods { host: Host { engine, .. }, peers, room, .. } = &*self.methods;
        // Operators and other hosts must get through, however busy it is.
        let is_counted = !self.is_admin || self.is_publish();
        let (bytes, request, started) = (request.encoded_len(), Arc::new(request), Instant::now());
        let enter = |shard| {
            is_counted
                .then(|| room.enter(shard, bytes))
                .transpose()
                .map_err(|error| self.status(error))
        };
        let (mut _place, mut has_looked) = (enter(None)?, false);
        loop {
            let wanted = match self.call_here(&request).await {
                Err(Error::Elsewhere(wanted)) if !self.is_forwarded => wanted,
                answer => return answer.map_err(|error| self.status(error)),
            };
            if let (Wanted::Shard(shard), false) = (&wanted, has_looked) {
                _place = enter(Some(shard.clone()))?;
            }
            let (view, own) = (engine.view().borrow().clone(), &engine.host().name);
            let (pipeline, owner) = match &wanted {
                Wanted::Shard(shard) => (&shard.pipeline, view.owners.get(shard)),
                Wanted::Pipeline(name) => (name, view.running(name).find(|host| host.name != *own)),
            };
            let cause = match owner.filter(|owner| owner.name != *own) {
                Some(owner) => match peers
                    .forward(owner, &self.descriptor, &request, self.trace.as_deref())
                    .await
                {
                    Ok(answer) => return Ok(answer),
                    Err(Unanswered::Status(status)) => return Err(status),
                    Err(Unanswered::NotTaken(cause)) => cause,
                },
                None if has_looked
                    && !engine.runs(pipeline)
                    && view.running(pipeline).next().is_none() =>
                {
                    return Err(Status::unavailable(format!(
                        "no host runs `{pipeline}`; start one that does"
                    )));
                }
                None => wanted.to_string(),
            };
            if started.elapsed() > engine.lease() * 2 + Duration::from_secs(5) {
                return Err(Status::unavailable(cause));
            }
            engine.look_again().await;
            has_looked = true;
        }
    }

    async fn call_here(&self, request: &Arc<DynamicMessage>) -> Result<DynamicMessage, Error> {
        let request = request.clone();
        if !self.is_admin {
            return self
                .methods
                .host
                .engine
                .call(&self.descriptor, request, self.trace.clone())
                .await;
        }
        // On a task of its own, so that a caller who hangs up cannot leave a change half made.
        let own = self.clone();
        let call = tokio::spawn(async move { admin::call(&own, &request).await });
        call.await.unwrap_or_else(|error| Err(Error::Failed(error.to_string())))
    }

    fn status(&self, error: Error) -> Status {
        let message = error.to_string();
        match error {
            Error::Invalid(_) | Error::Refused(_) => Status::invalid_argument(message),
            Error::NotFound(_) => Status::not_found(message),
            Error::Unavailable(_) | Error::Store(_) => Status::unavailable(message),
            Error::ShuttingDown | Error::Elsewhere(_) => not_taken(Status::unavailable(message)),
            Error::Busy(_) => Status::resource_exhausted(message),
            Error::Unimplemented(_) => Status::unimplemented(message),
            Error::Failed(reason) => {
                tracing::error!(method = self.descriptor.full_name(), reason, "a call failed");
                Status::internal(reason)
            }
            Error::Status(status) => self.with_details(status),
        }
    }

    fn with_details(&self, status: stagehost_runtime::Status) -> Status {
        let detail = |(name, text): &(String, String)| {
            let descriptor = self.descriptor.parent_pool().get_message_by_name(name)?;
            let value = json::decode_payload(&descriptor, text.as_bytes()).ok()?.encode_to_vec();
            Some(prost_types::Any { type_url: format!("type.googleapis.com/{name}"), value })
        };
        // The interface lists the codes in order, without OK.
        let code = status.code as i32 + 1;
        let details: Vec<_> = status.details.iter().filter_map(detail).collect();
        if details.is_empty() {
            return Status::new(Code::from(code), status.message);
        }
        let full = tonic_types::Status { code, message: status.message.clone(), details };
        Status::with_details(Code::from(code), status.message, full.encode_to_vec().into())
    }
}
