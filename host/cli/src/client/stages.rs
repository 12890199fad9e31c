//! `stagehost stage`: what each stage runs and has to do.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use stagehost_api::admin::*;

use super::Connection;
use super::deploy::{self, Deploy};
use crate::terminal::{self, Consent, indented, line, report};

#[derive(Subcommand)]
pub enum Command {
    /// Show every stage, its unsettled messages, and what it waits for.
    List {
        /// Count only this scope's messages. A queue is a scope.
        #[arg(long, visible_alias = "queue", default_value = "", hide_default_value = true)]
        scope: String,
    },
    /// Show one stage: its versions, its history, and where its shadow differs.
    Show { name: String },
    /// Swap in new versions. Deliveries under way finish on the old ones.
    Deploy(Deploy),
    /// Put the previous version back. What the newer one committed stays.
    Rollback {
        #[arg(required = true)]
        names: Vec<String>,
        /// Kept in the history.
        #[arg(long)]
        reason: Option<String>,
    },
    /// Put a shadow or canary in service.
    Promote {
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// End a shadow or canary.
    Abort {
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Record a stage's next deliveries, with all that they read.
    Record {
        name: String,
        #[arg(long, default_value_t = 100)]
        count: u32,
    },
    /// Save a stage's recordings, for `stagehost plugin replay`.
    Recordings {
        name: String,
        file: PathBuf,
        /// Those of its latest dead letters, which are always recorded.
        #[arg(long)]
        dead_letters: bool,
        /// Only that of the dead letter at this offset.
        #[arg(long)]
        offset: Option<i64>,
    },
    /// Start no more deliveries to a stage. Its messages wait, in order, also across restarts.
    Pause {
        #[command(flatten)]
        target: Target,
        /// Shown by `stage list` and `status`.
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// Lift a stage's pauses, or its hold after too many rejections. It asks before it lifts several.
    Resume {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
pub struct Target {
    name: String,
    /// Only in this scope. A queue is a scope.
    #[arg(long, visible_alias = "queue", default_value = "", hide_default_value = true)]
    scope: String,
    /// Only in this partition.
    #[arg(long, default_value = "", hide_default_value = true)]
    partition: String,
}

impl Command {
    pub async fn run(self, daemon: &Connection) -> Result<()> {
        let mut admin = daemon.client.admin();
        let change = |stages, reason| ChangeRequest {
            stages,
            actor: deploy::actor(),
            reason,
            digest: String::new(),
        };
        match self {
            Self::List { scope } => {
                let listed = admin.list_stages(ListStagesRequest { scope }).await?.into_inner();
                let header = [
                    "PIPELINE", "STAGE", "VERSION", "PENDING", "HELD", "RETRYING", "DEAD", "NOTES",
                ];
                super::remark_on_age(listed.counted_ms_ago);
                report(daemon.as_json, &listed, || {
                    terminal::table(header, listed.stages.iter().map(row))
                })
            }
            Self::Show { name } => {
                let shown = admin.get_stage(GetStageRequest { stage: name }).await?.into_inner();
                report(daemon.as_json, &shown, || details(&shown))
            }
            Self::Deploy(deploy) => deploy.run(daemon).await,
            Self::Rollback { names, reason } => deploy::show(
                daemon,
                admin.rollback(change(names, reason.unwrap_or_default())).await?.get_ref(),
            ),
            Self::Promote { names } => {
                deploy::show(daemon, admin.promote(change(names, String::new())).await?.get_ref())
            }
            Self::Abort { names } => {
                deploy::show(daemon, admin.abort(change(names, String::new())).await?.get_ref())
            }
            Self::Record { name, count } => {
                let started = admin.record(RecordRequest { stage: name.clone(), count }).await?;
                let next = format!(
                    "recording {count} deliveries; save them with `stagehost stage recordings {name} FILE`"
                );
                report(daemon.as_json, started.get_ref(), || line(&next))
            }
            Self::Recordings { name, file, dead_letters, offset } => {
                let request = GetRecordingsRequest {
                    stage: name.clone(),
                    dead_letters,
                    offset: offset.unwrap_or(0),
                };
                let GetRecordingsResponse { bundle, count } =
                    admin.get_recordings(request).await?.into_inner();
                ensure!(
                    count > 0,
                    "`{name}` has no such recording; make some with `stagehost stage record {name}`"
                );
                std::fs::write(&file, bundle)
                    .with_context(|| format!("cannot write {}", file.display()))?;
                report(daemon.as_json, &serde_json::json!({ "count": count }), || {
                    format!("saved {count} to {}", file.display())
                })
            }
            Self::Pause { target: Target { name, scope, partition }, reason } => {
                let paused = admin
                    .pause_stage(PauseStageRequest {
                        stage: name.clone(),
                        scope,
                        partition,
                        reason,
                    })
                    .await?;
                report(daemon.as_json, paused.get_ref(), || line(&format!("paused {name}")))
            }
            Self::Resume { target, consent } => {
                let pauses = pauses_within(daemon, &target).await?;
                let Target { name, scope, partition } = target;
                if pauses.len() > 1 {
                    consent
                        .ask(&format!("Lift all of these from {name}: {}", pauses.join("; ")))?;
                }
                let resumed = admin
                    .resume_stage(ResumeStageRequest { stage: name.clone(), scope, partition })
                    .await?;
                report(daemon.as_json, resumed.get_ref(), || match resumed.get_ref().lifted {
                    0 => line(&format!("{name} has no such pause; see `stagehost stage list`")),
                    _ => line(&format!("resumed {name}")),
                })
            }
        }
    }
}

/// Each as its place and its reason.
async fn pauses_within(daemon: &Connection, target: &Target) -> Result<Vec<String>> {
    let request = ListStagesRequest { scope: target.scope.clone() };
    let stages = daemon.client.admin().list_stages(request).await?.into_inner().stages.into_iter();
    let named = stages.filter(|own| {
        target.name == own.name || target.name == format!("{}/{}", own.pipeline, own.name)
    });
    let fits = |named: &str, own: &str| named.is_empty() || named == own;
    let within = named
        .flat_map(|own| own.pauses)
        .filter(|own| fits(&target.scope, &own.scope) && fits(&target.partition, &own.partition));
    let describe = |Pause { scope, partition, reason, .. }| {
        let place = if scope.is_empty() { "everywhere".to_owned() } else { format!("in {scope}") };
        let parts = [place, partition, reason].into_iter().filter(|part| !part.is_empty());
        parts.collect::<Vec<_>>().join(", ")
    };
    Ok(within.map(describe).collect())
}

/// What keeps a scope's messages from moving, a line for each stage.
pub async fn waits(daemon: &Connection, scope: &str) -> tonic::Result<Vec<String>> {
    let listed =
        daemon.client.admin().list_stages(ListStagesRequest { scope: scope.to_owned() }).await?;
    let stages = listed.into_inner().stages.into_iter().filter(|stage| stage.pending > 0);
    let waits =
        stages.map(|stage| (waiting_for(&stage), stage.name)).filter(|(wait, _)| !wait.is_empty());
    Ok(waits.map(|(wait, stage)| format!("{stage}: {wait}")).collect())
}

fn row(stage: &Stage) -> [String; 8] {
    let [pending, held, retrying, dead] =
        [stage.pending, stage.held, stage.retrying, stage.dead_letters]
            .map(|count| count.to_string());
    let notes: Vec<_> = standing(stage)
        .into_iter()
        .chain([waiting_for(stage)])
        .filter(|note| !note.is_empty())
        .collect();
    let notes = terminal::brief(&notes.join("; "), 200);
    [
        stage.pipeline.clone(),
        stage.name.clone(),
        version(stage.serving.as_ref()),
        pending,
        held,
        retrying,
        dead,
        notes,
    ]
}

pub fn version(version: Option<&Version>) -> String {
    version
        .map(|version| line(&format!("{} {:.12}", version.version, version.digest)))
        .unwrap_or_default()
}

/// How its versions are doing, as far as there is anything to say.
pub fn standing(stage: &Stage) -> Vec<String> {
    let probation = stage.probation.map(|Probation { length, passed, strikes }| {
        format!("on probation, {passed} of {length} passed, {strikes} strikes")
    });
    let trial = stage.trial.as_ref().map(|trial| {
        let (tried, Probation { passed, strikes, .. }) =
            (version(trial.version.as_ref()), trial.probation.unwrap_or_default());
        match &trial.kind {
            Some(trial::Kind::Canary(Canary { scopes, percent })) => {
                let share = (*percent > 0).then(|| format!("{percent}% of partitions"));
                let reach: Vec<_> = scopes.iter().cloned().chain(share).collect();
                format!(
                    "canary {tried} on {}, {passed} passed, {strikes} strikes",
                    reach.join(", ")
                )
            }
            Some(trial::Kind::Shadow(Shadow { same, different, skipped })) => {
                format!("shadow {tried}, {same} same, {different} different, {skipped} skipped")
            }
            None => tried,
        }
    });
    let note = (!stage.note.is_empty()).then(|| format!("taken back: {}", stage.note));
    [probation, trial, note].into_iter().flatten().collect()
}

fn details(
    GetStageResponse { stage, history, differences, counters }: &GetStageResponse,
) -> String {
    let stage = stage.clone().unwrap_or_default();
    let mut lines = vec![format!(
        "{}/{} serves {}",
        stage.pipeline,
        stage.name,
        version(stage.serving.as_ref())
    )];
    lines.extend(
        standing(&stage)
            .into_iter()
            .chain([waiting_for(&stage)])
            .filter(|note| !note.is_empty())
            .map(|note| indented(&note, 2)),
    );
    let counters: std::collections::BTreeMap<_, _> = counters.iter().collect();
    lines.extend(counters.into_iter().map(|(name, count)| line(&format!("{name}: {count}"))));
    for Difference { delivery, lines: how } in differences {
        lines.push(format!(
            "\n{}",
            indented(&format!("{delivery} (serving -> shadow)\n{}", how.join("\n")), 2)
        ));
    }
    let entry = |entry: &HistoryEntry| {
        let (version, reason) = (
            format!("{} {:.12}", entry.version, entry.digest),
            entry.reason.lines().next().unwrap_or_default(),
        );
        [
            terminal::time(entry.at_ms),
            line(&entry.action),
            line(&version),
            line(&entry.actor),
            line(reason),
        ]
    };
    format!(
        "{}\n\n{}",
        lines.join("\n"),
        terminal::table(["TIME", "ACTION", "VERSION", "BY", "DETAIL"], history.iter().map(entry))
    )
}

fn waiting_for(stage: &Stage) -> String {
    let paused = |Pause { scope, partition, reason, .. }: &Pause| {
        let parts = [(" in ", scope), (" for ", partition), (": ", reason)].into_iter();
        parts
            .filter(|(_, part)| !part.is_empty())
            .fold("paused".to_owned(), |text, (word, part)| text + word + part)
    };
    let not_run = stage.serving.is_none().then(|| "this host does not run its pipeline".to_owned());
    let own = Some(stage.waiting_for.clone()).filter(|wait| !wait.is_empty());
    stage.pauses.iter().map(paused).chain(not_run).chain(own).collect::<Vec<_>>().join("; ")
}
