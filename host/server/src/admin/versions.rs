//! Deploys, trials and recordings.

use std::sync::Arc;

use stagehost_api::admin::*;
use stagehost_engine::Error;
use stagehost_engine::swap::{self, DEFAULT_PROBATION, Rollout, Upload, Wasm};

use super::hosts::spread;
use super::stages::stages_named;
use super::{Context, Result};

pub async fn deploy(cx: &Context<'_>, request: DeployRequest) -> Result<ChangeResponse> {
    let rollout =
        match request.rollout.unwrap_or(deploy_request::Rollout::Probation(DEFAULT_PROBATION)) {
            deploy_request::Rollout::Probation(probation) => Rollout::Serve { probation },
            deploy_request::Rollout::Shadow(_) => Rollout::Try(swap::Trial::Shadow),
            deploy_request::Rollout::Canary(Canary { scopes, percent }) => {
                if percent > 100 || (percent == 0 && scopes.is_empty()) {
                    return Err(Error::Invalid(
                        "a canary needs scopes, or a percentage from 1 to 100".to_owned(),
                    ));
                }
                Rollout::Try(swap::Trial::Canary { scopes, percent })
            }
        };
    let uploads = request
        .components
        .into_iter()
        .map(|own| Upload { stage: own.stage, wasm: Wasm::new(own.wasm, own.source) });
    changed(cx, cx.engine.deploy(uploads.collect(), rollout, &request.actor).await?).await
}

pub async fn rollback(cx: &Context<'_>, request: ChangeRequest) -> Result<ChangeResponse> {
    changed(cx, cx.engine.roll_back(meant(&request), &request.actor, &request.reason).await?).await
}

pub async fn promote(cx: &Context<'_>, request: ChangeRequest) -> Result<ChangeResponse> {
    changed(cx, cx.engine.promote(meant(&request), DEFAULT_PROBATION, &request.actor).await?).await
}

pub async fn abort(cx: &Context<'_>, request: ChangeRequest) -> Result<ChangeResponse> {
    changed(cx, cx.engine.abort(meant(&request), &request.actor).await?).await
}

pub async fn reload(cx: &Context<'_>, request: ReloadRequest) -> Result<ChangeResponse> {
    let (mut is_rewired, mut stages) = (cx.host.reload)(request.actor.clone()).await?;
    let others = match cx.is_forwarded {
        true => Vec::new(),
        false => cx.peers.ask_all::<ChangeResponse>("Reload", &request, None).await,
    };
    for pipeline in &cx.engine.wiring().pipelines {
        if let Some(why) = pipeline.why_aside() {
            let (name, fix) = (&pipeline.registry.name, "give every host the same files");
            return Err(Error::Invalid(format!(
                "this host leaves `{name}` to the others: {why}; {fix}"
            )));
        }
    }
    for (host, answer) in &others {
        let other = answer.as_ref().map_err(|status| {
            let (address, why) = (&host.address, status.message());
            Error::Invalid(format!("this host reloaded, but the one at {address} said: {why}"))
        })?;
        is_rewired |= other.is_rewired;
        stages
            .extend(other.stages.iter().map(|stage| format!("{}/{}", stage.pipeline, stage.name)));
    }
    let has_answered =
        |peer: &Arc<_>| cx.is_forwarded || others.iter().any(|(host, _)| host == peer);
    if let Some(peer) = cx.engine.peers().iter().find(|peer| !has_answered(peer)) {
        let address = &peer.address;
        return Err(Error::Unavailable(format!(
            "this host reloaded, but the one at {address} did not answer; try again"
        )));
    }
    Ok(ChangeResponse { is_rewired, ..changed(cx, stages).await? })
}

async fn changed(cx: &Context<'_>, stages: Vec<String>) -> Result<ChangeResponse> {
    spread(cx, "").await;
    Ok(ChangeResponse { stages: stages_named(cx, &stages).await?, is_rewired: false })
}

/// Each host records as many, and the stage keeps the latest of them all.
pub async fn record(cx: &Context<'_>, request: RecordRequest) -> Result<RecordResponse> {
    let others: Vec<RecordResponse> = cx.gather("Record", &request).await;
    match cx.engine.record(&request.stage, request.count) {
        Err(Error::Elsewhere(_)) if !others.is_empty() => Ok(RecordResponse {}),
        result => result.map(|()| RecordResponse {}),
    }
}

pub async fn get_recordings(
    cx: &Context<'_>,
    request: GetRecordingsRequest,
) -> Result<GetRecordingsResponse> {
    let offset = Some(request.offset).filter(|offset| *offset != 0);
    let bundle = cx
        .engine
        .recordings(&request.stage, request.dead_letters || offset.is_some(), offset)
        .await?;
    let json =
        serde_json::to_string_pretty(&bundle).map_err(|error| Error::Failed(error.to_string()))?;
    Ok(GetRecordingsResponse { bundle: json, count: bundle.recordings.len() as u32 })
}

fn meant(request: &ChangeRequest) -> (&[String], Option<&str>) {
    (&request.stages, super::given(&request.digest))
}
