//! `stagehost dlq`.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use stagehost_api::admin::{Message, Selection};
use stagehost_contract::DEAD_LETTER_SUFFIX;

use super::messages::{self, Failure, Filter, Paging, TopicName, not_empty};
use super::{Connection, PIPELINE, repairs};
use crate::terminal::{self, Consent, brief, elapsed, line, now_ms, report};

#[derive(Subcommand)]
pub enum Command {
    /// Show dead letters, oldest first.
    List {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        paging: Paging,
    },
    /// Show one in full, with its failure and any backtrace.
    Show {
        offset: i64,
        /// A token that is limited to some queues has to name one.
        #[arg(long, visible_alias = "queue")]
        scope: Option<String>,
    },
    /// Give them back to the stages that failed on them, at the end of their partitions.
    Requeue {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete them.
    Purge {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub struct Letters {
    /// The topic that they came from, as pipeline/topic [default: all].
    topic: Option<TopicName>,
    /// Only those that this stage failed on.
    #[arg(long, value_parser = not_empty)]
    stage: Option<String>,
    #[command(flatten)]
    filter: Filter,
}

impl Command {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        match self {
            Self::List { letters, paging } => {
                let listed = messages::list(daemon, letters.selection()?, paging).await?;
                if listed.messages.iter().any(|letter| letter.pipeline == PIPELINE) {
                    terminal::remark(
                        "A request that one of these has ended needs `stagehost retry`, not a requeue.",
                    );
                }
                report(daemon.as_json, &listed, || match listed.messages.is_empty() {
                    true => "There are no such dead letters.".to_owned(),
                    false => terminal::table(
                        ["OFFSET", "AGE", "TOPIC", "STAGE", "SCOPE", "PARTITION", "REASON"],
                        listed.messages.iter().map(row),
                    ),
                })
            }
            Self::Show { offset, scope } => {
                let (offsets, scope) = (vec![offset], scope.unwrap_or_default());
                messages::show(
                    daemon,
                    Selection { dead_letters: true, offsets, scope, ..Selection::default() },
                )
                .await
            }
            Self::Requeue { letters, consent } => {
                repairs::requeue(daemon, letters.selection()?, consent).await
            }
            Self::Purge { letters, consent } => {
                repairs::purge(daemon, letters.selection()?, consent).await
            }
        }
    }
}

impl Letters {
    fn selection(self) -> Result<Selection> {
        let (own, stage) =
            (self.filter.of(self.topic.unwrap_or_default()), self.stage.unwrap_or_default());
        // A stage may be named with its pipeline, as elsewhere.
        let (pipeline, stage) = stage.split_once('/').unwrap_or((&own.pipeline, &stage));
        ensure!(
            own.pipeline.is_empty() || own.pipeline == pipeline,
            "the topic is in `{}` and the stage in `{pipeline}`; name one pipeline",
            own.pipeline
        );
        let (pipeline, failed_in) = (pipeline.to_owned(), stage.to_owned());
        Ok(Selection { dead_letters: true, pipeline, failed_in, ..own })
    }
}

fn row(letter: &Message) -> [String; 7] {
    let Failure { stage, failed_at_ms, reason, .. } = Failure::of(letter);
    [
        letter.offset.to_string(),
        elapsed(failed_at_ms, now_ms()),
        line(&format!("{}/{}", letter.pipeline, letter.topic.trim_end_matches(DEAD_LETTER_SUFFIX))),
        line(&stage),
        line(&letter.scope),
        line(&letter.partition),
        brief(&reason, 120),
    ]
}
