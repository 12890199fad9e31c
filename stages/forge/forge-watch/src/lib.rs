//! Notices that something has changed on the code host, and nudges whoever has to look. Webhooks make
//! that quick, and the sweep makes it certain.

use std::collections::BTreeMap;

use forge_common::records::{SINCE_KEY, built_key, head_key};
use forge_common::{Forge, Step, Stop, with_forge};
use merge_queue_common::forge::Webhook;
use merge_queue_common::{Context, DONE, Payload};
use merge_queue_model::ids;
use stagehost_sdk::{Delivery, Outcome, Result, settings, state};

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["webhook", "sweep"],
    publishes: ["webhook", "pull-nudge", "review-nudge", "run-nudge"],
    handle: handle,
);

const SWEEP_KEY: &str = "sweep";

/// Marks a webhook that another scope has passed on.
const FORWARDED: &str = "forwarded";

/// A code host's times are in whole seconds, and one part of its API can lag another. So a change is
/// nudged again, by the first sweep after this long.
const TO_SETTLE_MS: i64 = 1500;

/// Each open pull request's fingerprint, and when its second nudge is due.
type Seen = BTreeMap<u64, (String, Option<i64>)>;

fn handle(cx: &mut Context, delivery: &Delivery, payload: Payload) -> Result<Outcome> {
    match payload {
        Payload::Webhook(webhook) if delivery.metadata(FORWARDED).is_some() => {
            with_forge(cx, |cx, forge| hear(cx, forge, &webhook))
        }
        // An App has one address for all its repositories.
        Payload::Webhook(webhook)
            if pull_of(&webhook).is_some() || finished_on(&webhook).is_some() =>
        {
            for scope in settings::scopes() {
                let envelope = cx.publish(&delivery.partition, Payload::Webhook(webhook.clone()));
                (envelope.scope, envelope.metadata) =
                    (Some(scope), vec![(FORWARDED.to_owned(), String::new())]);
            }
            DONE
        }
        Payload::Sweep => with_forge(cx, sweep),
        _ => DONE,
    }
}

fn pull_of(webhook: &Webhook) -> Option<u64> {
    let issue = webhook.issue.as_ref().filter(|issue| !issue.html_url.contains("/issues/"));
    webhook.pull_request.as_ref().or(issue).map(|own| own.number)
}

/// The commit on which a check or a run has finished.
fn finished_on(webhook: &Webhook) -> Option<&str> {
    let run = webhook.check_run.as_ref().or(webhook.workflow_run.as_ref());
    let commit = match run {
        Some(run) => (run.status == "completed").then_some(&*run.head_sha),
        None => (webhook.state != "pending").then_some(&*webhook.sha),
    };
    commit
        .filter(|commit| !commit.is_empty() && commit.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn hear(cx: &mut Context, forge: &Forge, webhook: &Webhook) -> Step<()> {
    if !webhook
        .repository
        .as_ref()
        .is_some_and(|own| own.full_name.eq_ignore_ascii_case(&forge.full_name))
    {
        return Ok(());
    }
    if let Some(number) = pull_of(webhook) {
        cx.publish(&number.to_string(), Payload::PullNudge);
    }
    let Some(commit) = finished_on(webhook) else { return Ok(()) };
    if let Some(request) = state::get::<String>(&head_key(commit))? {
        cx.publish(&request, Payload::ReviewNudge);
    }
    if let Some((build, _)) = state::get::<(String, i64)>(&built_key(commit))? {
        cx.publish(&build, Payload::RunNudge);
    }
    Ok(())
}

fn sweep(cx: &mut Context, forge: &Forge) -> Step<()> {
    if state::get::<i64>(SINCE_KEY)?.is_none() {
        state::put(SINCE_KEY, &cx.now_ms)?;
    }
    let (open, before) = (forge.open_pulls()?, state::get::<Seen>(SWEEP_KEY)?);
    let since_ms = state::get::<i64>(SINCE_KEY)?.unwrap_or_default();
    let mut seen = Seen::new();
    for pull in open {
        let is_labelled = forge.is_labelled(&pull);
        let facts =
            (pull.updated_at_ms(), &pull.head.sha, &pull.base.branch, pull.draft, is_labelled);
        let print = ids::digest(&[&format!("{facts:?}")])[..12].to_owned();
        let last =
            before.as_ref().and_then(|all| all.get(&pull.number)).filter(|(own, _)| *own == print);
        // What was said before the queue came is not for it.
        let is_old = before.is_none() && !is_labelled && pull.updated_at_ms() + 60_000 < since_ms;
        let (is_nudged, due_ms) = match last {
            _ if is_old => (false, None),
            None => (true, Some(cx.now_ms + TO_SETTLE_MS)),
            Some((_, Some(due_ms))) if *due_ms <= cx.now_ms => (true, None),
            Some((_, due_ms)) => (false, *due_ms),
        };
        if is_nudged {
            cx.publish(&pull.number.to_string(), Payload::PullNudge);
        }
        seen.insert(pull.number, (print, due_ms));
    }
    for closed in before.iter().flat_map(Seen::keys).filter(|number| !seen.contains_key(number)) {
        cx.publish(&closed.to_string(), Payload::PullNudge);
    }
    if before.as_ref() != Some(&seen) {
        state::put(SWEEP_KEY, &seen)?;
    }
    Err(Stop::Wait(forge.own.sweep, String::new()))
}
