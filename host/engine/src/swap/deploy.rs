//! The one path by which versions change: edit a stage's [`Versions`], load what that needs, and
//! release it.

use std::collections::BTreeSet;
use std::sync::Arc;

use stagehost_contract::{Problems, Registry};
use stagehost_store::Deploy;

use super::load::Loader;
use super::release::{Action, Stamp, Step};
use super::{Trial, Verdict, Version, Versions, Wasm};
use crate::message::clip;
use crate::{Engine, Error, Wiring};

#[derive(Clone)]
pub struct Upload {
    pub stage: String,
    pub wasm: Wasm,
}

#[derive(Clone)]
pub enum Rollout {
    Serve {
        probation: u32,
    },
    /// The same, for the stage's own file, which has changed.
    File {
        probation: u32,
    },
    Try(Trial),
}

/// What goes in the history, or why the edit cannot be made.
type Edited = Result<Option<Action>, &'static str>;

/// Some stages, and perhaps the digest of the version that the caller saw on trial, or else serving.
type Meant<'a> = (&'a [String], Option<&'a str>);

impl Engine {
    /// Deploys all of the uploads or none. Returns the stages, each as `pipeline/stage`.
    pub async fn deploy(
        &self,
        uploads: Vec<Upload>,
        rollout: Rollout,
        actor: &str,
    ) -> Result<Vec<String>, Error> {
        let wiring = self.wiring();
        let for_each_instance = |Upload { stage, wasm }| {
            wiring
                .instances(&stage)
                .into_iter()
                .map(move |stage| Upload { stage, wasm: wasm.clone() })
        };
        let uploads: Vec<_> = uploads.into_iter().flat_map(for_each_instance).collect();
        self.change(actor, |stamp| self.deploy_as(uploads.clone(), &rollout, stamp)).await
    }

    pub(super) async fn deploy_as(
        &self,
        uploads: Vec<Upload>,
        rollout: &Rollout,
        stamp: Stamp,
    ) -> Result<Vec<String>, Error> {
        let wiring = self.wiring();
        let (mut steps, mut problems) = (Vec::<Step>::new(), Problems::default());
        for Upload { stage: name, wasm } in uploads {
            let (pipeline, stage, old) = wiring.slot(&name)?;
            let loader = Loader { shared: &self.shared, runtime: &wiring.runtime, pipeline, stage };
            if let Rollout::Try(Trial::Canary { scopes, .. }) = rollout {
                scopes.iter().try_for_each(|scope| pipeline.settings_of(Some(scope)).map(drop))?;
            }
            let component = match loader.compile(&wasm).await {
                Ok(component) => component,
                Err(own) => {
                    problems.merge(own);
                    continue;
                }
            };
            let version = stamp.version(&wasm, &component);
            let slots = pipeline.slots();
            let served: Vec<_> = slots.iter().map(|slot| &slot.versions.serving).collect();
            if let Err(problem) = check_owner(&pipeline.registry, &served, stage, &version) {
                problems.push(problem);
            } else if steps
                .iter()
                .any(|step| Arc::ptr_eq(&step.pipeline, pipeline) && step.stage == stage)
            {
                problems.push(format!("`{name}` is named twice"));
            }
            let mut versions = Versions::clone(&old.versions);
            match rollout {
                Rollout::Serve { probation } | Rollout::File { probation } => {
                    versions.serve(version.clone(), *probation)
                }
                Rollout::Try(trial) => versions.try_out(version.clone(), trial.clone()),
            }
            let name = match rollout {
                Rollout::Try(Trial::Shadow) => "shadow",
                Rollout::Try(Trial::Canary { .. }) => "canary",
                Rollout::Serve { .. } => "deploy",
                Rollout::File { .. } => {
                    versions.file = wasm.digest().to_owned();
                    "deploy"
                }
            };
            let slot = loader.slot(versions, Some((wasm.digest(), component)), Some(&old)).await?;
            let action = Some(Action { name, version, reason: wasm.source.clone() });
            steps.push(Step {
                pipeline: pipeline.clone(),
                stage,
                former: Some(Versions::clone(&old.versions)),
                slot,
                wasm: Some(wasm),
                action,
            });
        }
        self.install(problems.or(steps)?, &stamp).await
    }

    /// Takes back the last deploy of each stage. That restores code, not what it committed.
    pub async fn roll_back(
        &self,
        stages: Meant<'_>,
        actor: &str,
        reason: &str,
    ) -> Result<Vec<String>, Error> {
        self.edit(stages, actor, |versions, _| match versions.trial {
            Some(_) => {
                Err("it has a shadow or canary; end that first with `stagehost stage abort`")
            }
            None => versions.roll_back(reason),
        })
        .await
    }

    /// Puts each stage's shadow or canary in service.
    pub async fn promote(
        &self,
        stages: Meant<'_>,
        probation: u32,
        actor: &str,
    ) -> Result<Vec<String>, Error> {
        self.edit(stages, actor, |versions, stamp| {
            let (version, _) = versions.trial.clone().ok_or("it has no shadow or canary")?;
            versions.serve(Version { deploy: stamp.number, ..version.clone() }, probation);
            Ok(Some(Action { name: "promote", version, reason: String::new() }))
        })
        .await
    }

    pub async fn abort(&self, stages: Meant<'_>, actor: &str) -> Result<Vec<String>, Error> {
        self.edit(stages, actor, |versions, _| versions.abort("")).await
    }

    /// Acts on the end of a probation, unless the stage has moved on since.
    pub(crate) async fn judge(&self, verdict: &Verdict) -> Result<(), Error> {
        self.change("probation", |stamp| self.judge_as(verdict, stamp)).await
    }

    async fn judge_as(&self, verdict: &Verdict, stamp: Stamp) -> Result<(), Error> {
        let Verdict { ref stage, deploy, ref error } = *verdict;
        let wiring = self.wiring();
        let versions = wiring.slot(stage)?.2.versions;
        let is_tried = versions.trial.as_ref().is_some_and(|(version, _)| version.deploy == deploy);
        if !is_tried && versions.serving.deploy != deploy {
            return Ok(());
        }
        let own = [stage.clone()];
        let Some(error) = error else {
            let pass = |versions: &mut Versions, _: &Stamp| {
                versions.serving.probation = 0;
                Ok(None)
            };
            return self.edit_as(&own, stamp, &pass).await.map(drop);
        };
        let reason = clip(&format!("`{stage}` had {error}"));
        tracing::error!(stage, reason, "a deploy is taken back");
        let take_back = |versions: &mut Versions, _: &Stamp| {
            let action =
                if is_tried { versions.abort(&reason) } else { versions.roll_back(&reason) };
            versions.note.clone_from(&reason);
            action
        };
        // Stages that came together go together, if they all can.
        let came_along = |versions: &Versions| match &versions.trial {
            Some((version, _)) if is_tried => version.deploy == deploy,
            _ => !is_tried && versions.serving.deploy == deploy && !versions.earlier.is_empty(),
        };
        match self.edit_as(&wiring.stages_where(came_along), stamp.clone(), &take_back).await {
            Err(Error::Invalid(_) | Error::Refused(_)) => {
                self.edit_as(&own, stamp, &take_back).await
            }
            result => result,
        }
        .map(drop)
    }

    /// Newest first.
    pub async fn history(&self, pipeline: &str, stage: &str) -> Result<Vec<Deploy>, Error> {
        Ok(self.shared.store.deploys(pipeline, stage, 20).await?)
    }

    async fn edit(
        &self,
        (stages, digest): Meant<'_>,
        actor: &str,
        edit: impl Fn(&mut Versions, &Stamp) -> Edited + Sync,
    ) -> Result<Vec<String>, Error> {
        let edit = |versions: &mut Versions, stamp: &Stamp| {
            let latest = versions.trial.as_ref().map_or(&versions.serving, |(tried, _)| tried);
            if digest.is_some_and(|digest| digest != latest.digest) {
                return Err("its version has changed meanwhile; look again");
            }
            edit(versions, stamp)
        };
        let edit_all = |stamp: Stamp| {
            let (wiring, edit) = (self.wiring(), &edit);
            // Of a stage's instances, those that there is nothing to do for are passed over.
            let is_fit = |name: &String| {
                wiring.slot(name).is_ok_and(|(.., slot)| {
                    edit(&mut Versions::clone(&slot.versions), &stamp).is_ok()
                })
            };
            let of = |name: &String| {
                let (fit, unfit): (Vec<_>, _) =
                    wiring.instances(name).into_iter().partition(is_fit);
                if fit.is_empty() { unfit } else { fit }
            };
            let stages: Vec<_> = stages.iter().flat_map(of).collect();
            async move { self.edit_as(&stages, stamp, edit).await }
        };
        self.change(actor, edit_all).await
    }

    async fn edit_as(
        &self,
        stages: &[String],
        stamp: Stamp,
        edit: &(dyn Fn(&mut Versions, &Stamp) -> Edited + Sync),
    ) -> Result<Vec<String>, Error> {
        let (wiring, mut steps) = (self.wiring(), Vec::new());
        for name in stages.iter().collect::<BTreeSet<_>>() {
            let (pipeline, stage, old) = wiring.slot(name)?;
            let mut versions = Versions::clone(&old.versions);
            let action = edit(&mut versions, &stamp)
                .map_err(|why| Error::Invalid(format!("`{name}`: {why}")))?;
            let loader = Loader { shared: &self.shared, runtime: &wiring.runtime, pipeline, stage };
            let slot = loader.slot(versions, None, Some(&old)).await?;
            steps.push(Step {
                pipeline: pipeline.clone(),
                stage,
                former: Some(Versions::clone(&old.versions)),
                slot,
                wasm: None,
                action,
            });
        }
        self.install(steps, &stamp).await
    }
}

impl Versions {
    fn roll_back(&mut self, reason: &str) -> Edited {
        self.serving = self.earlier.pop().ok_or("it has no earlier version")?;
        self.trial = None;
        Ok(Some(Action {
            name: "rollback",
            version: self.serving.clone(),
            reason: reason.to_owned(),
        }))
    }

    fn abort(&mut self, reason: &str) -> Edited {
        let (version, _) = self.trial.take().ok_or("it has no shadow or canary")?;
        Ok(Some(Action { name: "abort", version, reason: reason.to_owned() }))
    }
}

impl Wiring {
    fn stages_where(&self, holds: impl Fn(&Versions) -> bool) -> Vec<String> {
        let mut names = Vec::new();
        for pipeline in self.running() {
            for (stage, slot) in pipeline.slots().iter().enumerate() {
                names.extend(holds(&slot.versions).then(|| pipeline.full_name(stage)));
            }
        }
        names
    }
}

/// Refuses the component of another stage. Two stages of one topic pass every other check.
pub(super) fn check_owner(
    registry: &Registry,
    served: &[&Version],
    stage: usize,
    new: &Version,
) -> Result<(), String> {
    let name = |place: usize| &*registry.stages[place].name;
    let is_own = |&place: &usize| name(place) == new.name || served[place].name == new.name;
    match (0..served.len()).find(is_own).filter(|_| !is_own(&stage)).map(name) {
        Some(owner) => {
            Err(format!("{} is the component of `{owner}`, not of `{}`", new.source, name(stage)))
        }
        None => Ok(()),
    }
}
