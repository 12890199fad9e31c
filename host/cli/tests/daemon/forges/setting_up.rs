//! `init`, `doctor`, and signing in as an App.

use std::time::Duration;

use serde_json::json;

use super::hub::{Hub, QUICK};
use crate::support::*;

#[tokio::test]
async fn init_sets_up_an_app_that_signs_in_to_the_api_and_to_git() {
    let (hub, mut daemon) = (Hub::new(), Daemon::stopped());
    hub.create_app(&daemon.path("app.pem"));
    std::os::unix::fs::symlink(".", hub.repo.beside("org")).unwrap();
    let remote = GitHttp::serve(&hub.repo).url.replace("/app.git", "/org/app.git");
    let init = |app| {
        format!(
            "init --repo {remote} --forge github --api {}/api/v3 --app {app} --installation 42 --app-key app.pem \
             --webhook-secret-env SECRET --listen 127.0.0.1:0",
            hub.url
        )
    };
    let mistaken = hub
        .run_command(
            &daemon,
            &format!("init --repo {remote} --build true --token-env ghp_16C7e42F292c"),
        )
        .await;
    assert!(mistaken.stderr.contains("is not set") && !mistaken.stderr.contains("ghp_"));
    assert_has(&hub.run_command(&daemon, &init(8)).await.stderr, "could not be decoded");
    assert_has(
        &hub.run_command(&daemon, &init(7)).await.stderr,
        "found no check that the branch requires; name some with --check",
    );
    hub.world().protection = Some(
        json!({ "required_status_checks": { "checks": [{ "context": "test", "app_id": null }] } }),
    );
    assert_has(&hub.run_command(&daemon, &init(7)).await.stdout, "comment /land on a pull request");

    let path = daemon.path("stagehost.toml");
    let text = std::fs::read_to_string(&path).unwrap();
    assert_has(&text, "checks = [\"test\"]");
    daemon.configure(&format!("{text}poll = '200ms'\n"));
    daemon.env = hub.env().into_iter().map(|(name, value)| (name, value.into())).collect();
    let (a, before) = (hub.queue("a"), hub.door().sign_ins);
    hub.report(&hub.head(a), "test", "success");
    daemon.run().await;
    hub.merged(a).await;
    assert_eq!(hub.door().sign_ins, before + 1);

    // A token that is about to expire is not used again.
    hub.door().token_lasts = Duration::from_secs(60);
    daemon.kill();
    daemon.run().await;
    let b = hub.open("b");
    hub.report(&hub.head(b), "test", "success");
    daemon.ok(&format!("land {} --wait", remote.replace(".git", "/pull/2"))).await;
    assert!(hub.door().sign_ins > before + 3);
    assert!(!daemon.log().contains(GitHttp::TOKEN) && !text.contains(GitHttp::TOKEN));
}

#[tokio::test]
async fn doctor_finds_missing_permissions_an_unreachable_remote_and_silent_checks() {
    let (hub, daemon) = (Hub::new(), Daemon::stopped());
    daemon.configure(&hub.config(QUICK));
    let a = hub.queue("a");
    hub.report(&hub.head(a), "test", "success");
    let healthy = hub.run_command(&daemon, "doctor --try-ci").await;
    assert_eq!(
        (healthy.code, &*healthy.stdout),
        (
            0,
            "ok    the configuration\nok    the remote of `q`\nok    the code host of `q`\nok    the checks of `q`\n"
        )
    );

    hub.world().has_ci = false;
    hub.world().rules = vec![json!({ "type": "pull_request", "ruleset_id": 3, "parameters": {} })];
    hub.door().forbidden = vec!["/statuses/{sha}", "/cancel", "/{pull_number}", "/protection"];
    let gone = "[repositories.gone]\nurl = 'gone.git'\n[queues.r]\nrepository = 'gone'\nbuildkite = 'https://ci.invalid'\n";
    daemon.configure(&hub.config(&format!("{}{gone}", QUICK.replace("'test'", "'test', 'tset'"))));
    let sick = hub.run_command(&daemon, "doctor --try-ci 300ms").await;
    for words in [
        "it may not set commit statuses",
        "it may not change pull requests",
        "give it write access to Actions",
        "give the queue read access to Administration",
        "the ruleset \"rules-3\" would refuse its pushes to main",
        "the check `tset` has not reported on main or on a recent pull request",
        "`test` did not report on stagehost/main/doctor",
        "FAIL  the remote of `r`\n      - cannot read",
    ] {
        assert_has(&sick.stdout, words);
    }
    assert_eq!((sick.code, &*sick.stderr), (1, "error: found 9 problems\n"));
    hub.tidy().await;
    assert_eq!((hub.comment(a), hub.repo.files()), (String::new(), vec!["shared".to_owned()]));
}
