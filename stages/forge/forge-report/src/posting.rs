//! Brings a pull request in line with its standing. Each write may be repeated, and is recorded before
//! the next is asked for.

use forge_common::checks::OWN_CONTEXT;
use forge_common::records::{Phase, Standing, unlabelled_key};
use forge_common::{Forge, Happening, Pull, Step, Stop, Urgency, millis, wait_until};
use merge_queue_model::ids;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use stagehost_sdk::{git, state};

use crate::wording::{self, Sequel};

const MOST_DOUBLINGS: u32 = 5;

/// What the pull request shows.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Posted {
    /// Starts the comment, so that it is found again if the answer to making it is lost.
    marker: String,
    /// What the comment is about to be made with. A delivery runs again if the standing changes
    /// meanwhile, and other words would then make a second comment.
    draft: Option<String>,
    comment: Option<u64>,
    /// Digests.
    text: String,
    status: String,
    /// The head on which the status is pending.
    pending_on: Option<String>,
    /// Progress is gathered until then.
    due_ms: Option<i64>,
    posted_ms: i64,
    /// In a row.
    failures: u32,
    ending: Ending,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Ending {
    cause: String,
    since_ms: i64,
    sequel: Option<Sequel>,
    /// It has been closed, or has lost its label.
    is_tidy: bool,
}

struct Poster<'a> {
    forge: &'a Forge,
    standing: &'a Standing,
    posted: Posted,
    now_ms: i64,
}

pub fn post(forge: &Forge, standing: &Standing) -> Step<()> {
    let key = format!("report/{}", standing.pin.number);
    let before: Posted = state::get(&key)?.unwrap_or_default();
    let mut poster = Poster { forge, standing, posted: before.clone(), now_ms: forge.api.now_ms };
    let step = if standing.is_active() { poster.progress() } else { poster.ending() };
    // Each try uses some of the allowance, which others need.
    let failures = &mut poster.posted.failures;
    let step = match step {
        Err(Stop::Away(reason)) => {
            *failures += 1;
            Err(Stop::Wait(
                forge.settings.poll * (1 << (*failures - 1).min(MOST_DOUBLINGS)),
                reason,
            ))
        }
        other => other.inspect(|()| *failures = 0),
    };
    if poster.posted != before {
        state::put(&key, &poster.posted)?;
    }
    step
}

impl Poster<'_> {
    fn progress(&mut self) -> Step<()> {
        let gap_ms = millis(self.forge.settings.poll);
        let soonest_ms = (self.now_ms + gap_ms / 10).max(self.posted.posted_ms + gap_ms);
        wait_until(*self.posted.due_ms.get_or_insert(soonest_ms), self.now_ms, "")?;
        let step = self.comment(Urgency::Progress).and_then(|()| self.status(Urgency::Progress));
        if step.is_ok() {
            (self.posted.due_ms, self.posted.posted_ms) = (None, self.now_ms);
        }
        // The request does not wait for this, so it must not seem to.
        step.map_err(Stop::quiet)
    }

    fn ending(&mut self) -> Step<()> {
        let Standing { cause, phase, pin, keeps_label, .. } = self.standing;
        if self.posted.ending.cause != *cause {
            self.posted.ending =
                Ending { cause: cause.clone(), since_ms: self.now_ms, ..Ending::default() };
            self.posted.due_ms = None;
        }
        if *phase == Phase::Landed && self.posted.ending.sequel.is_none() {
            self.posted.ending.sequel = Some(self.sequel()?);
        }
        let sequel = self.posted.ending.sequel;
        match (phase, sequel) {
            // Nothing needs saying, unless something else was said.
            (Phase::Cancelled, _) | (_, Some(Sequel::Merged)) if self.posted.marker.is_empty() => {}
            (Phase::Cancelled | Phase::Declined, _) | (_, Some(Sequel::Merged)) => {
                self.comment(Urgency::Tidying)?
            }
            (Phase::Forbidden, _) => self.comment(Urgency::Progress)?,
            _ => self.comment(Urgency::Needed)?,
        }
        if !self.posted.ending.is_tidy {
            if sequel == Some(Sequel::Closed) {
                self.permit(Urgency::Needed)?;
                self.forge.edit(pin.number, "state", "closed")?;
            } else if sequel != Some(Sequel::Merged)
                && !keeps_label
                && let Some(pull) =
                    self.forge.pull(pin.number)?.filter(|pull| self.forge.is_labelled(pull))
            {
                self.permit(Urgency::Tidying)?;
                self.forge.remove_label(&pull)?;
                state::put(&unlabelled_key(pin.number), &true)?;
            }
            self.posted.ending.is_tidy = true;
        }
        if *phase == Phase::Ejected || self.posted.pending_on.as_ref() == Some(&pin.head) {
            self.status(Urgency::Tidying)?;
        }
        Ok(())
    }

    /// A code host takes a moment to notice that a pull request's head is on its base.
    fn sequel(&self) -> Step<Sequel> {
        let (forge, Standing { pin, revision, strategy, .. }) = (self.forge, self.standing);
        let Some(pull) = forge.pull(pin.number)?.filter(Pull::is_open) else {
            return Ok(Sequel::Merged);
        };
        let (head, repository) = (&pull.head.sha, &forge.repository);
        let is_on_branch = || -> Step<bool> {
            let are_here = !revision.is_empty()
                && git::read(repository, head)?.and(git::read(repository, revision)?).is_some();
            Ok(are_here
                && git::merge_base(repository, head, std::slice::from_ref(revision))?.as_ref()
                    == Some(head))
        };
        if *head != pin.head && head != revision && !is_on_branch()? {
            return Ok(Sequel::Open);
        } else if revision.is_empty() {
            return Ok(Sequel::Closed);
        } else if forge.host.mark_merged(forge, pin.number, revision)? {
            return Ok(Sequel::Merged);
        }
        let is_hopeless = pull.is_fork()
            && strategy.rewrites()
            && forge.own.r#type == merge_queue_model::ForgeType::GitHub;
        let waited_ms = self.now_ms - self.posted.ending.since_ms;
        if !is_hopeless && waited_ms < (millis(forge.own.sweep) * 2).max(10_000) {
            wait_until(
                self.now_ms + waited_ms.max(millis(forge.settings.poll) / 4),
                self.now_ms,
                "",
            )?;
        }
        Ok(Sequel::Closed)
    }

    fn comment(&mut self, urgency: Urgency) -> Step<()> {
        let (forge, number) = (self.forge, self.standing.pin.number);
        let text = wording::comment(forge, self.standing, self.posted.ending.sequel);
        let digest = ids::digest(&[&text]);
        if self.posted.text == digest {
            return Ok(());
        }
        self.permit(urgency)?;
        let body = |marker: &str, text: &str| json!({ "body": format!("{marker}\n{text}") });
        if let Some(id) = self.posted.comment {
            let path = forge.path(&format!("/issues/comments/{id}"));
            let reply = forge.api.send("PATCH", &path, &body(&self.posted.marker, &text))?;
            if reply.is_gone() {
                (self.posted.comment, self.posted.marker) = (None, String::new());
                return self.comment(urgency);
            }
            return reply.ok().map(|_| self.posted.text = digest);
        }
        let Some(draft) = self.posted.draft.take() else {
            if self.posted.marker.is_empty() {
                self.posted.marker = format!(
                    "<!-- stagehost {:.16} -->",
                    ids::digest(&[&text, &self.now_ms.to_string()])
                );
            }
            self.posted.draft = Some(text);
            return forge.keep_permit(&number.to_string());
        };
        self.posted.comment =
            forge.host.events(forge, number)?.into_iter().find_map(|event| match event.what {
                Happening::Comment { id, body } if body.starts_with(&self.posted.marker) => {
                    Some(id)
                }
                _ => None,
            });
        if self.posted.comment.is_none() {
            let path = forge.path(&format!("/issues/{number}/comments"));
            let made = forge
                .api
                .send("POST", &path, &body(&self.posted.marker, &draft))?
                .json_if_there::<Value>()?;
            self.posted.comment = made.and_then(|made| made["id"].as_u64());
            self.posted.text = ids::digest(&[&draft]);
        }
        self.comment(urgency)
    }

    fn status(&mut self, urgency: Urgency) -> Step<()> {
        let (head, (state, description)) =
            (&self.standing.pin.head, wording::status(self.standing));
        let digest = ids::digest(&[head, state, &description]);
        if self.posted.status == digest {
            return Ok(());
        }
        self.permit(urgency)?;
        let mut body =
            json!({ "context": OWN_CONTEXT, "state": state, "description": description });
        if let Some(url) = wording::link_to(&self.standing.build_url) {
            body["target_url"] = url.into();
        }
        self.forge
            .api
            .send("POST", &self.forge.path(&format!("/statuses/{head}")), &body)?
            .ok_or_moot()?;
        (self.posted.status, self.posted.pending_on) =
            (digest, (state == "pending").then(|| head.clone()));
        Ok(())
    }

    fn permit(&self, urgency: Urgency) -> Step<()> {
        self.forge.permit(&self.standing.pin.number.to_string(), urgency)
    }
}
