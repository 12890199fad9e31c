//! Listing the hosts, and what they ask of each other.

use stagehost_api::admin::*;
use stagehost_contract::suggest;
use stagehost_engine::Error;
use stagehost_engine::cluster::Notice;
use stagehost_store::ScopeId;

use super::{Context, FOR_REPORT, Result};

pub async fn list_hosts(cx: &Context<'_>, _: ListHostsRequest) -> Result<ListHostsResponse> {
    let store = cx.engine.flushed_store().await.ok();
    let view = cx.engine.view().borrow().clone();
    // The view is worth having while the database is away.
    let left = match store.filter(|store| store.is_shared) {
        Some(store) => store.leases_left_ms().await.unwrap_or_default(),
        None => Vec::new(),
    };
    let hosts = view.hosts.iter().map(|host| {
        let pipeline = |(name, files): (&String, &String)| {
            let own = view
                .owners
                .iter()
                .filter(|(shard, owner)| *shard.pipeline == **name && owner.name == host.name);
            let mut shard_numbers: Vec<_> = own.map(|(shard, _)| shard.number).collect();
            shard_numbers.sort_unstable();
            HostedPipeline {
                name: name.clone(),
                shards: shard_numbers.len() as u32,
                files: files.clone(),
                takes_shards: host.pipelines.iter().any(|own| **own == **name),
                shard_numbers,
            }
        };
        let left_ms = left.iter().find(|(name, _)| *name == host.name).map(|(_, left_ms)| left_ms);
        Host {
            name: host.name.clone(),
            address: host.address.clone(),
            pipelines: host.files.iter().map(pipeline).collect(),
            silent_ms: left_ms
                .map_or(0, |left_ms| (cx.engine.lease().as_millis() as i64 - left_ms).max(0)),
        }
    });
    Ok(ListHostsResponse { hosts: hosts.collect() })
}

pub async fn evict_host(
    cx: &Context<'_>,
    EvictHostRequest { name }: EvictHostRequest,
) -> Result<EvictHostResponse> {
    let view = cx.engine.view().borrow().clone();
    let host =
        view.hosts.iter().find(|host| host.name == name || host.address == name).ok_or_else(
            || {
                Error::NotFound(format!(
                    "there is no host `{name}`; {}",
                    suggest(&name, view.hosts.iter().map(|own| &*own.name))
                ))
            },
        )?;
    // One that runs would go on acting for its shards until it next spoke to the database.
    let answer = async || {
        cx.peers.ask::<NotifyResponse>(host, "Notify", &NotifyRequest::default(), FOR_REPORT).await
    };
    if host.name == cx.engine.host().name || matches!(answer().await, Some(Ok(_))) {
        return Err(Error::Invalid(format!(
            "`{name}` still answers; SIGTERM has it hand its shards over"
        )));
    }
    cx.engine.expel(&host.name).await.and(Ok(EvictHostResponse {}))
}

pub async fn notify(cx: &Context<'_>, request: NotifyRequest) -> Result<NotifyResponse> {
    let scopes = request.scopes.into_iter().filter(|own| stagehost_engine::is_key(&own.name));
    let scopes =
        scopes.map(|own| ScopeId { pipeline: own.pipeline.into(), scope: own.name.into() });
    cx.engine.heed(Notice { look: false, scopes: scopes.collect() });
    if request.look {
        cx.engine.look_again().await;
    }
    Ok(NotifyResponse {})
}

pub async fn catch_up(cx: &Context<'_>, request: CatchUpRequest) -> Result<CatchUpResponse> {
    let was_held = cx.engine.hurry(&request.resumed);
    cx.engine.catch_up().await.map(|()| CatchUpResponse { was_held })
}

/// Has every host take in a change before its caller hears of it. One that is out of reach finds it
/// by itself. Returns whether any was holding the `resumed` stage.
pub async fn spread(cx: &Context<'_>, resumed: &str) -> bool {
    let request = CatchUpRequest { resumed: resumed.to_owned() };
    let answers = cx.peers.ask_all::<CatchUpResponse>("CatchUp", &request, None).await;
    answers.into_iter().any(|(_, answer)| answer.is_ok_and(|own| own.was_held))
}
