//! The admin service. Its methods are documented in `admin.proto`.

mod hosts;
mod messages;
mod named;
mod repairs;
mod routes;
mod stages;
mod tokens;
mod topics;
mod versions;

use std::sync::Arc;
use std::time::Duration;

use prost_reflect::{DynamicMessage, Value};
use stagehost_engine::{Engine, Error};

use self::hosts::*;
use self::messages::*;
use self::named::*;
use self::repairs::*;
use self::routes::*;
pub(crate) use self::stages::counted_stages;
use self::stages::*;
use self::tokens::*;
use self::topics::*;
use self::versions::*;
use crate::access::Caller;
use crate::methods::Method;
use crate::peers::Peers;

type Result<T> = std::result::Result<T, Error>;

/// How long a report waits for another host's part.
const FOR_REPORT: Duration = Duration::from_secs(2);

pub(crate) struct Context<'a> {
    pub host: &'a crate::Host,
    pub engine: &'a Arc<Engine>,
    pub peers: &'a Peers,
    /// Another host is asking, and wants only this one's part.
    pub is_forwarded: bool,
    pub method: &'a Method,
}

impl Context<'_> {
    /// The other hosts' parts of a report, as far as they answer.
    async fn gather<T: prost::Message + Default>(
        &self,
        method: &str,
        request: &impl prost::Message,
    ) -> Vec<T> {
        if self.is_forwarded {
            return Vec::new();
        }
        let answers = self.peers.ask_all(method, request, Some(FOR_REPORT)).await;
        answers.into_iter().filter_map(|(_, answer)| answer.ok()).collect()
    }
}

/// Puts the caller's true name before the one that a request gives.
pub(crate) fn sign(request: &mut DynamicMessage, caller: &Caller) {
    if let Some(Value::String(actor)) = request.get_field_by_name_mut("actor") {
        *actor = given(actor)
            .map_or(caller.name.to_string(), |own| format!("{} ({own:.100})", caller.name));
    }
}

pub(crate) async fn call(call: &Method, request: &DynamicMessage) -> Result<DynamicMessage> {
    let (host, peers, method) = (&call.methods.host, &*call.methods.peers, &call.descriptor);
    let cx = &Context {
        host,
        engine: &host.engine,
        peers,
        is_forwarded: call.is_forwarded,
        method: call,
    };
    let mut response = DynamicMessage::new(method.output());
    macro_rules! dispatch {
        ($($name:literal => $handler:ident),* $(,)?) => {
            match method.name() {
                $($name => {
                    let request = request.transcode_to().map_err(|error| Error::Invalid(error.to_string()))?;
                    response.transcode_from(&Box::pin($handler(cx, request)).await?)
                })*
                name => return Err(Error::Unimplemented(format!("this host lacks {name}"))),
            }
        };
    }
    let transcoded = dispatch! {
        "ListStages" => list_stages,
        "GetStage" => get_stage,
        "PauseStage" => pause_stage,
        "ResumeStage" => resume_stage,
        "Deploy" => deploy,
        "Rollback" => rollback,
        "Promote" => promote,
        "Abort" => abort,
        "Reload" => reload,
        "Record" => record,
        "GetRecordings" => get_recordings,
        "Publish" => publish,
        "ListMessages" => list_messages,
        "PublishBatch" => publish_batch,
        "ListTopics" => list_topics,
        "GetTopic" => get_topic,
        "ListLags" => list_lags,
        "CountMessages" => count_messages,
        "PurgeMessages" => purge_messages,
        "RequeueMessages" => requeue_messages,
        "RewindMessages" => rewind_messages,
        "RepairScope" => repair_scope,
        "ScanState" => scan_state,
        "GetWiring" => get_wiring,
        "ListRoutes" => list_routes,
        "ListBridges" => list_bridges,
        "GetSettings" => get_settings,
        "ResolveRef" => resolve_ref,
        "GetRunLog" => get_run_log,
        "ListHosts" => list_hosts,
        "EvictHost" => evict_host,
        "WhoAmI" => who_am_i,
        "SignIn" => sign_in,
        "SignOut" => sign_out,
        "CreateToken" => create_token,
        "ListTokens" => list_tokens,
        "RevokeToken" => revoke_token,
        "ListAudit" => list_audit,
        "Notify" => notify,
        "CatchUp" => catch_up,
    };
    transcoded.map(|()| response).map_err(|error| Error::Failed(error.to_string()))
}

fn page_size(limit: u32) -> Result<u32> {
    match limit {
        0 => Ok(100),
        1..=1000 => Ok(limit),
        _ => Err(Error::Invalid("`limit` is at most 1,000; ask for one page after another".into())),
    }
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
