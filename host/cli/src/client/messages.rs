//! Picking messages out, and showing them.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Deserialize;
use stagehost_api::admin::{ListMessagesRequest, ListMessagesResponse, Message, Selection, Wait};

use super::{Connection, at_most};
use crate::terminal::{self, brief, counted, elapsed, line, now_ms, report};

const PAGE: u32 = 1000;
/// Long enough for every host to have committed what it had by then.
const SETTLING: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(200);
/// What a table shows of a payload.
const PREVIEW: usize = 400;

#[derive(Clone, Default)]
pub struct TopicName {
    pub pipeline: String,
    pub key: String,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Which messages")]
pub struct Filter {
    /// Only in this scope. A queue is a scope.
    #[arg(long, visible_alias = "queue", value_parser = not_empty)]
    scope: Option<String>,
    #[arg(long, value_parser = not_empty)]
    partition: Option<String>,
    /// Only the one that its publisher gave this id.
    #[arg(long, value_parser = not_empty)]
    id: Option<String>,
    /// Only the one at this offset. It can be given several times.
    #[arg(long = "offset", value_name = "OFFSET")]
    offsets: Vec<i64>,
    /// Only those after this offset.
    #[arg(long, value_name = "OFFSET")]
    after: Option<i64>,
    /// Only those before this offset.
    #[arg(long, value_name = "OFFSET", value_parser = clap::value_parser!(i64).range(1..))]
    before: Option<i64>,
}

#[derive(Args)]
pub struct Paging {
    /// The most to show; 0 for all.
    #[arg(long, default_value_t = 50)]
    limit: usize,
    /// Start with the newest.
    #[arg(long)]
    newest: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub stage: String,
    pub attempts: i64,
    pub failed_at_ms: i64,
    pub reason: String,
    subjects: Option<serde_json::Value>,
    detail: Option<serde_json::Value>,
}

impl FromStr for TopicName {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let parts =
            name.split_once('/').filter(|(pipeline, key)| !pipeline.is_empty() && !key.is_empty());
        let (pipeline, key) =
            parts.ok_or("name the topic with its pipeline, as in merge-queue/log")?;
        Ok(Self { pipeline: pipeline.to_owned(), key: key.to_owned() })
    }
}

/// To the daemon an empty one means all, which a script's unset variable must not.
pub fn not_empty(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Err("it must not be empty") } else { Ok(text.to_owned()) }
}

impl Filter {
    pub fn of(self, TopicName { pipeline, key: topic }: TopicName) -> Selection {
        let [scope, partition, id] =
            [self.scope, self.partition, self.id].map(Option::unwrap_or_default);
        let ([after_offset, before_offset], offsets) =
            ([self.after, self.before].map(Option::unwrap_or_default), self.offsets);
        Selection {
            pipeline,
            topic,
            scope,
            partition,
            id,
            offsets,
            after_offset,
            before_offset,
            ..Selection::default()
        }
    }
}

impl Failure {
    pub fn of(message: &Message) -> Self {
        serde_json::from_str(&message.failure).unwrap_or_default()
    }
}

pub async fn peek(daemon: &Connection, selection: Selection, paging: Paging) -> Result<()> {
    if !selection.id.is_empty() || !selection.offsets.is_empty() {
        return show(daemon, selection).await;
    }
    let listed = list(daemon, selection, paging).await?;
    let row = |message: &Message| {
        let content =
            [brief(&message.payload, PREVIEW), brief(&message.failure, PREVIEW)].join(" ");
        let waits: Vec<_> = message.waits.iter().map(|wait| &*wait.stage).collect();
        let age = elapsed(message.published_at_ms, now_ms());
        [
            message.offset.to_string(),
            age,
            line(&message.scope),
            line(&message.partition),
            line(&waits.join(" ")),
            content,
        ]
    };
    report(daemon.as_json, &listed, || {
        terminal::table(
            ["OFFSET", "AGE", "SCOPE", "PARTITION", "WAITS FOR", "PAYLOAD"],
            listed.messages.iter().map(row),
        )
    })
}

/// Unless they are for JSON, the payloads are cut.
pub async fn list(
    daemon: &Connection,
    mut selection: Selection,
    Paging { limit, newest }: Paging,
) -> Result<ListMessagesResponse> {
    let (mut all, limit) = (ListMessagesResponse::default(), at_most(limit));
    loop {
        let request = ListMessagesRequest {
            selection: Some(selection.clone()),
            limit: (limit - all.messages.len()).min(PAGE as usize) as u32,
            newest_first: newest,
            older_than_ms: 0,
            payload_bytes: if daemon.as_json { 0 } else { 4 * PREVIEW as u32 },
        };
        let ListMessagesResponse { messages, may_have_more } =
            daemon.client.admin().list_messages(request).await?.into_inner();
        let bound = if newest { &mut selection.before_offset } else { &mut selection.after_offset };
        *bound = messages.last().map_or(*bound, |last| last.offset);
        all.messages.extend(messages);
        if all.messages.is_empty() {
            super::names::check(daemon, &selection).await?;
        }
        if !may_have_more || all.messages.len() >= limit {
            return Ok(ListMessagesResponse { may_have_more, ..all });
        }
    }
}

pub async fn show(daemon: &Connection, selection: Selection) -> Result<()> {
    let request =
        ListMessagesRequest { selection: Some(selection), limit: PAGE, ..Default::default() };
    let listed = daemon.client.admin().list_messages(request).await?.into_inner();
    ensure!(
        !listed.messages.is_empty(),
        "there is no such message; it may have been requeued, purged or retained for long enough"
    );
    report(daemon.as_json, &listed, || {
        listed.messages.iter().map(in_full).collect::<Vec<_>>().join("\n\n")
    })
}

pub async fn tail(daemon: &Connection, mut selection: Selection, last: u32) -> Result<()> {
    let page = async |selection: &Selection, limit, newest_first| {
        let (selection, older_than_ms) = (Some(selection.clone()), SETTLING.as_millis() as u32);
        let request =
            ListMessagesRequest { selection, limit, newest_first, older_than_ms, payload_bytes: 0 };
        daemon.client.admin().list_messages(request).await.map(tonic::Response::into_inner)
    };
    let mut messages = page(&selection, last.clamp(1, PAGE), true).await?.messages;
    selection.after_offset =
        messages.first().map_or(selection.after_offset, |newest| newest.offset);
    messages.truncate(last as usize);
    messages.reverse();
    loop {
        for message in &messages {
            let Message { offset, scope, partition, payload, published_at_ms, .. } = message;
            terminal::print(&match daemon.as_json {
                true => terminal::safe_json(&serde_json::to_string(message)?),
                false => line(&format!(
                    "{} {offset} {scope} {partition} {payload}",
                    terminal::time(*published_at_ms)
                )),
            })?;
        }
        if messages.is_empty() {
            tokio::time::sleep(POLL).await;
        }
        messages = page(&selection, PAGE, false).await?.messages;
        selection.after_offset = messages.last().map_or(selection.after_offset, |last| last.offset);
    }
}

pub fn describe(Wait { failures, due_at_ms, reason, .. }: &Wait) -> String {
    match (failures, reason.is_empty()) {
        (0, true) => "waiting".to_owned(),
        (0, false) => format!("held: {reason}"),
        _ => format!(
            "failed {}, again in {}: {reason}",
            counted((*failures).into(), "time"),
            elapsed(now_ms(), *due_at_ms)
        ),
    }
}

fn in_full(message: &Message) -> String {
    let mut fields = vec![
        ("offset", message.offset.to_string()),
        ("topic", format!("{}/{}", message.pipeline, message.topic)),
        ("scope", message.scope.clone()),
        ("partition", message.partition.clone()),
        ("id", message.id.clone()),
        ("published", terminal::time(message.published_at_ms)),
    ];
    let metadata = std::collections::BTreeMap::from_iter(&message.metadata);
    fields
        .extend(metadata.into_iter().map(|(key, value)| ("metadata", format!("{key} = {value}"))));
    fields.extend(
        message.waits.iter().map(|wait| ("stage", format!("{}, {}", wait.stage, describe(wait)))),
    );
    fields.push(("payload", terminal::pretty(&message.payload)));
    if !message.failure.is_empty() {
        let Failure { stage, attempts, failed_at_ms, reason, subjects, detail } =
            Failure::of(message);
        fields.push((
            "failed",
            format!(
                "in {stage} at {}, after {}",
                terminal::time(failed_at_ms),
                counted(attempts, "attempt")
            ),
        ));
        fields.push(("reason", reason));
        fields.extend(
            [("subjects", subjects), ("detail", detail)]
                .into_iter()
                .filter_map(|(name, own)| Some((name, format!("{:#}", own?)))),
        );
    }
    terminal::fields(fields)
}
