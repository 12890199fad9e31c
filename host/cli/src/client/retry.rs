//! `stagehost retry`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use stagehost_api::queue::{Retried, RetryRequest, RetryResponse};

use super::{Connection, Recent};
use crate::terminal::{Consent, counted, line, report};

const AT_ONCE: usize = 1000;

#[derive(Args)]
pub struct Retry {
    /// Request ids, such as main/7.
    #[arg(required_unless_present = "since", conflicts_with = "since")]
    requests: Vec<String>,
    /// All that came in this recently and ended in error, as in 90s or 2h.
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    since: Option<Duration>,
    /// With --since, only those whose error holds this text.
    #[arg(long, value_name = "TEXT", requires = "since")]
    matching: Option<String>,
    /// [default: the one in the ids; with --since, all]
    #[arg(long)]
    queue: Option<String>,
    #[command(flatten)]
    consent: Consent,
}

impl Retry {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let mut ids = Vec::new();
        for request in self.requests {
            ids.push(
                daemon
                    .request_id(request, self.queue.clone())
                    .await
                    .map(|own| (own.queue, own.sqid))?,
            );
        }
        if self.since.is_some() {
            let (text, mut counts) = (self.matching.unwrap_or_default(), Vec::new());
            let queues = match self.queue {
                Some(queue) => vec![queue],
                None => daemon.own_queues().await?,
            };
            for queue in queues.into_iter().filter(|queue| !queue.contains('*')) {
                let recent = Recent { queue: Some(queue.clone()), since: self.since, limit: None };
                let mut failed = daemon.recent(&recent).await?;
                failed.retain(|own| own.status == "error" && own.last_error.contains(&text));
                if !failed.is_empty() {
                    counts.push(format!("{} of {queue}", counted(failed.len() as i64, "request")));
                }
                ids.extend(failed.into_iter().map(|own| (own.queue, own.sqid)));
            }
            if !ids.is_empty() {
                self.consent.ask(&format!("Queue {} again", counts.join(" and ")))?;
            }
        }
        // The queue orders those of one call. This orders the calls.
        ids.sort_by_cached_key(|(queue, sqid)| (queue.clone(), sqid.len(), sqid.clone()));
        let mut all = RetryResponse::default();
        for part in ids.chunk_by(|a, b| a.0 == b.0).flat_map(|own| own.chunks(AT_ONCE)) {
            let request = RetryRequest {
                queue: part[0].0.clone(),
                sqids: part.iter().map(|(_, sqid)| sqid.clone()).collect(),
                ..RetryRequest::default()
            };
            all.requests.extend(daemon.client.queue().retry(request).await?.into_inner().requests);
        }
        let outcome = |Retried { sqid, new_sqid, reason }: &Retried| match new_sqid.is_empty() {
            true => line(&format!("{sqid} is left out: {reason}")),
            false => line(&format!("{sqid} is queued as {new_sqid}")),
        };
        report(daemon.as_json, &all, || match all.requests.is_empty() {
            true => "No such request ended in error.".to_owned(),
            false => all.requests.iter().map(outcome).collect::<Vec<_>>().join("\n"),
        })?;
        let left_out = all.requests.iter().filter(|own| own.new_sqid.is_empty()).count();
        ensure!(
            left_out == 0 || self.since.is_some(),
            "{left_out} of {} were left out",
            all.requests.len()
        );
        Ok(())
    }
}
