//! Purging, requeueing and rewinding. Each counts first, and then touches nothing that came after the count.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use stagehost_api::admin::{CountMessagesRequest, RepairRequest, RepairResponse, Selection};

use super::{Connection, PIPELINE, names};
use crate::terminal::{self, Consent, Progress, counted, report};

const MOST_SKIPPED_SHOWN: usize = 20;

pub async fn purge(daemon: &Connection, selection: Selection, consent: Consent) -> Result<()> {
    if selection.pipeline == PIPELINE && !selection.dead_letters {
        terminal::remark("A purge can leave a request waiting for good. To drop one, cancel it.");
    }
    let (selection, count) =
        agree(daemon, selection, true, consent, |what| format!("Delete {what} for good")).await?;
    let step = async |request| daemon.client.admin().purge_messages(request).await;
    let done = in_steps(selection.clone(), Progress::bar("deleting", count), step).await?;
    if done.count.unsigned_abs() < count {
        terminal::remark("Some had gone since the count, or moved to a later offset. Look again.");
    }
    report(daemon.as_json, &done, || format!("deleted {}", counted(done.count, noun(&selection))))
}

pub async fn requeue(daemon: &Connection, selection: Selection, consent: Consent) -> Result<()> {
    let (selection, count) =
        agree(daemon, selection, false, consent, |what| format!("Requeue {what}")).await?;
    let step = async |request| daemon.client.admin().requeue_messages(request).await;
    let done = in_steps(selection.clone(), Progress::bar("requeueing", count), step).await?;
    report(daemon.as_json, &done, || {
        format!("requeued {}", counted(done.count, noun(&selection)))
    })?;
    let reasons = done
        .skipped
        .iter()
        .take(MOST_SKIPPED_SHOWN)
        .map(|own| format!("\n{}: {}", own.offset, terminal::line(&own.reason)));
    ensure!(
        done.skipped.is_empty(),
        "{} could not be requeued{}",
        done.skipped.len(),
        reasons.collect::<String>()
    );
    Ok(())
}

pub async fn rewind(
    daemon: &Connection,
    selection: Selection,
    stage: String,
    consent: Consent,
) -> Result<()> {
    let (selection, _) = agree(daemon, selection, false, consent, |what| {
        format!("Have `{stage}` handle {what} again")
    })
    .await?;
    let (request, progress) = (
        RepairRequest { selection: Some(selection), stage: stage.clone() },
        Progress::spinner("rewinding"),
    );
    let done = daemon.client.admin().rewind_messages(request).await?.into_inner();
    drop(progress);
    report(daemon.as_json, &done, || {
        terminal::line(&format!("{stage} gets {} again", counted(done.count, "message")))
    })
}

/// Returns what was agreed to, and its count.
async fn agree(
    daemon: &Connection,
    selection: Selection,
    with_inbox: bool,
    consent: Consent,
    action: impl Fn(&str) -> String,
) -> Result<(Selection, u64)> {
    let (request, progress) = (
        CountMessagesRequest { selection: Some(selection.clone()), with_inbox },
        Progress::spinner("counting"),
    );
    let found = daemon.client.admin().count_messages(request).await?.into_inner();
    drop(progress);
    ensure!(
        found.count > 0 || (selection.offsets.is_empty() && selection.id.is_empty()),
        "there is no such {}",
        noun(&selection)
    );
    let named = BTreeSet::from_iter(&selection.offsets).len() as i64;
    ensure!(found.count >= named, "only {} of those {named} offsets are there", found.count);
    if found.count > 0 {
        let what = format!("{} of {}", counted(found.count, noun(&selection)), place(&selection));
        consent.ask(&action(&what))?;
    } else {
        names::check(daemon, &selection).await?;
    }
    Ok((Selection { before_offset: found.end_offset, ..selection }, found.count.unsigned_abs()))
}

async fn in_steps(
    mut selection: Selection,
    progress: Progress,
    step: impl AsyncFn(RepairRequest) -> tonic::Result<tonic::Response<RepairResponse>>,
) -> Result<RepairResponse> {
    let mut total = RepairResponse::default();
    loop {
        let done = step(RepairRequest { selection: Some(selection.clone()), stage: String::new() })
            .await?
            .into_inner();
        progress.add(done.count.unsigned_abs() + done.skipped.len() as u64);
        total.count += done.count;
        total.skipped.extend(done.skipped);
        if done.next_after_offset == 0 {
            return Ok(total);
        }
        selection.after_offset = done.next_after_offset;
    }
}

fn noun(selection: &Selection) -> &'static str {
    if selection.dead_letters { "dead letter" } else { "message" }
}

fn place(Selection { pipeline, topic, scope, partition, failed_in, .. }: &Selection) -> String {
    let topic =
        if topic.is_empty() { "any topic".to_owned() } else { format!("{pipeline}/{topic}") };
    let limits = [("stage", failed_in), ("scope", scope), ("partition", partition)];
    let limits = limits.into_iter().filter(|(_, own)| !own.is_empty());
    limits.fold(topic, |place, (kind, own)| format!("{place}, {kind} {own}"))
}
