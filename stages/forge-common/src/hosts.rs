//! A repository on a code host, and the points on which code hosts differ.

use std::collections::BTreeSet;

use merge_queue_common::settings_of;
use merge_queue_model::uri::Location;
use merge_queue_model::{ForgeType, Settings, Strategy, ids};
use serde::de::DeserializeOwned;
use stagehost_sdk::{Result, git, settings};

use crate::api::{Api, escaped};
use crate::checks::{Report, Required};
use crate::gitea::Gitea;
use crate::github::GitHub;
use crate::{Pull, Step};

/// 10,000 entries on GitHub. A list is never used in part, since the rest may hold a failure.
const MOST_PAGES: usize = 100;

pub struct Forge {
    pub api: Api,
    pub settings: Settings,
    pub own: merge_queue_model::Forge,
    /// Its name among `[repositories]`.
    pub repository: String,
    pub remote: String,
    /// `owner/name`.
    pub full_name: String,
    pub host: &'static dyn Host,
}

pub trait Host {
    fn headers(&self) -> &'static [(&'static str, &'static str)];

    /// The query that asks for large pages, and the fewest entries that a page has if more may follow.
    fn paging(&self) -> (&'static str, usize);

    /// The query for the open pull requests, oldest first.
    fn open_query(&self) -> &'static str;

    fn uri(&self, forge: &Forge, pull: &Pull) -> String;

    /// Oldest first.
    fn events(&self, forge: &Forge, number: u64) -> Step<Vec<Event>>;

    /// For a push that the timeline does not show in its place.
    fn was_pushed_after(&self, forge: &Forge, pull: &Pull, at_ms: i64) -> Step<bool>;

    /// It stops if there is a protection that it cannot read.
    fn rules(&self, forge: &Forge, branch: &str) -> Step<Rules>;

    /// The last word of each reviewer whose word counts.
    fn votes(&self, forge: &Forge, number: u64) -> Step<Vec<Vote>>;

    /// What else `rules` ask of the reviews, and the pull request lacks.
    fn review_shortfalls(&self, forge: &Forge, number: u64, rules: &Rules) -> Step<Vec<String>>;

    /// Every status and check run on a commit. Finding out which app posted a status takes more requests.
    fn reports(&self, forge: &Forge, commit: &str, with_apps: bool) -> Step<Vec<Report>>;

    /// How the path of a pull request's label names it.
    fn label_key(&self, id: u64, name: &str) -> String;

    /// Has it shown as merged, if there is a call for that.
    fn mark_merged(&self, forge: &Forge, number: u64, commit: &str) -> Step<bool>;

    /// Stops what the code host's own CI runs for a branch, if there is a call for that.
    fn cancel_runs(&self, forge: &Forge, branch: &str) -> Step<()>;

    /// The open issues and pull requests that pull request `number` may not be merged before.
    fn list_blockers(&self, forge: &Forge, number: u64) -> Step<Vec<Blocker>>;

    /// The strategies that the repository's merge settings do not allow.
    fn list_disabled_strategies(&self, forge: &Forge) -> Step<Vec<Strategy>>;

    /// Whether the code host deletes a pull request's branch as soon as a push merges it.
    fn deletes_merged_branches(&self, forge: &Forge) -> Step<bool>;

    /// Where the code host's own CI looks for workflows. It uses the first directory that exists.
    fn workflow_directories(&self) -> &'static [&'static str];

    /// What would keep the queue from pushing to the branch, or from tidying up after itself.
    fn problems(&self, forge: &Forge, branch: &str) -> Step<Vec<String>>;
}

pub struct Event {
    /// Unique within the pull request.
    pub key: String,
    pub at_ms: i64,
    pub user: String,
    pub what: Happening,
}

pub enum Happening {
    Comment {
        id: u64,
        body: String,
    },
    Label {
        name: String,
        is_added: bool,
    },
    /// It got another head, or another base.
    Change,
}

/// What a branch's protection asks of a pull request.
#[derive(Clone, Default)]
pub struct Rules {
    pub approvals: usize,
    pub checks: Vec<Required>,
    /// Particular people must review, such as code owners.
    pub needs_reviewers: bool,
    /// The checks that a commit must carry for the queue to push it to the branch.
    pub push_checks: Vec<Required>,
    /// Changing a pull request's base dismisses its approvals.
    pub retargeting_dismisses_approvals: bool,
    pub needs_resolved_threads: bool,
    /// Patterns, in the code host's syntax, of the files that no push may change.
    pub protected_files: String,
    pub refused_strategies: Vec<Strategy>,
    /// The names of those that the queue cannot check.
    pub unchecked: BTreeSet<String>,
}

/// An open issue or pull request that another depends on.
pub struct Blocker {
    /// `owner/name`. Empty if the queue may not read that repository.
    pub repository: String,
    pub number: u64,
}

pub enum Vote {
    /// Of this commit.
    Approves(String),
    /// This reviewer has asked for changes.
    Objects(String),
}

impl Forge {
    /// For one of the scope's queues, or for the scope itself. `None` unless these stages serve it.
    pub fn of(queue: &str, now_ms: i64) -> Result<Option<Self>> {
        let settings = settings_of(queue)?;
        let Some((own, repository)) = settings.forge.clone().zip(settings.repository.clone())
        else {
            return Ok(None);
        };
        let host: &dyn Host = match own.r#type {
            ForgeType::GitHub => &GitHub,
            ForgeType::Gitea => &Gitea,
            ForgeType::Plugin => return Ok(None),
        };
        let remote = git::location(&repository)?;
        let path = Location::of_remote(&remote).repo;
        // A server may live under a path of its own.
        let full_name =
            path.rmatch_indices('/').nth(1).map_or(&*path, |(at, _)| &path[at + 1..]).to_owned();
        let api = Api { root: own.api(&remote), headers: host.headers(), now_ms };
        Ok(Some(Self { api, settings, own, repository, remote, full_name, host }))
    }

    /// `rest` is empty, or starts with a slash.
    pub fn path(&self, rest: &str) -> String {
        format!("/repos/{}{rest}", self.full_name)
    }

    pub fn commit_url(&self, commit: &str) -> String {
        let Location { host, repo } = Location::of_remote(&self.remote);
        let web = if self.remote.starts_with("http") {
            &self.remote
        } else {
            &format!("https://{host}/{repo}")
        };
        format!("{}/commit/{commit}", web.trim_end_matches('/').trim_end_matches(".git"))
    }

    /// The queue of this scope that lands on a branch, if there is one.
    pub fn queue_for(&self, scope: &str, branch: &str) -> Option<String> {
        let queue = ids::carry_over(branch, self.settings.branch(), scope)?;
        let is_closer = |other: &String| {
            *other == queue
                || other.len() > scope.len() && ids::carry_over(&queue, other, other).is_some()
        };
        (queue == scope || !settings::scopes().iter().any(is_closer)).then_some(queue)
    }

    /// Every entry of a list under the repository.
    pub fn list<T: DeserializeOwned>(&self, rest: &str) -> Step<Vec<T>> {
        self.list_in(rest, 1, |page: Option<Vec<T>>| page.unwrap_or_default())
    }

    /// The list ends with `short_pages` in a row that are not full. A `link` header would not do, since
    /// that of a page which has not changed may be out of date.
    pub fn list_in<P: DeserializeOwned, T>(
        &self,
        rest: &str,
        short_pages: usize,
        entries: fn(P) -> Vec<T>,
    ) -> Step<Vec<T>> {
        let ((size, full), joint) =
            (self.host.paging(), if rest.contains('?') { '&' } else { '?' });
        let (mut all, mut short, mut last) = (Vec::new(), 0, Vec::new());
        for page in 1..=MOST_PAGES + short_pages {
            let reply = self.api.get(&self.path(&format!("{rest}{joint}{size}&page={page}")))?;
            let body = std::mem::replace(&mut last, reply.response.body.clone());
            let entries = entries(reply.json()?);
            short = if entries.len() < full { short + 1 } else { 0 };
            // Some of Gitea's lists ignore the page.
            if body == last {
                return Ok(all);
            }
            all.extend(entries);
            if short == short_pages {
                return Ok(all);
            }
        }
        Err(format!("{} has more than {MOST_PAGES} pages", self.path(rest)).into())
    }

    /// What may be as old as one sweep.
    pub fn get_recent<T: DeserializeOwned>(&self, rest: &str) -> Step<T> {
        self.api.get_within(self.own.sweep, &self.path(rest))?.json()
    }

    pub fn branch_path(branch: &str) -> String {
        format!("/branches/{}", branch.split('/').map(escaped).collect::<Vec<_>>().join("/"))
    }
}
