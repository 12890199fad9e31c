//! What the fake GitHub knows, and how it follows pushes to its repository.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::sync::Arc;
use std::time::SystemTime;

use serde_json::{Value, json};

use super::protection::Policy;
use crate::support::Repo;

/// The queue's own account.
pub const BOT: &str = "queue";

#[derive(Default)]
pub struct Pull {
    pub number: usize,
    pub title: String,
    pub body: String,
    pub branch: String,
    pub base: String,
    pub head: String,
    pub is_fork: bool,
    pub is_draft: bool,
    pub is_closed: bool,
    /// It is in a native stack that targets `main`.
    pub is_stacked: bool,
    pub merged_as: Option<String>,
    pub is_labelled: bool,
    pub updated_at: String,
    pub pushed_at: String,
    pub timeline: Vec<Value>,
    pub reviews: Vec<Value>,
    /// What GraphQL says of it.
    pub graph: Value,
}

pub struct World {
    pub repo: Arc<Repo>,
    /// A hook adds a line for each ref that is pushed.
    pushes: std::fs::File,
    unread: String,
    last_id: u64,
    pub pulls: Vec<Pull>,
    /// By commit.
    pub statuses: HashMap<String, Vec<Value>>,
    pub check_runs: HashMap<String, Vec<Value>>,
    pub workflow_runs: Vec<Value>,
    pub dispatches: Vec<Value>,
    pub queue_branches: BTreeMap<String, String>,
    /// The check `test` then reports on each queue branch, and fails if there is a file `bad`.
    pub has_ci: bool,
    /// Of `main`.
    pub protection: Option<Value>,
    pub rules: Vec<Value>,
    pub policy: Policy,
    /// The repository's merge settings, as `GET /repos/{owner}/{repo}` has them.
    pub settings: Value,
    /// CI builds the branches that start with this.
    pub queue_branch_prefix: &'static str,
    pub webhooks: Vec<(&'static str, Value)>,
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

pub fn user(login: &str) -> Value {
    json!({ "login": login })
}

impl Pull {
    pub fn json(&self) -> Value {
        let side = |branch: &str, sha: &str, id: u64| json!({ "ref": branch, "sha": sha, "repo": { "id": id, "default_branch": "main" } });
        json!({
            "number": self.number,
            "state": if self.is_closed { "closed" } else { "open" },
            "draft": self.is_draft,
            "merge_commit_sha": self.merged_as,
            "title": self.title,
            "body": Some(&self.body).filter(|body| !body.is_empty()),
            "html_url": format!("https://hub.invalid/org/app/pull/{}", self.number),
            "user": user("author"),
            "labels": Vec::from_iter(self.is_labelled.then(|| json!({ "name": "land" }))),
            "updated_at": self.updated_at,
            "head": side(&self.branch, &self.head, 1 + u64::from(self.is_fork)),
            "base": side(&self.base, "", 1),
            "stack": self.is_stacked.then(|| json!({ "base": { "ref": "main" } })),
        })
    }

    pub fn comments(&self) -> impl Iterator<Item = &Value> {
        self.timeline.iter().filter(|entry| entry["event"] == "commented")
    }
}

impl World {
    pub fn new(repo: Arc<Repo>) -> Self {
        let path = repo.beside("pushes");
        std::fs::write(&path, "").unwrap();
        repo.hook("post-receive", &format!("exec cat >>{path:?}"));
        let (statuses, check_runs, queue_branches) = Default::default();
        let (pulls, workflow_runs, dispatches, rules, webhooks) = Default::default();
        let (pushes, unread) = (std::fs::File::open(path).unwrap(), String::new());
        Self {
            repo,
            pushes,
            unread,
            last_id: 0,
            pulls,
            statuses,
            check_runs,
            workflow_runs,
            dispatches,
            queue_branches,
            has_ci: true,
            protection: None,
            rules,
            policy: Policy::default(),
            settings: json!({ "delete_branch_on_merge": true }),
            queue_branch_prefix: "stagehost/",
            webhooks,
        }
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Gives a pull request to change, and sends a webhook for that.
    pub fn edit(&mut self, number: usize) -> &mut Pull {
        self.webhooks
            .push(("pull-request-edited", json!({ "pull_request": { "number": number } })));
        self.pulls[number - 1].updated_at = now();
        &mut self.pulls[number - 1]
    }

    pub fn happen(&mut self, number: usize, by: &str, mut event: Value) -> u64 {
        let id = self.next_id();
        (event["id"], event["actor"], event["created_at"]) = (json!(id), user(by), json!(now()));
        self.edit(number).timeline.push(event);
        id
    }

    pub fn comment(&mut self, number: usize, by: &str, body: &str) -> u64 {
        let id = self.happen(
            number,
            by,
            json!({ "event": "commented", "body": body, "user": user(by) }),
        );
        let issue =
            json!({ "number": number, "html_url": self.pulls[number - 1].json()["html_url"] });
        *self.webhooks.last_mut().unwrap() = ("issue-comment-created", json!({ "issue": issue }));
        id
    }

    pub fn label(&mut self, number: usize, by: &str, is_on: bool) {
        self.pulls[number - 1].is_labelled = is_on;
        self.happen(number, by, json!({ "event": if is_on { "labeled" } else { "unlabeled" }, "label": { "name": "land" } }));
    }

    pub fn retarget(&mut self, number: usize, by: &str, base: &str) {
        self.pulls[number - 1].base = base.to_owned();
        if self.dismisses_stale_approvals() {
            let reviews = self.pulls[number - 1].reviews.iter_mut();
            for review in reviews.filter(|review| review["state"] == "APPROVED") {
                review["state"] = json!("DISMISSED");
            }
        }
        self.happen(number, by, json!({ "event": "base_ref_changed" }));
    }

    pub fn status(&mut self, commit: &str, by: &str, mut status: Value) -> Value {
        (status["id"], status["creator"]) = (json!(self.next_id()), user(by));
        self.webhooks.push(("status", json!({ "sha": commit, "state": status["state"] })));
        self.statuses.entry(commit.to_owned()).or_default().insert(0, status.clone());
        status
    }

    /// With no conclusion it is still running. It replaces the suite's earlier run of that name.
    pub fn check_run(
        &mut self,
        commit: &str,
        (app, suite): (u64, u64),
        name: &str,
        conclusion: Option<&str>,
    ) {
        let (id, status) =
            (self.next_id(), if conclusion.is_some() { "completed" } else { "in_progress" });
        let runs = self.check_runs.entry(commit.to_owned()).or_default();
        runs.retain(|run| run["name"] != name || run["check_suite"]["id"] != suite);
        runs.push(json!({
            "id": id, "name": name, "status": status, "conclusion": conclusion,
            "html_url": format!("https://ci.invalid/runs/{id}"), "check_suite": { "id": suite }, "app": { "id": app },
        }));
        self.webhooks.push((
            if conclusion.is_some() { "check-run-completed" } else { "check-run-created" },
            json!({ "check_run": { "head_sha": commit, "status": status } }),
        ));
    }

    pub fn start_workflow(&mut self, branch: &str, commit: &str, event: &str) -> &mut Value {
        let id = self.next_id();
        self.workflow_runs.push_mut(json!({
            "id": id, "head_branch": branch, "head_sha": commit, "event": event, "status": "in_progress",
            "conclusion": null, "html_url": format!("https://ci.invalid/workflows/{id}"),
        }))
    }

    pub fn set_head(&mut self, number: usize, commit: &str) {
        let file = self.repo.path().join(format!("refs/pull/{number}/head"));
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file.with_extension("lock"), format!("{commit}\n")).unwrap();
        std::fs::rename(file.with_extension("lock"), file).unwrap();
        let pull = self.edit(number);
        (pull.head, pull.pushed_at) = (commit.to_owned(), now());
        pull.timeline.push(json!({ "event": "committed", "sha": commit }));
    }

    pub fn follow_pushes(&mut self) {
        self.pushes.read_to_string(&mut self.unread).unwrap();
        let whole: String =
            self.unread.drain(..self.unread.rfind('\n').map_or(0, |end| end + 1)).collect();
        for line in whole.lines() {
            let [old, new, name] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            self.pushed(name.trim_start_matches("refs/heads/"), old, new);
        }
    }

    fn open_where(&self, holds: impl Fn(&Pull) -> bool) -> Vec<usize> {
        self.pulls
            .iter()
            .filter(|pull| !pull.is_closed && holds(pull))
            .map(|pull| pull.number)
            .collect()
    }

    fn pushed(&mut self, branch: &str, old: &str, new: &str) {
        if new.starts_with("0000000") {
            self.queue_branches.remove(branch);
            return;
        } else if branch.starts_with(self.queue_branch_prefix) {
            if self.repo.git(&["log", "-1", "--format=%B", new]).contains("[skip ci]") {
                return;
            }
            self.queue_branches.insert(branch.to_owned(), new.to_owned());
            let has_ci = self.has_ci;
            self.start_workflow(branch, new, "push")["status"] =
                json!(if has_ci { "completed" } else { "queued" });
            if has_ci {
                let is_bad = !self.repo.git(&["ls-tree", new, "bad"]).is_empty();
                self.check_run(
                    new,
                    (1, 1),
                    "test",
                    Some(if is_bad { "failure" } else { "success" }),
                );
            } else if branch.contains("/build-")
                && self.repo.git(&["diff", "--name-only", "main", new]).is_empty()
            {
                // A test that reports results itself still has a sound branch.
                ["test", "lint"]
                    .into_iter()
                    .for_each(|name| self.check_run(new, (1, 1), name, Some("success")));
            }
            return;
        }
        for number in self.open_where(|pull| !pull.is_fork && pull.branch == branch) {
            self.set_head(number, new);
            self.pulls[number - 1]
                .reviews
                .iter_mut()
                .for_each(|review| review["state"] = json!("DISMISSED"));
        }
        if self.open_where(|pull| pull.base == branch).is_empty() {
            return;
        }
        let gained = self.repo.git(&["rev-list", &format!("{old}..{new}")]);
        for number in self.open_where(|pull| pull.base == branch && gained.contains(&pull.head)) {
            let pull = self.edit(number);
            (pull.is_closed, pull.merged_as) = (true, Some(new.to_owned()));
            let (own, is_fork) = (pull.branch.clone(), pull.is_fork);
            if self.settings["delete_branch_on_merge"] != true {
                continue;
            }
            // Its branch is deleted at once, which closes whatever stands on that outside a native stack.
            std::fs::remove_file(self.repo.path().join("refs/heads").join(&own)).ok();
            for above in self.open_where(|pull| !is_fork && pull.base == own) {
                match self.pulls[above - 1].is_stacked {
                    true => self.retarget(above, "github", branch),
                    false => self.edit(above).is_closed = true,
                }
            }
        }
    }
}
