//! `stagehost topic`.

use anyhow::Result;
use clap::Subcommand;
use stagehost_api::admin::*;

use super::messages::{self, Filter, Paging, TopicName, describe};
use super::{Connection, publish, remark_on_age, repairs, routes};
use crate::terminal::{self, Consent, elapsed, line, now_ms, report, table};

#[derive(Subcommand)]
pub enum Command {
    /// Show every topic, and how many messages it has.
    List {
        pipeline: Option<String>,
        /// Count only this scope's messages. A queue is a scope.
        #[arg(long, visible_alias = "queue")]
        scope: Option<String>,
    },
    /// Show one topic's counts, ages and readers.
    Stats {
        /// As pipeline/topic.
        topic: TopicName,
        #[arg(long, visible_alias = "queue")]
        scope: Option<String>,
    },
    /// Show the partitions that stages have not caught up with, oldest first, and what each waits for.
    Lag {
        /// As pipeline/topic.
        topic: Option<TopicName>,
        #[arg(long)]
        stage: Option<String>,
        #[arg(long, visible_alias = "queue")]
        scope: Option<String>,
    },
    /// Show a topic's stored messages, oldest first. One that --offset or --id picks is shown in full.
    Peek {
        /// As pipeline/topic.
        topic: TopicName,
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        paging: Paging,
    },
    /// Show a topic's last messages, and then each new one, until Ctrl-C.
    Tail {
        /// As pipeline/topic.
        topic: TopicName,
        #[command(flatten)]
        filter: Filter,
        /// How many to start with.
        #[arg(long, short = 'n', default_value_t = 10)]
        last: u32,
    },
    /// Publish messages, and return once they are durable.
    Publish(publish::Publish),
    /// Delete a topic's messages, settled or not.
    Purge {
        /// As pipeline/topic.
        topic: TopicName,
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        consent: Consent,
    },
    /// Have a stage handle a topic's stored messages again, in order.
    Rewind {
        /// As pipeline/topic.
        topic: TopicName,
        #[arg(long)]
        stage: String,
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        consent: Consent,
    },
    #[command(flatten)]
    Routes(routes::Command),
}

impl Command {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        match self {
            Self::List { pipeline, scope } => {
                list(daemon, pipeline, scope.unwrap_or_default()).await
            }
            Self::Stats { topic, scope } => stats(daemon, topic, scope.unwrap_or_default()).await,
            Self::Lag { topic, stage, scope } => {
                let (TopicName { pipeline, key: topic }, [stage, scope]) =
                    (topic.unwrap_or_default(), [stage, scope].map(Option::unwrap_or_default));
                lag(daemon, ListLagsRequest { pipeline, scope, topic, stage }).await
            }
            Self::Peek { topic, filter, paging } => {
                messages::peek(daemon, filter.of(topic), paging).await
            }
            Self::Tail { topic, filter, last } => {
                messages::tail(daemon, filter.of(topic), last).await
            }
            Self::Publish(publish) => publish.run(daemon).await,
            Self::Purge { topic, filter, consent } => {
                repairs::purge(daemon, filter.of(topic), consent).await
            }
            Self::Rewind { topic, stage, filter, consent } => {
                repairs::rewind(daemon, filter.of(topic), stage, consent).await
            }
            Self::Routes(command) => command.run(daemon).await,
        }
    }
}

async fn list(daemon: &Connection, pipeline: Option<String>, scope: String) -> Result<()> {
    let mut listed =
        daemon.client.admin().list_topics(ListTopicsRequest { scope }).await?.into_inner();
    if let Some(name) = pipeline {
        let fix = stagehost_contract::suggest(
            &name,
            listed.topics.chunk_by(|a, b| a.pipeline == b.pipeline).map(|own| &*own[0].pipeline),
        );
        listed.topics.retain(|topic| topic.pipeline == name);
        anyhow::ensure!(!listed.topics.is_empty(), "there is no pipeline `{name}`; {fix}");
    }
    remark_on_age(listed.counted_ms_ago);
    // A pipeline has every topic of its contract, also those that only others use.
    let used = listed
        .topics
        .iter()
        .filter(|own| !own.subscribers.is_empty() || own.stored + own.dead_letters > 0);
    let row = |own: &Topic| {
        let [stored, pending, dead] =
            [own.stored, own.pending, own.dead_letters].map(|count| count.to_string());
        [format!("{}/{}", own.pipeline, own.key), stored, pending, dead, own.subscribers.join(" ")]
    };
    report(daemon.as_json, &listed, || {
        table(["TOPIC", "STORED", "PENDING", "DEAD", "READ BY"], used.map(row))
    })
}

async fn stats(
    daemon: &Connection,
    TopicName { pipeline, key }: TopicName,
    scope: String,
) -> Result<()> {
    let stats = daemon
        .client
        .admin()
        .get_topic(GetTopicRequest { pipeline, topic: key, scope })
        .await?
        .into_inner();
    let (topic, time) = (stats.topic.clone().unwrap_or_default(), |at_ms| {
        if at_ms > 0 { terminal::time(at_ms) } else { String::new() }
    });
    remark_on_age(stats.counted_ms_ago);
    report(daemon.as_json, &stats, || {
        terminal::fields([
            ("message", topic.message),
            ("read by", topic.subscribers.join(", ")),
            ("stored", topic.stored.to_string()),
            ("pending", topic.pending.to_string()),
            ("dead letters", topic.dead_letters.to_string()),
            (
                "partitions",
                format!(
                    "{}{}",
                    stats.partitions,
                    if topic.stored > 10_000 { ", among the latest 10,000" } else { "" }
                ),
            ),
            ("oldest", time(stats.oldest_at_ms)),
            ("newest", time(stats.newest_at_ms)),
            ("retention", elapsed(0, stats.retention_ms)),
        ])
    })
}

async fn lag(daemon: &Connection, request: ListLagsRequest) -> Result<()> {
    let listed = daemon.client.admin().list_lags(request.clone()).await?.into_inner();
    if listed.lags.is_empty() {
        super::names::check_scope(daemon, &request.pipeline, &request.scope).await?;
    }
    let row = |own: &Lag| {
        let wait = own.wait.clone().unwrap_or_default();
        [
            format!("{}/{}", own.pipeline, own.topic),
            line(&wait.stage),
            line(&own.scope),
            line(&own.partition),
            own.pending.to_string(),
            elapsed(own.oldest_at_ms, now_ms()),
            own.oldest_offset.to_string(),
            terminal::brief(&describe(&wait), 160),
        ]
    };
    remark_on_age(listed.counted_ms_ago);
    report(daemon.as_json, &listed, || match listed.lags.is_empty() {
        true => "Nothing is waiting.".to_owned(),
        false => table(
            ["TOPIC", "STAGE", "SCOPE", "PARTITION", "PENDING", "AGE", "OFFSET", "STATE"],
            listed.lags.iter().map(row),
        ),
    })
}
