//! Phabricator, against a fake of Conduit.

mod conduit;

use self::conduit::{Conduit, TOKEN};
use crate::support::*;

/// Starts a daemon with the queue `q` on `repo`, and the queue `fake`.
async fn start_daemon(repo: &Repo, conduit: &Conduit) -> Daemon {
    let url = conduit.url();
    let phabricator = format!("phabricator = '{url}'\npoll = '100ms'");
    let mut daemon = Daemon::stopped();
    daemon.configure(&format!(
        "{}{phabricator}\n[queues.fake]\nfake = true\n{phabricator}\n\
         [hosts.phab]\nurl = '{url}/api'\ntoken_env = 'PHAB'\ntoken_parameter = 'api.token'\nstages = ['merge-queue/validate']",
        repo.tested_queue()
    ));
    daemon.env = vec![("PHAB", TOKEN.into()), ("no_proxy", "127.0.0.1".into())];
    daemon.run().await;
    daemon
}

fn format_uri(id: u32) -> String {
    format!("phab://127.0.0.1/D{id}/{id}")
}

/// Pushes the staging tag of diff `id`, which adds the file `new<id>`. Returns its branch's URI.
fn stage_diff(repo: &Repo, id: u32) -> String {
    let branch = format!("staged{id}");
    let uri = repo.branch(&branch, &[&format!("new{id}=1")]);
    repo.git(&["tag", &format!("phabricator/diff/{id}"), &branch]);
    uri
}

async fn land_stack(daemon: &Daemon, queue: &str, uris: &[String]) -> String {
    let uris: Vec<_> = uris.iter().map(String::as_str).collect();
    daemon.try_land(queue, &uris, 0).await.unwrap()
}

/// Waits until the request is `validating` with an error that contains `reason`.
async fn wait_for_reason(daemon: &Daemon, sqid: &str, reason: &str) {
    until(&format!("{sqid} to wait with {reason:?}"), async || {
        let summary = daemon.summary(sqid).await;
        assert!(["accepted", "started", "validating"].contains(&&*summary.status), "{summary:?}");
        summary.last_error.contains(reason)
    })
    .await;
}

#[tokio::test]
async fn a_uri_picks_its_provider_and_a_diff_lands_from_its_staging_tag() {
    let repo = Repo::new();
    let conduit = Conduit::start();
    conduit.set_token_expired(true);
    let daemon = start_daemon(&repo, &conduit).await;
    let branch = stage_diff(&repo, 1);

    let first = daemon.land(&format_uri(1)).await;
    assert_has(&daemon.retrying("validate").await, "ERR-INVALID-AUTH: API token \"****");
    conduit.set_token_expired(false);
    daemon.lands(&first).await;
    daemon.lands(&daemon.land(&repo.branch("plain", &["plain=1"])).await).await;
    assert_eq!(repo.files(), ["new1", "plain", "shared"]);
    assert_has(
        &daemon.state("change/phab").await[0],
        r#""author_email":"author@example.invalid","paths":["old1","new1"],"lines":4"#,
    );

    for (uris, reason) in [
        (vec![format_uri(2)], "the repository has no refs/tags/phabricator/diff/2"),
        (vec![format_uri(21)], "D21 has no diff 21"),
        (vec![format_uri(3).replace("D3", "D4")], "D4 has no diff 3"),
        (vec![format_uri(3).replace("127.0.0.1", "other.invalid")], "is no diff of 127.0.0.1"),
        (vec![format_uri(3), branch], "a request takes one kind of URI"),
    ] {
        assert_has(&daemon.fails(&land_stack(&daemon, "q", &uris).await).await, reason);
    }
    let stack: Vec<_> = (1..=12).map(format_uri).collect();
    daemon.lands(&land_stack(&daemon, "fake", &stack).await).await;
    assert!(!daemon.log().contains(TOKEN));
}

#[tokio::test]
async fn the_token_is_sent_in_the_body_and_never_in_the_url() {
    let repo = Repo::new();
    let conduit = Conduit::start();
    let daemon = start_daemon(&repo, &conduit).await;
    daemon.lands(&land_stack(&daemon, "fake", &[format_uri(1)]).await).await;
    let requests = conduit.requests();
    assert!(requests.len() >= 3);
    for request in requests {
        assert_eq!(request.uri.query(), None);
        assert_has(&request.body, &format!("api.token={TOKEN}"));
    }
}

#[tokio::test]
async fn a_revision_waits_until_it_is_accepted_and_delays_no_other_request() {
    let repo = Repo::new();
    let conduit = Conduit::start();
    let mut daemon = start_daemon(&repo, &conduit).await;
    for id in 1..=3 {
        stage_diff(&repo, id);
    }
    conduit.set_status(2, "draft");
    let stack = land_stack(&daemon, "q", &[format_uri(1), format_uri(2)]).await;
    wait_for_reason(&daemon, &stack, "D2 is not accepted: its status is \"Draft\"").await;
    daemon.lands(&daemon.land(&format_uri(3)).await).await;
    assert_has(&daemon.fails(&daemon.land(&format_uri(2)).await).await, "is already queued");

    daemon.kill();
    daemon.run().await;
    for (status, name) in [
        ("needs-review", "Needs Review"),
        ("needs-revision", "Needs Revision"),
        ("changes-planned", "Changes Planned"),
    ] {
        conduit.set_status(2, status);
        wait_for_reason(&daemon, &stack, name).await;
    }
    conduit.set_token_expired(true);
    wait_for_reason(&daemon, &stack, "ERR-INVALID-AUTH").await;
    assert_eq!(repo.files(), ["new3", "shared"]);
    // One entry at the start and one for each reason, however many polls there were.
    assert_eq!(daemon.count(&stack, "validating").await, 6);

    conduit.set_status(2, "accepted");
    conduit.set_token_expired(false);
    daemon.lands(&stack).await;
    assert_eq!(repo.files(), ["new1", "new2", "new3", "shared"]);
}

#[tokio::test]
async fn a_waiting_request_ends_if_its_diff_can_no_longer_be_accepted() {
    let repo = Repo::new();
    let conduit = Conduit::start();
    let daemon = start_daemon(&repo, &conduit).await;
    for id in 1..=4 {
        conduit.set_status(id, "needs-review");
        let sqid = land_stack(&daemon, "fake", &[format_uri(id)]).await;
        wait_for_reason(&daemon, &sqid, "is not accepted").await;
    }
    conduit.set_status(1, "abandoned");
    assert_has(&daemon.fails("fake/1").await, "D1 has the status \"Abandoned\"");
    conduit.set_status(2, "published");
    assert_has(&daemon.fails("fake/2").await, "D2 has the status \"Closed\"");
    // The acceptance is of the new diff, and the request has the old one.
    conduit.replace_diff(3);
    conduit.set_status(3, "accepted");
    assert_has(&daemon.fails("fake/3").await, "diff 3 is not the current diff of D3");
    daemon.cancel("fake/4", "").await;
    daemon.ends_as("fake/4", "cancelled").await;
}

#[tokio::test]
async fn acceptance_is_checked_again_before_a_landing() {
    let repo = Repo::new();
    let conduit = Conduit::start();
    let daemon = start_daemon(&repo, &conduit).await;
    daemon.pause("land").await;
    for id in 1..=3 {
        stage_diff(&repo, id);
        daemon.shows(&daemon.land(&format_uri(id)).await, "built").await;
    }
    conduit.set_token_expired(true);
    daemon.resume("land").await;
    assert_has(&daemon.held_back("q/1").await, "ERR-INVALID-AUTH");
    assert_eq!(repo.files(), ["shared"]);

    conduit.set_status(1, "needs-revision");
    conduit.replace_diff(2);
    conduit.set_token_expired(false);
    assert_has(&daemon.fails("q/1").await, "D1 is not accepted");
    assert_has(&daemon.fails("q/2").await, "diff 2 is not the current diff of D2");
    daemon.lands("q/3").await;
    assert_eq!(repo.files(), ["new3", "shared"]);
}
