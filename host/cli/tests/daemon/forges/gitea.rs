//! A real Gitea, used as a team would: through its API, and with git.

mod heads;
mod rules;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use stagehost_testbed::{Gitea, PASSWORD, free_port};

use super::hub::SECRET;
use crate::support::*;

const REPOSITORY: &str = "/repos/admin/app";

struct Team {
    server: Gitea,
    client: reqwest::Client,
    /// Only its clone is used.
    local: Repo,
    env: Vec<(&'static str, String)>,
}

impl Team {
    /// The repository has the users `author`, `reviewer` and `queue`, and `stranger` can read it.
    async fn start() -> Option<Self> {
        let program = Gitea::find(Path::new(env!("CARGO_TARGET_TMPDIR")), "the tests with Gitea")?;
        let (server, client) = (
            Gitea::start(&program).await.unwrap(),
            reqwest::Client::builder().no_proxy().build().unwrap(),
        );
        let mut team = Self { server, client, local: Repo::new(), env: Vec::new() };
        team.call("admin", "POST /user/repos", json!({ "name": "app", "private": true })).await;
        for (user, permission) in
            [("author", "write"), ("reviewer", "write"), ("queue", "admin"), ("stranger", "read")]
        {
            let account = json!({ "username": user, "email": format!("{user}@example.invalid"), "password": PASSWORD, "must_change_password": false });
            team.call("admin", "POST /admin/users", account).await;
            team.call(
                "admin",
                &format!("PUT ./collaborators/{user}"),
                json!({ "permission": permission }),
            )
            .await;
        }
        team.call("admin", "POST ./labels", json!({ "name": "land", "color": "#00aa00" })).await;
        let scopes = json!({ "name": "queue", "scopes": ["write:repository", "write:issue"] });
        let token = team.call("queue", "POST /users/queue/tokens", scopes).await["sha1"]
            .as_str()?
            .to_owned();
        let cache = ("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR").into());
        team.env = vec![
            ("TOKEN", token),
            ("SECRET", SECRET.into()),
            ("no_proxy", "127.0.0.1".into()),
            cache,
        ];
        team.local.work(&["remote", "set-url", "origin", &team.remote("author", "admin")]);
        team.local.work(&["lfs", "install", "--local"]);
        team.local.push("main");
        Some(team)
    }

    fn remote(&self, user: &str, owner: &str) -> String {
        format!(
            "{}/{owner}/app.git",
            self.server.url.replace("://", &format!("://{user}:{PASSWORD}@"))
        )
    }

    /// A path that starts with a dot is under the repository.
    async fn call(&self, user: &str, line: &str, body: Value) -> Value {
        let (method, path) = line.split_once(' ').unwrap();
        let path =
            path.strip_prefix('.').map_or(path.to_owned(), |rest| [REPOSITORY, rest].concat());
        let request = self
            .client
            .request(method.parse().unwrap(), format!("{}/api/v1{path}", self.server.url));
        let response = request.basic_auth(user, Some(PASSWORD)).json(&body).send().await.unwrap();
        let (status, text) = (response.status(), response.text().await.unwrap());
        assert!(status.is_success(), "{line}: {status} {text}");
        text.parse().unwrap_or_default()
    }

    async fn get(&self, path: &str) -> Value {
        self.call("admin", &format!("GET .{path}"), Value::Null).await
    }

    async fn stagehost(&self, daemon: &Daemon, line: &str) -> Output {
        let env: Vec<_> = self.env.iter().map(|(name, value)| (*name, value.as_str())).collect();
        stagehost(&daemon.path(""), &line.split(' ').collect::<Vec<_>>(), &env).await
    }

    /// Runs `init` with more options, and adds to what it wrote.
    async fn init(&self, options: &str, edit: impl FnOnce(String) -> String) -> Daemon {
        let (mut daemon, url) = (Daemon::stopped(), &self.server.url);
        let line = format!(
            "init --repo {url}/admin/app --forge gitea --token-env TOKEN --listen 127.0.0.1:{} {options}",
            free_port()
        );
        let output = self.stagehost(&daemon, &line).await;
        assert_eq!(output.code, 0, "{}", output.stderr);
        daemon.configure(&edit(fs::read_to_string(daemon.path("stagehost.toml")).unwrap()));
        daemon.env = self.env.iter().map(|(name, value)| (*name, value.into())).collect();
        daemon
    }

    async fn open(&self, user: &str, base: &str, head: &str) -> Value {
        let body = json!({ "base": base, "head": head, "title": format!("Add {head}") });
        eventually("the branch to be known", async || {
            let response =
                self.client.post(format!("{}/api/v1{REPOSITORY}/pulls", self.server.url));
            let response =
                response.basic_auth(user, Some(PASSWORD)).json(&body).send().await.unwrap();
            response.error_for_status().ok()?.json().await.ok()
        })
        .await
    }

    async fn report(&self, commit: &str, state: &str) {
        let status = json!({ "context": "test", "state": state, "target_url": format!("https://ci.invalid/{state}") });
        self.call("admin", &format!("POST ./statuses/{commit}"), status).await;
    }

    async fn say(&self, user: &str, number: u64, body: &str) {
        self.call(user, &format!("POST ./issues/{number}/comments"), json!({ "body": body })).await;
    }

    async fn tells(&self, number: u64, words: &str) -> String {
        eventually(&format!("#{number} to be told {words:?}"), async || {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            let all = self.get(&format!("/issues/{number}/comments")).await;
            let own: Vec<_> =
                all.as_array()?.iter().filter(|own| own["user"]["login"] == "queue").collect();
            assert!(own.len() < 2, "{own:?}");
            own.first()?["body"].as_str().filter(|text| text.contains(words)).map(str::to_owned)
        })
        .await
    }

    /// The subjects on `main`, oldest first.
    fn subjects(&self) -> Vec<String> {
        self.local.work(&["fetch", "--prune", "origin"]);
        self.local
            .work(&["log", "--first-parent", "--reverse", "--format=%s", "origin/main"])
            .lines()
            .skip(1)
            .map(str::to_owned)
            .collect()
    }

    /// Stands in for CI while `work` lasts: a queue branch fails if it has the file `bad`.
    async fn building<T>(&self, work: impl Future<Output = T>) -> T {
        let mut built = Vec::new();
        let build = until("the work to end", async || {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            for branch in self.get("/branches").await.as_array().unwrap() {
                let commit = branch["commit"]["id"].as_str().unwrap().to_owned();
                if branch["name"].as_str().unwrap().starts_with("stagehost/")
                    && !built.contains(&commit)
                {
                    let is_bad = self.get(&format!("/git/trees/{commit}")).await["tree"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .any(|file| file["path"] == "bad");
                    self.report(&commit, if is_bad { "failure" } else { "success" }).await;
                    built.push(commit);
                }
            }
            false
        });
        tokio::select! { value = work => value, () = build => unreachable!() }
    }
}

#[tokio::test]
async fn approved_pull_requests_merge_in_order_and_a_failing_one_is_told_why() {
    let Some(team) = Team::start().await else { return };
    let protection = json!({
        "rule_name": "main", "required_approvals": 1, "dismiss_stale_approvals": true,
        "enable_approvals_whitelist": true, "approvals_whitelist_username": ["reviewer"],
        "enable_status_check": true, "status_check_contexts": ["test"],
    });
    team.call("admin", "POST ./branch_protections", protection).await;
    let mut heads = Vec::new();
    for (base, name) in [("main", "a"), ("main", "bad"), ("main", "c"), ("main", "d"), ("d", "e")] {
        team.local.branch_from(base, name, &[&format!("{name}=1")]);
        heads.push(
            team.open("author", base, name).await["head"]["sha"].as_str().unwrap().to_owned(),
        );
    }
    let quick = |text: String| text.replace("label = \"land\"", "sweep = '1s'") + "poll = '1s'\n";
    let mut daemon = team.init("--webhook-secret-env SECRET", quick).await;
    let found = team.stagehost(&daemon, "doctor").await.stdout;
    for words in [
        "add its user to the protection's push allowlist",
        "allow \"Manually merged\"",
        "the check `test` has not reported",
    ] {
        assert_has(&found, words);
    }
    let allowlist = json!({ "enable_push": true, "enable_push_whitelist": true, "push_whitelist_usernames": ["queue"] });
    team.call("admin", "PATCH ./branch_protections/main", allowlist).await;
    team.call("admin", "PATCH .", json!({ "has_pull_requests": true, "allow_manual_merge": true }))
        .await;
    for head in &heads {
        team.report(head, "success").await;
    }
    let found = team.stagehost(&daemon, "doctor").await;
    assert_eq!(found.code, 0, "{}", found.stdout);

    daemon.run().await;
    let hook = json!({ "url": format!("http://{}/webhooks/gitea", daemon.address()), "content_type": "json", "secret": SECRET });
    let events =
        ["pull_request", "pull_request_review", "issue_comment", "pull_request_comment", "status"];
    team.call(
        "admin",
        "POST ./hooks",
        json!({ "type": "gitea", "active": true, "events": events, "config": hook }),
    )
    .await;
    team.say("stranger", 1, "/land").await;
    team.tells(1, "stranger has no write access").await;
    for (number, command) in (1..).zip(["", "", "/land merge", "/land squash", "/land"]) {
        match command {
            "" => drop(
                team.call(
                    "author",
                    &format!("POST ./issues/{number}/labels"),
                    json!({ "labels": ["land"] }),
                )
                .await,
            ),
            _ => team.say("author", number, command).await,
        }
        team.tells(number, "0 of 1 approvals").await;
        if number == 1 {
            // A writer who is not on the allowlist can object, but not approve.
            let objection = json!({ "event": "REQUEST_CHANGES", "body": "No." });
            team.call("admin", "POST ./pulls/1/reviews", objection).await;
            team.tells(1, "admin has asked for changes").await;
            team.call("admin", "POST ./pulls/1/reviews", json!({ "event": "APPROVED" })).await;
            team.tells(1, "\nit has 0 of 1 approvals").await;
        }
        team.call(
            "reviewer",
            &format!("POST ./pulls/{number}/reviews"),
            json!({ "event": "APPROVED" }),
        )
        .await;
        team.tells(
            number,
            &if number == 5 { "#4 has to land first".into() } else { format!("position {number}") },
        )
        .await;
    }

    team.building(team.tells(5, "**Landed**")).await;
    assert_eq!(team.subjects(), ["a=1", "Add c (#3)", "Add d (#4)", "e=1"]);
    assert_has(
        &team.tells(2, "check `test` failed").await,
        "[The failing build](https://ci.invalid/failure)",
    );
    for number in [1, 3, 4, 5] {
        team.tells(number, "**Landed**").await;
        assert_eq!(team.get(&format!("/pulls/{number}")).await["merged"], true, "#{number}");
    }
    until("the status", async || {
        team.get(&format!("/commits/{}/status", heads[1])).await["state"] == "failure"
    })
    .await;
    let ejected = team.get("/pulls/2").await;
    assert_eq!((&ejected["state"], &ejected["labels"]), (&json!("open"), &json!([])));
    until("the queue branches to go", async || {
        team.local.work(&["ls-remote", "origin", "refs/heads/stagehost/*"]).is_empty()
    })
    .await;
    assert!(
        !daemon.payloads("forge", "webhook").await.is_empty()
            && daemon.dead_letters().await.is_empty()
    );
}

#[tokio::test]
async fn large_files_reach_a_sandboxed_build_and_land_intact() {
    let Some(team) = Team::start().await else { return };
    team.call("admin", "PATCH .", json!({ "has_pull_requests": true, "allow_manual_merge": true }))
        .await;
    let local = &team.local;
    local.work(&["lfs", "track", "*.bin"]);
    local.commit("old.bin=old");
    local.push("main");
    local.branch("large", &["new.bin=new"]);
    team.open("author", "main", "large").await;
    let build = r#"run = 'test "$(cat old.bin new.bin)" = "$(printf "old\nnew")" && test -z "$(git status --porcelain)"'"#;
    let edit = |text: String| {
        text.replace("run = \"true\"", build)
            .replace("# sandbox", "sandbox")
            .replace("label = \"land\"", "sweep = '1s'")
            + "poll = '1s'\n"
    };
    let mut daemon = team.init("--build true", edit).await;
    daemon.run().await;
    let land = async |number: u32| {
        daemon
            .cli(&["land", &format!("{}/admin/app/pulls/{number}", team.server.url), "--wait"])
            .await
    };
    let landed = land(1).await;
    assert_eq!(landed.code, 0, "{}", landed.stdout);
    local.work(&[
        "clone",
        "--config",
        "filter.lfs.process=git-lfs filter-process",
        &team.remote("reviewer", "admin"),
        "../fresh",
    ]);
    assert_eq!(fs::read_to_string(local.beside("fresh/new.bin")).unwrap(), "new\n");

    team.call("stranger", "POST ./forks", json!({})).await;
    for (number, name, file) in [(2, "plain", "plain"), (3, "heavy", "heavy–ü.bin")] {
        local.work(&["fetch", "origin"]);
        local.work(&["checkout", "-B", name, "origin/main"]);
        local.commit(&format!("{file}={name}"));
        local.work(&["push", &team.remote("stranger", "stranger"), name]);
        team.open("stranger", "main", &format!("stranger:{name}")).await;
        assert_eq!(land(number).await.code, i32::from(number == 3));
    }
    until("the fork's to show as merged", async || team.get("/pulls/2").await["merged"] == true)
        .await;
    team.tells(3, "has Git LFS files that this repository lacks").await;

    team.call("queue", "DELETE /users/queue/tokens/queue", Value::Null).await;
    assert_has(&team.stagehost(&daemon, "doctor").await.stdout, "the remote refused the token");
}
