//! Purging, requeueing and rewinding. Only a scope's owner may change its messages, so a repair is split by scope.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};
use stagehost_api::admin::repair_scope_request::Kind;
use stagehost_api::admin::*;
use stagehost_engine::{Error, Repair, Repaired};
use stagehost_store::{self as store, ScopeId};

use super::messages::select;
use super::{Context, Result};

/// The messages of one call, during which their scopes wait.
const STEP: u32 = 2000;
const SCOPES_AT_ONCE: usize = 64;

pub async fn purge_messages(cx: &Context<'_>, request: RepairRequest) -> Result<RepairResponse> {
    step(cx, Kind::Purge, request.selection.unwrap_or_default()).await
}

pub async fn requeue_messages(cx: &Context<'_>, request: RepairRequest) -> Result<RepairResponse> {
    step(
        cx,
        Kind::Requeue,
        Selection { dead_letters: true, ..request.selection.unwrap_or_default() },
    )
    .await
}

/// In one call, since a stage must not start on a part of it.
pub async fn rewind_messages(cx: &Context<'_>, request: RepairRequest) -> Result<RepairResponse> {
    let (wiring, selection) = (cx.engine.wiring(), request.selection.unwrap_or_default());
    let (stored, registry) = (
        select(&wiring, Some(selection.clone()))?,
        &wiring.pipeline(&selection.pipeline)?.registry,
    );
    let stage = registry.stage(&request.stage).map_err(Error::NotFound)?;
    let readers =
        registry.by_name(&stored.topic).map_or(&[][..], |topic| &registry.topic(topic).subscribers);
    if !readers.contains(&stage) {
        let names: Vec<_> = readers.iter().map(|&own| &*registry.stages[own].name).collect();
        let fix = if names.is_empty() {
            "no stage does".to_owned()
        } else {
            format!("name one of: {}", names.join(", "))
        };
        return Err(Error::Invalid(format!(
            "`{}` has no position in that topic; {fix}",
            request.stage
        )));
    }
    let scopes = cx.engine.flushed_store().await?.scopes_among(&stored).await?;
    in_each(cx, scopes, Kind::Rewind, selection, &request.stage).await
}

pub async fn repair_scope(cx: &Context<'_>, request: RepairScopeRequest) -> Result<RepairResponse> {
    let (kind, RepairRequest { selection, stage }) =
        (request.kind(), request.repair.unwrap_or_default());
    let repair = match kind {
        Kind::Purge => Repair::Purge,
        Kind::Requeue => Repair::Requeue,
        Kind::Rewind => Repair::Rewind(stage),
        Kind::Unspecified => return Err(Error::Invalid("name the kind of repair".to_owned())),
    };
    let Repaired { count, skipped } =
        cx.engine.repair(reached_by(cx, kind, selection)?, repair).await?;
    let skipped = skipped.into_iter().map(|(offset, reason)| Skipped { offset, reason }).collect();
    Ok(RepairResponse { count: count as i64, next_after_offset: 0, skipped })
}

async fn step(cx: &Context<'_>, kind: Kind, selection: Selection) -> Result<RepairResponse> {
    let stored = reached_by(cx, kind, Some(selection.clone()))?;
    let page = cx.engine.flushed_store().await?.places(&stored, STEP).await?;
    let Some(last) = page.rows.last().map(|place| place.offset) else {
        return Ok(RepairResponse::default());
    };
    let scopes: BTreeSet<_> = page.rows.into_iter().map(|place| place.scope).collect();
    let selection = Selection { before_offset: last + 1, ..selection };
    let done = in_each(cx, Vec::from_iter(scopes), kind, selection, "").await?;
    Ok(RepairResponse { next_after_offset: if page.is_last { 0 } else { last }, ..done })
}

fn reached_by(
    cx: &Context<'_>,
    kind: Kind,
    selection: Option<Selection>,
) -> Result<store::Selection> {
    Ok(store::Selection {
        with_inbox: kind == Kind::Purge,
        ..select(&cx.engine.wiring(), selection)?
    })
}

async fn in_each(
    cx: &Context<'_>,
    scopes: Vec<ScopeId>,
    kind: Kind,
    selection: Selection,
    stage: &str,
) -> Result<RepairResponse> {
    let call = |ScopeId { pipeline, scope }| {
        let selection = Selection {
            pipeline: pipeline.to_string(),
            scope: scope.to_string(),
            ..selection.clone()
        };
        let repair = Some(RepairRequest { selection: Some(selection), stage: stage.to_owned() });
        cx.method.delegate::<RepairResponse>(
            "RepairScope",
            &RepairScopeRequest { kind: kind.into(), repair },
        )
    };
    let (mut answers, mut total) =
        (stream::iter(scopes).map(call).buffered(SCOPES_AT_ONCE), RepairResponse::default());
    let unfinished = |status: tonic::Status| {
        Error::Unavailable(format!("some of it may be done, but {}", status.message()))
    };
    while let Some(own) = answers.try_next().await.map_err(unfinished)? {
        total.count += own.count;
        total.skipped.extend(own.skipped);
    }
    Ok(total)
}
