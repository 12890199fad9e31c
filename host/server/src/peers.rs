//! Calls to other hosts. Each is made with this host's own token, whose digest the others know.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::join_all;
use parking_lot::Mutex;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor, ServiceDescriptor};
use stagehost_api::Trust;
use stagehost_api::admin::{NotifyRequest, NotifyResponse, Scope};
use stagehost_brokers::label::TRACE;
use stagehost_engine::Engine;
use stagehost_store::Host;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::grpc::Dynamic;
use crate::{Access, digest};

/// On a request: it is from another host, and goes no further. It holds the digest of the name of
/// the host that it is meant for.
pub(crate) const FORWARDED: &str = "stagehost-forwarded";

/// On a refusal of such a request: nothing was done, so it can be tried elsewhere.
pub(crate) const NOT_TAKEN: &str = "stagehost-not-taken";

const TO_CONNECT: Duration = Duration::from_secs(2);

/// A notice only saves the wait for a poll.
const FOR_NOTICE: Duration = Duration::from_secs(3);

/// A host that has just left still answers what it took.
const AFTER_LEAVING: Duration = Duration::from_millis(500);

/// Room for another host to compile a large component.
const FOR_EACH_HOST: Duration = Duration::from_secs(60);

pub(crate) struct Peers {
    engine: Arc<Engine>,
    pub admin: ServiceDescriptor,
    access: watch::Receiver<Arc<Access>>,
    bearer: AsciiMetadataValue,
    /// By address, each with the settings that it was opened with.
    channels: Mutex<HashMap<String, (Channel, Arc<Access>)>>,
}

pub(crate) enum Unanswered {
    /// The host did nothing, for this reason.
    NotTaken(String),
    Status(Status),
}

impl Peers {
    pub fn new(host: &crate::Host, token: &str) -> anyhow::Result<Self> {
        let admin = DescriptorPool::decode(stagehost_api::ADMIN_DESCRIPTORS)?.services().next();
        Ok(Self {
            engine: host.engine.clone(),
            admin: admin.context("the admin service is not built in")?,
            access: host.access.clone(),
            bearer: format!("Bearer {token}").parse()?,
            channels: Mutex::default(),
        })
    }

    /// Waits for the answer for as long as the host has its leases.
    pub async fn forward(
        &self,
        host: &Host,
        method: &MethodDescriptor,
        request: &DynamicMessage,
        trace: Option<&str>,
    ) -> Result<DynamicMessage, Unanswered> {
        let (address, mut view) = (&host.address, self.engine.view());
        let unreachable = |cause: &dyn std::fmt::Display| {
            Unanswered::NotTaken(format!(
                "cannot reach the host at {address} ({cause}); if it is running, set its `advertise`"
            ))
        };
        let mut grpc =
            tonic::client::Grpc::new(self.channel(address).map_err(|error| unreachable(&error))?)
                .max_decoding_message_size(usize::MAX);
        let path = format!("/{}/{}", method.parent_service().full_name(), method.name());
        let path = path.parse().map_err(|error| unreachable(&error))?;
        let mut request = tonic::Request::new(request.clone());
        request.metadata_mut().insert("authorization", self.bearer.clone());
        request
            .metadata_mut()
            .insert(FORWARDED, digest(&host.name).parse().map_err(|error| unreachable(&error))?);

        if let Some(trace) = trace.and_then(|trace| trace.parse().ok()) {
            request.metadata_mut().insert(TRACE, trace);
        }
        let call = async {
            grpc.ready().await.map_err(|error| unreachable(&error))?;
            grpc.unary(request, path, Dynamic(method.output())).await.map_err(|status| {
                let mut causes = std::iter::successors(status.source(), |cause| (*cause).source());
                if causes.any(|cause| cause.is::<tonic::ConnectError>()) {
                    unreachable(&status.message())
                } else if status.metadata().contains_key(NOT_TAKEN) {
                    Unanswered::NotTaken(format!(
                        "the host at {address} said: {}",
                        status.message()
                    ))
                } else if status.source().is_some() {
                    Unanswered::Status(lost(address))
                } else {
                    let (message, details) = (status.message(), status.details().to_vec());
                    Unanswered::Status(Status::with_details(status.code(), message, details.into()))
                }
            })
        };
        let is_gone = async {
            let is_there = |own: &Arc<Host>| own.name == host.name && own.address == *address;
            while view.borrow_and_update().hosts.iter().any(is_there) && self.engine.is_connected()
            {
                tokio::time::timeout(TO_CONNECT, view.changed()).await.ok();
            }
            tokio::time::sleep(AFTER_LEAVING).await;
        };
        tokio::select! {
            answered = call => answered.map(tonic::Response::into_inner),
            () = is_gone => Err(Unanswered::Status(lost(address))),
        }
    }

    /// Calls an admin method on every other host. Returns the answers of those that could be reached.
    pub async fn ask_all<T: Message + Default>(
        &self,
        method: &str,
        request: &impl Message,
        patience: Option<Duration>,
    ) -> Vec<(Arc<Host>, Result<T, Status>)> {
        let ask = |host: Arc<Host>| async move {
            let answer =
                self.ask(&host, method, request, patience.unwrap_or(FOR_EACH_HOST)).await?;
            Some((host, answer))
        };
        join_all(self.engine.peers().into_iter().map(ask)).await.into_iter().flatten().collect()
    }

    /// Sends the engine's notices until `stop`, and then its last.
    pub async fn send_notices(self: Arc<Self>, stop: CancellationToken) {
        let sending = tokio_util::task::TaskTracker::new();
        while !sending.is_closed() {
            if stop.run_until_cancelled(self.engine.has_notices()).await.is_none() {
                sending.close();
            }
            for (host, notice) in self.engine.take_notices() {
                let scopes = notice.scopes.into_iter();
                let scopes = scopes.map(|id| Scope {
                    pipeline: id.pipeline.to_string(),
                    name: id.scope.to_string(),
                });
                let (peers, request) =
                    (self.clone(), NotifyRequest { look: notice.look, scopes: scopes.collect() });
                sending.spawn(async move {
                    peers.ask::<NotifyResponse>(&host, "Notify", &request, FOR_NOTICE).await
                });
            }
        }
        sending.wait().await;
    }

    /// An admin method, and a request for it.
    pub fn prepare(
        &self,
        method: &str,
        request: &impl Message,
    ) -> Option<(MethodDescriptor, DynamicMessage)> {
        let method = self.admin.methods().find(|own| own.name() == method)?;
        let request = DynamicMessage::decode(method.input(), &request.encode_to_vec()[..]).ok()?;
        Some((method, request))
    }

    /// `None` if the host cannot be reached.
    pub async fn ask<T: Message + Default>(
        &self,
        host: &Host,
        method: &str,
        request: &impl Message,
        patience: Duration,
    ) -> Option<Result<T, Status>> {
        let (method, request) = self.prepare(method, request)?;
        match tokio::time::timeout(patience, self.forward(host, &method, &request, None))
            .await
            .ok()?
        {
            Ok(answer) => answer.transcode_to().ok().map(Ok),
            Err(Unanswered::Status(status)) => Some(Err(status)),
            Err(Unanswered::NotTaken(_)) => None,
        }
    }

    fn channel(&self, address: &str) -> Result<Channel, String> {
        let (mut channels, access) = (self.channels.lock(), self.access.borrow().clone());
        if let Some((channel, _)) =
            channels.get(address).filter(|(_, own)| Arc::ptr_eq(own, &access))
        {
            return Ok(channel.clone());
        }
        let peers = self.engine.peers();
        channels.retain(|known, _| peers.iter().any(|peer| peer.address == *known));
        let endpoint = match &access.tls {
            Some(tls) => tls.trust.endpoint(&format!("https://{address}")),
            None => Trust::default().endpoint(address),
        };
        let endpoint = endpoint?.connect_timeout(TO_CONNECT);
        // Without pings, a connection to a machine that lost its power would be used for ever.
        let lease = self.engine.lease();
        let channel =
            endpoint.http2_keep_alive_interval(lease).keep_alive_timeout(lease).connect_lazy();
        channels.insert(address.to_owned(), (channel.clone(), access));
        Ok(channel)
    }
}

fn lost(address: &str) -> Status {
    Status::new(
        Code::Unavailable,
        format!(
            "the host at {address} did not answer, and the call may or may not have taken effect"
        ),
    )
}
