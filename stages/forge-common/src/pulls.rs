//! Pull requests, in the calls that GitHub and Gitea have in common.

use chrono::{DateTime, FixedOffset};
use serde::Deserialize;
use serde_json::{Value, json};
use wildmatch::WildMatch;

use crate::api::{escaped, or_default};
use crate::{Forge, Step};

pub(crate) type Time = DateTime<FixedOffset>;

#[derive(Clone, Deserialize)]
pub struct Pull {
    pub number: u64,
    state: String,
    #[serde(default)]
    pub draft: bool,
    #[serde(default)]
    pub merged: bool,
    pub merge_commit_sha: Option<String>,
    pub title: String,
    #[serde(deserialize_with = "or_default")]
    pub body: String,
    pub html_url: String,
    #[serde(deserialize_with = "or_default")]
    pub user: User,
    #[serde(deserialize_with = "or_default")]
    labels: Vec<Label>,
    /// How many there are. A list leaves it out.
    #[serde(default)]
    pub comments: u64,
    updated_at: Time,
    pub head: Side,
    pub base: Side,
    /// Set if it is in one of GitHub's native stacks, whose members cannot be retargeted.
    stack: Option<NativeStack>,
}

#[derive(Clone, Deserialize)]
struct NativeStack {
    base: StackBase,
}

#[derive(Clone, Deserialize)]
struct StackBase {
    #[serde(rename = "ref")]
    branch: String,
}

#[derive(Clone, Deserialize)]
pub struct Side {
    #[serde(rename = "ref")]
    pub branch: String,
    pub sha: String,
    repo: Option<Repo>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Repo {
    id: u64,
    default_branch: String,
}

#[derive(Clone, Default, Deserialize)]
pub struct User {
    pub login: String,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Label {
    #[serde(default)]
    id: u64,
    pub name: String,
}

impl Pull {
    pub fn is_open(&self) -> bool {
        self.state == "open"
    }

    pub fn updated_at_ms(&self) -> i64 {
        self.updated_at.timestamp_millis()
    }

    /// Its head is no branch of this repository.
    pub fn is_fork(&self) -> bool {
        self.head.repo != self.base.repo || self.head.branch.starts_with("refs/")
    }

    /// The branch that its native stack targets, if it is in one.
    pub fn native_stack_base(&self) -> Option<&str> {
        self.stack.as_ref().map(|stack| &*stack.base.branch)
    }

    pub fn stands_on(&self, other: &Self) -> bool {
        !other.is_fork() && other.head.branch == self.base.branch
    }
}

impl Forge {
    pub fn pull(&self, number: u64) -> Step<Option<Pull>> {
        self.api.get(&self.path(&format!("/pulls/{number}")))?.json_if_there()
    }

    pub fn open_pulls(&self) -> Step<Vec<Pull>> {
        self.list(&format!("/pulls?{}", self.host.open_query()))
    }

    /// The open pull requests that stand on this one.
    pub fn pulls_above(&self, pull: &Pull) -> Step<Vec<Pull>> {
        let filter = if self.own.r#type == merge_queue_model::ForgeType::GitHub {
            "base"
        } else {
            "base_branch"
        };
        let mut found: Vec<Pull> =
            self.list(&format!("/pulls?state=open&{filter}={}", escaped(&pull.head.branch)))?;
        found.retain(|above| above.stands_on(pull));
        Ok(found)
    }

    /// The open pull requests under this one, top first, down to one whose base `is_trunk`.
    pub fn pulls_below(&self, pull: &Pull, is_trunk: impl Fn(&str) -> bool) -> Step<Vec<Pull>> {
        let (mut open, mut stack) = (None::<Vec<Pull>>, Vec::<Pull>::new());
        loop {
            let lowest = stack.last().unwrap_or(pull);
            if is_trunk(&lowest.base.branch) || self.is_lasting(lowest, &lowest.base.branch) {
                return Ok(stack);
            }
            let open = match &mut open {
                Some(open) => open,
                unread => unread.insert(self.open_pulls()?),
            };
            let Some(below) = open.iter().position(|own| lowest.stands_on(own)) else {
                return Ok(stack);
            };
            stack.push(open.remove(below));
        }
    }

    /// The queue of this scope that it would land in, by the base of its stack.
    pub fn queue_for_pull(&self, scope: &str, pull: &Pull) -> Step<Option<String>> {
        let below = self.pulls_below(pull, |branch| self.queue_for(scope, branch).is_some())?;
        let queue = self.queue_for(scope, &below.last().unwrap_or(pull).base.branch);
        Ok(queue.or_else(|| self.queue_for(scope, pull.native_stack_base()?)))
    }

    fn is_lasting(&self, pull: &Pull, branch: &str) -> bool {
        pull.base.repo.as_ref().is_some_and(|repo| repo.default_branch == branch)
            || self
                .own
                .lasting_branches
                .iter()
                .any(|pattern| WildMatch::new(pattern).matches(branch))
    }

    /// Whether its branch is only there for the pull request, so that the queue may rewrite it.
    pub fn has_own_branch(&self, pull: &Pull) -> Step<bool> {
        #[derive(Deserialize)]
        struct Branch {
            protected: bool,
        }
        if pull.is_fork() || self.is_lasting(pull, &pull.head.branch) {
            return Ok(false);
        }
        let branch =
            self.api.get(&self.path(&Self::branch_path(&pull.head.branch)))?.json_if_there()?;
        Ok(branch.is_some_and(|own: Branch| !own.protected))
    }

    pub fn may_write(&self, user: &str) -> Step<bool> {
        #[derive(Deserialize)]
        struct Access {
            permission: String,
        }
        let path = self.path(&format!("/collaborators/{}/permission", escaped(user)));
        let access = self.api.get_within(self.own.sweep, &path)?.json_if_there()?;
        Ok(access
            .is_some_and(|own: Access| ["write", "admin", "owner"].contains(&&*own.permission)))
    }

    /// Whether the labels and commands of `user` count.
    pub fn may_queue(&self, user: &str) -> Step<bool> {
        let is_allowed_bot = self.own.allowed_bots.iter().any(|bot| bot.eq_ignore_ascii_case(user));
        Ok(is_allowed_bot || self.may_write(user)?)
    }

    pub fn is_own_label(&self, name: &str) -> bool {
        name.to_lowercase() == self.own.label.to_lowercase()
    }

    pub fn is_labelled(&self, pull: &Pull) -> bool {
        pull.labels.iter().any(|label| self.is_own_label(&label.name))
    }

    pub fn remove_label(&self, pull: &Pull) -> Step<()> {
        for Label { id, name } in pull.labels.iter().filter(|label| self.is_own_label(&label.name))
        {
            let path = format!("/issues/{}/labels/{}", pull.number, self.host.label_key(*id, name));
            self.api.send("DELETE", &self.path(&path), &Value::Null)?.ok_or_moot()?;
        }
        Ok(())
    }

    /// Changes the base of pull request `number`. Returns the code host's message if it refuses.
    pub fn set_base(&self, number: u64, base: &str) -> Step<Option<String>> {
        let path = self.path(&format!("/pulls/{number}"));
        let reply = self.api.send("PATCH", &path, &json!({ "base": base }))?;
        let status = reply.status();
        Ok((status >= 400).then(|| format!("{status} {:.300}", reply.message())))
    }

    pub fn edit(&self, number: u64, field: &str, value: &str) -> Step<()> {
        self.api
            .send("PATCH", &self.path(&format!("/pulls/{number}")), &json!({ field: value }))?
            .ok_or_moot()
    }
}
