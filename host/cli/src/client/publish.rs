//! `stagehost topic publish`. It checks every record before it publishes any.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use serde_json::value::RawValue;
use stagehost_api::admin::{Payload, PublishBatchRequest};

use super::Connection;
use super::messages::{TopicName, not_empty};
use crate::terminal::{Misuse, Progress, counted, report};

const LARGEST_INPUT: u64 = 256 << 20;
const LARGEST_RECORD: usize = 4 << 20;
/// A batch ends at one of these.
const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: usize = 2 << 20;
const MOST_PROBLEMS: usize = 20;

#[derive(Args)]
pub struct Publish {
    /// As pipeline/topic.
    topic: TopicName,
    /// A file of protobuf JSON: one object, an array of them, or one on each line. JSON itself will do
    /// too [default: standard input].
    #[arg(value_name = "FILE")]
    input: Option<String>,
    /// A queue is a scope [default: the pipeline's only one, or main, or default].
    #[arg(long, visible_alias = "queue")]
    scope: Option<String>,
    #[arg(long, default_value = "default")]
    partition: String,
    /// A repeat of it in the partition is dropped. Of several records, the second gets ID-2, and so on.
    #[arg(long, value_parser = not_empty)]
    id: Option<String>,
}

/// One payload, and the line of the input on which it starts.
struct Record<'a> {
    json: &'a str,
    line: usize,
}

impl Publish {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let (name, text) = self.read()?;
        let records = records(text.trim_start_matches('\u{feff}')).with_context(|| name.clone())?;
        let (TopicName { pipeline, key: topic }, partition) = (self.topic, self.partition);
        let scope = daemon.scope(&pipeline, self.scope).await?;
        let head = PublishBatchRequest { pipeline, scope, topic, partition, ..Default::default() };
        let id = |place: usize| match (&self.id, place) {
            (None, _) => String::new(),
            (Some(id), 0) => id.clone(),
            (Some(id), _) => format!("{id}-{}", place + 1),
        };

        let (batches, mut repeats) = (batches(&records), 0);
        // One batch is all or none by itself.
        for is_trial in [true, false].into_iter().skip(usize::from(batches.len() == 1)) {
            let progress = Progress::bar(
                if is_trial { "checking" } else { "publishing" },
                records.len() as u64,
            );
            let (mut done, mut problems) = (0, Vec::new());
            for batch in &batches {
                let payloads = (done..)
                    .zip(*batch)
                    .map(|(place, own)| Payload { json: own.json.to_owned(), id: id(place) });
                let request =
                    PublishBatchRequest { payloads: payloads.collect(), is_trial, ..head.clone() };
                let answer = daemon.client.admin().publish_batch(request).await.map_err(
                    |status| match done {
                        1.. if !is_trial => anyhow!(status).context(format!(
                            "only those before line {} are sure to be published",
                            batch[0].line
                        )),
                        _ => status.into(),
                    },
                )?;
                repeats += i64::from(answer.get_ref().repeats);
                problems.extend(answer.into_inner().problems.into_iter().map(|own| {
                    let start = batch.get(own.index as usize).map_or(1, |record| record.line);
                    format!("{name}, line {}: {}", start + own.line as usize - 1, own.message)
                }));
                if problems.len() >= MOST_PROBLEMS || (!problems.is_empty() && !is_trial) {
                    break;
                }
                done += batch.len();
                progress.add(batch.len() as u64);
            }
            problems.truncate(MOST_PROBLEMS);
            let published = if is_trial || done == 0 {
                "nothing was".to_owned()
            } else {
                format!("only the first {done} were")
            };
            ensure!(problems.is_empty(), "{published} published\n{}", problems.join("\n"));
        }
        let count = records.len() as i64 - repeats;
        report(daemon.as_json, &serde_json::json!({ "count": count, "repeats": repeats }), || {
            let dropped = format!(", and dropped {repeats} whose id had been seen");
            format!(
                "published {}{}",
                counted(count, "message"),
                if repeats > 0 { &dropped } else { "" }
            )
        })
    }

    /// What to call the input, and its text.
    fn read(&self) -> Result<(String, String)> {
        let (name, source): (_, Box<dyn Read>) = match self.input.as_deref() {
            Some(json)
                if json.trim_start().starts_with(['{', '[']) && !Path::new(json).exists() =>
            {
                return Ok(("the payload".to_owned(), json.to_owned()));
            }
            None if std::io::stdin().is_terminal() => {
                bail!(Misuse("name a file, or pipe JSON in".to_owned()))
            }
            None | Some("-") => ("standard input", Box::new(std::io::stdin())),
            Some(file) => {
                (file, Box::new(File::open(file).with_context(|| format!("cannot read {file}"))?))
            }
        };
        let mut bytes = Vec::new();
        source
            .take(LARGEST_INPUT + 1)
            .read_to_end(&mut bytes)
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            bytes.len() as u64 <= LARGEST_INPUT,
            "{name} is over the limit of 256 MiB; split it"
        );
        Ok((
            name.to_owned(),
            String::from_utf8(bytes)
                .map_err(|_| anyhow!("{name} is not UTF-8 text; save it as that"))?,
        ))
    }
}

fn records(text: &str) -> Result<Vec<Record<'_>>> {
    let (mut records, mut counted_to, mut line) = (Vec::new(), 0, 1);
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.context("it is neither JSON nor JSON Lines")?;
        let items = if value.get().starts_with('[') {
            serde_json::from_str(value.get())?
        } else {
            vec![value]
        };
        for json in items.into_iter().map(RawValue::get) {
            let start = json.as_ptr().addr() - text.as_ptr().addr();
            line += text[std::mem::replace(&mut counted_to, start)..start].matches('\n').count();
            ensure!(
                json.len() <= LARGEST_RECORD,
                "the record on line {line} is over the limit of 4 MiB"
            );
            records.push(Record { json, line });
        }
    }
    ensure!(!records.is_empty(), "it has no records");
    Ok(records)
}

fn batches<'a>(mut records: &'a [Record<'a>]) -> Vec<&'a [Record<'a>]> {
    let mut batches = Vec::new();
    while !records.is_empty() {
        let mut bytes = 0;
        let fitting = records.iter().take(BATCH_RECORDS).take_while(|own| {
            bytes += own.json.len();
            bytes <= BATCH_BYTES
        });
        batches.extend(records.split_off(..fitting.count().max(1)));
    }
    batches
}
