//! Showing, pausing and resuming stages.

use stagehost_api::admin::*;
use stagehost_engine::meters::Ending;
use stagehost_engine::swap::{self, Slot};
use stagehost_engine::{Engine, Error, Wiring, time_of};
use stagehost_store::Backlog;

use super::hosts::spread;
use super::{Context, Result, given};

pub async fn list_stages(
    cx: &Context<'_>,
    request: ListStagesRequest,
) -> Result<ListStagesResponse> {
    let mut listed = own_part(cx, given(&request.scope)).await?;
    listed.stages = with_other_hosts(cx, listed.stages).await;
    if cx.method.caller.is_limited() {
        // It quotes an error from any scope.
        listed.stages.iter_mut().for_each(|stage| stage.note.clear());
    }
    Ok(listed)
}

/// The counts are the database's, so another host that asks has them already.
async fn own_part(cx: &Context<'_>, scope: Option<&str>) -> Result<ListStagesResponse> {
    match cx.is_forwarded {
        true => Ok(ListStagesResponse { stages: stages(cx.engine, scope), counted_ms_ago: 0 }),
        false => counted_stages(cx.engine, scope).await,
    }
}

pub(crate) async fn counted_stages(
    engine: &Engine,
    scope: Option<&str>,
) -> Result<ListStagesResponse> {
    let (backlogs, dead) =
        tokio::try_join!(engine.backlogs(scope), engine.count_dead_letters(scope))?;
    let (wiring, mut stages) = (engine.wiring(), stages(engine, scope));
    for stage in &mut stages {
        let registry = &wiring.pipeline(&stage.pipeline)?.registry;
        let own = &registry.stages[registry.stage(&stage.name).map_err(Error::NotFound)?];
        let is_its = |backlog: &&Backlog| match &backlog.stage {
            _ if backlog.pipeline != *registry.name => false,
            Some(name) => name == own.position_holder(),
            None => own.consumes.iter().any(|&topic| *registry.topic(topic).name == backlog.topic),
        };
        let its = || backlogs.rows.iter().filter(is_its);
        for Backlog { pending, held, retrying, .. } in its() {
            (stage.pending, stage.held, stage.retrying) =
                (stage.pending + pending, stage.held + held, stage.retrying + retrying);
        }
        let reasons = its().map(|own| (own.retrying > 0, &own.waiting_for));
        stage.waiting_for =
            reasons.max().and_then(|(_, reason)| reason.clone()).unwrap_or_default();
        stage.oldest_at_ms =
            its().map(|own| own.oldest).filter(|own| *own > 0).min().map_or(0, time_of);
        let letters = dead
            .rows
            .iter()
            .filter(|own| (&own.pipeline, &own.failed_in) == (&stage.pipeline, &stage.name));
        stage.dead_letters = letters.map(|own| own.count).sum();
    }
    Ok(ListStagesResponse { stages, counted_ms_ago: backlogs.age.max(dead.age).as_millis() as i64 })
}

/// Those named `pipeline/stage`, without their backlogs, which can take long to count.
pub async fn stages_named(cx: &Context<'_>, names: &[String]) -> Result<Vec<Stage>> {
    let mut all = stages(cx.engine, None);
    all.retain(|stage| names.contains(&format!("{}/{}", stage.pipeline, stage.name)));
    Ok(with_other_hosts(cx, all).await)
}

async fn with_other_hosts(cx: &Context<'_>, mut stages: Vec<Stage>) -> Vec<Stage> {
    let others: Vec<ListStagesResponse> =
        cx.gather("ListStages", &ListStagesRequest::default()).await;
    for other in others.into_iter().flat_map(|answer| answer.stages) {
        if let Some(own) = stages
            .iter_mut()
            .find(|own| (&own.pipeline, &own.name) == (&other.pipeline, &other.name))
        {
            add_standing(own, other);
        }
    }
    stages
}

/// Adds what another host has counted of the same versions.
fn add_standing(own: &mut Stage, other: Stage) {
    let add = |own: &mut Option<Probation>, other: Option<Probation>| {
        if let Some((own, other)) = own.as_mut().zip(other) {
            (own.passed, own.strikes) = (own.passed + other.passed, own.strikes + other.strikes);
            own.passed = if own.length > 0 { own.passed.min(own.length) } else { own.passed };
        }
    };
    own.is_held |= other.is_held;
    own.handled += other.handled;
    if own.note.is_empty() {
        own.note = other.note;
    }
    if own.serving.is_none() {
        (own.serving, own.previous) = (other.serving, other.previous);
        (own.probation, own.trial) = (other.probation, other.trial);
    } else if own.serving == other.serving {
        add(&mut own.probation, other.probation);
        let Some((own, other)) = own.trial.as_mut().zip(other.trial) else { return };
        add(&mut own.probation, other.probation);
        if let (Some(trial::Kind::Shadow(own)), Some(trial::Kind::Shadow(other))) =
            (&mut own.kind, other.kind)
        {
            own.same += other.same;
            own.different += other.different;
            own.skipped += other.skipped;
        }
    }
}

fn stages(engine: &Engine, scope: Option<&str>) -> Vec<Stage> {
    let (wiring, pauses, mut stages) = (engine.wiring(), engine.pauses(), Vec::new());
    for pipeline in &wiring.pipelines {
        for (index, stage) in pipeline.registry.stages.iter().enumerate() {
            let id = (&*pipeline.registry.name, &*stage.name);
            let pauses = pauses.iter().filter(|pause| (&*pause.pipeline, &*pause.stage) == id);
            let pauses =
                pauses.filter(|pause| scope.zip(given(&pause.scope)).is_none_or(|(a, b)| a == b));
            let pause = |pause: &stagehost_store::Pause| Pause {
                scope: pause.scope.clone(),
                partition: pause.partition.clone(),
                reason: pause.reason.clone(),
                paused_at_ms: pause.paused_at_ms,
            };
            stages.push(Stage {
                pipeline: id.0.to_owned(),
                name: id.1.to_owned(),
                consumes: stage.manifest.consumes.clone(),
                pauses: pauses.map(pause).collect(),
                ..pipeline.slot(index).as_ref().map(versions).unwrap_or_default()
            });
        }
    }
    stages
}

fn versions(slot: &Slot) -> Stage {
    let (versions, standing) = (&slot.versions, slot.standing());
    let version = |version: &swap::Version| Version {
        digest: version.digest.clone(),
        version: version.version.clone(),
        source: version.source.clone(),
        actor: version.actor.clone(),
        deployed_at_ms: version.at_ms,
    };
    let probation = |length| move |(passed, strikes)| Probation { length, passed, strikes };
    let report = standing.shadow.unwrap_or_default();
    let trial = versions.trial.as_ref().map(|(tried, trial)| Trial {
        version: Some(version(tried)),
        kind: Some(match trial.clone() {
            swap::Trial::Shadow => trial::Kind::Shadow(Shadow {
                same: report.same,
                different: report.different,
                skipped: report.skipped,
            }),
            swap::Trial::Canary { scopes, percent } => {
                trial::Kind::Canary(Canary { scopes, percent })
            }
        }),
        probation: standing.canary.map(probation(0)),
    });
    Stage {
        serving: Some(version(&versions.serving)),
        probation: standing.probation.map(probation(versions.serving.probation)),
        trial,
        note: versions.note.clone(),
        is_held: standing.is_held,
        handled: Ending::ALL.map(|ending| standing.meter.count(ending)).iter().sum(),
        previous: versions.earlier.last().map(version),
        ..Stage::default()
    }
}

pub async fn get_stage(cx: &Context<'_>, request: GetStageRequest) -> Result<GetStageResponse> {
    let (engine, wiring) = (cx.engine, cx.engine.wiring());
    let (pipeline, stage) = wiring.stage(&request.stage)?;
    let standing = pipeline.slot(stage).as_ref().map(Slot::standing).unwrap_or_default();
    let (pipeline, stage) = (&pipeline.registry.name, &pipeline.registry.stages[stage].name);
    let history = engine.history(pipeline, stage).await?.into_iter().map(|deploy| HistoryEntry {
        action: deploy.action,
        digest: deploy.digest,
        version: deploy.version,
        actor: deploy.actor,
        at_ms: deploy.at_ms,
        reason: deploy.reason,
    });
    let examples = standing.shadow.into_iter().flat_map(|report| report.examples);
    let mut all = own_part(cx, None).await?.stages.into_iter();
    let mut response = GetStageResponse {
        stage: all.find(|own| *own.pipeline == **pipeline && *own.name == **stage),
        history: history.collect(),
        differences: examples.map(|(delivery, lines)| Difference { delivery, lines }).collect(),
        counters: standing.counters.into_iter().collect(),
    };
    for other in cx.gather::<GetStageResponse>("GetStage", &request).await {
        response
            .stage
            .iter_mut()
            .zip(other.stage)
            .for_each(|(own, other)| add_standing(own, other));
        response.differences.extend(other.differences);
        for (name, amount) in other.counters {
            let own = response.counters.entry(name).or_default();
            *own = own.saturating_add(amount);
        }
    }
    match response.stage.as_ref().is_some_and(|stage| stage.serving.is_some()) {
        true => Ok(response),
        false => Err(Error::NotFound(format!("no host runs `{pipeline}`; start one that does"))),
    }
}

pub async fn pause_stage(
    cx: &Context<'_>,
    request: PauseStageRequest,
) -> Result<PauseStageResponse> {
    let pause = pause_of(&cx.engine.wiring(), &request.stage, request.scope, request.partition)?;
    cx.engine.pause(stagehost_store::Pause { reason: request.reason, ..pause }).await?;
    spread(cx, "").await;
    Ok(PauseStageResponse {})
}

pub async fn resume_stage(
    cx: &Context<'_>,
    request: ResumeStageRequest,
) -> Result<ResumeStageResponse> {
    let within = pause_of(&cx.engine.wiring(), &request.stage, request.scope, request.partition)?;
    let stage = format!("{}/{}", within.pipeline, within.stage);
    // A hold is on the whole stage.
    let stage = if cx.method.caller.is_limited() { String::new() } else { stage };
    let pauses = cx.engine.resume(within.clone()).await?;
    let is_wider = |own: &stagehost_store::Pause| {
        own.covers(&within.pipeline, &within.stage, &within.scope, &within.partition)
    };
    if pauses == 0 && cx.engine.pauses().iter().any(is_wider) {
        let fix = "resume it as it was paused, which `stagehost stage list` shows";
        return Err(Error::Invalid(format!("`{}` has a wider pause; {fix}", within.stage)));
    }
    let was_held = cx.engine.hurry(&stage);
    let lifted = pauses + u64::from(spread(cx, &stage).await || was_held);
    Ok(ResumeStageResponse { lifted: lifted.try_into().unwrap_or(i32::MAX) })
}

fn pause_of(
    wiring: &Wiring,
    name: &str,
    scope: String,
    partition: String,
) -> Result<stagehost_store::Pause> {
    let (pipeline, stage) = wiring.stage(name)?;
    pipeline.settings_of(given(&scope))?;
    let (pipeline, stage) =
        (pipeline.registry.name.to_string(), pipeline.registry.stages[stage].name.to_string());
    Ok(stagehost_store::Pause { pipeline, stage, scope, partition, ..Default::default() })
}
