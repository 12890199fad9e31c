//! A real branch, through the `git` capability.

use merge_queue_common::repository::{self, Judged, Repository};
use merge_queue_model::{Settings, ids};
use stagehost_sdk::git::{self, Pushed};
use stagehost_sdk::{Result, state};

use crate::{Applied, Merger, Refusal, Step, heads, restored, strategies};

pub(crate) struct Git {
    pub repository: Repository,
    pub settings: Settings,
}

impl Merger for Git {
    fn tip(&self) -> Result<String> {
        self.repository.tip()
    }

    fn survey(&self, steps: &[Step], since_ms: i64) -> Result<(String, Option<Refusal>)> {
        let refuse = |step: &Step, reason| Some(Refusal { step: step.id.clone(), reason });
        let mut pins = Vec::new();
        for (step, uri) in
            steps.iter().flat_map(|step| step.uris.iter().map(move |uri| (step, uri)))
        {
            match self.repository.pin(uri)? {
                Ok(_) if uri.starts_with("git:") != step.uris[0].starts_with("git:") => {
                    return Ok((
                        String::new(),
                        refuse(step, "it mixes git:// and github:// URIs; use one kind".into()),
                    ));
                }
                Ok(pinned) => pins.push((step, pinned)),
                Err(reason) => return Ok((String::new(), refuse(step, reason))),
            }
        }
        let names = pins
            .iter()
            .map(|(_, pinned)| pinned.r#ref.clone())
            .chain([self.repository.target.clone()]);
        let refs = git::refs_since(&self.repository.name, &names.collect::<Vec<_>>(), since_ms)?;
        let tip = self.repository.tip_among(&refs)?;
        for (step, pinned) in pins.into_iter().filter(|_| self.settings.check_staleness) {
            // A ref that was deleted says nothing against its commit.
            if let Some((name, now)) =
                refs.iter().find(|(name, now)| *name == pinned.r#ref && *now != pinned.commit)
                && !heads::list_own_moves(step, &pinned.commit)?.contains(now)
                && !(step.is_restored()
                    && self.apply(&tip, step)?.is_ok_and(|own| own.commit == tip))
            {
                let was = &pinned.commit;
                let reason = format!(
                    "the request is stale: {name} has moved from {was} to {now}; queue the new head"
                );
                return Ok((tip, refuse(step, reason)));
            }
        }
        Ok((tip, None))
    }

    fn apply(&self, onto: &str, step: &Step) -> Judged<Applied> {
        let memos = self.memo_prefix(step);
        let key = format!("{memos}{onto}");
        let applied = match state::get::<Applied>(&key)? {
            Some(applied) if self.has(&applied.commit)? => applied,
            _ if step.is_restored()
                && restored::has_landed(&self.repository, &self.settings, onto, step, &memos)? =>
            {
                return strategies::apply_nothing(&self.repository, onto).map(Ok);
            }
            _ => match strategies::apply(&self.repository, &self.settings, onto, step)? {
                Ok(applied) => {
                    state::put(&key, &applied)?;
                    strategies::record_rewrites(&applied)?;
                    applied
                }
                refused => return Ok(refused),
            },
        };
        // Each time, since a host that has joined since may need it.
        let Applied { commit, .. } = &applied;
        git::keep(&self.repository.name, &format!("candidates/{commit}"), Some(commit))?;
        Ok(Ok(applied))
    }

    fn has(&self, commit: &str) -> Result<bool> {
        Ok(!commit.is_empty() && git::read(&self.repository.name, commit)?.is_some())
    }

    fn contains(&self, tip: &str, commit: &str) -> Result<bool> {
        if tip == commit || tip.is_empty() || !self.has(commit)? {
            return Ok(tip == commit);
        }
        let base = git::merge_base(&self.repository.name, commit, &[tip.into()])?;
        Ok(base.as_deref() == Some(commit))
    }

    fn paths_between(&self, old: &str, new: &str) -> Result<Option<Vec<String>>> {
        Ok(git::diff(&self.repository.name, old, new)?.map(repository::paths))
    }

    fn push(&self, from: &str, to: &str) -> Result<Pushed> {
        let Repository { name, target } = &self.repository;
        Ok(git::push(name, target, from, to, false)?)
    }
}

impl Git {
    /// The prefix of the keys under which the results of `step` are stored, by the commit below them.
    fn memo_prefix(&self, step: &Step) -> String {
        let settings = &self.settings;
        let mut inputs = vec![
            step.id.as_str(),
            step.strategy.word(),
            &settings.committer_name,
            &settings.committer_email,
            if settings.allow_unrelated_histories { "unrelated" } else { "related" },
        ];
        for (index, uri) in step.uris.iter().enumerate() {
            inputs.extend([uri, step.message(index).unwrap_or_default()]);
        }
        format!("applied/{}/", ids::digest(&inputs))
    }
}
