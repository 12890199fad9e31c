//! Queueing by label, by comment and from the command line.

use serde_json::json;

use super::hub::{Hub, QUICK};
use crate::support::*;

async fn requests(daemon: &Daemon) -> usize {
    daemon.quiet().await;
    daemon.state("summary/").await.len()
}

#[tokio::test]
async fn only_writers_may_queue_and_a_stranger_changes_nothing() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let daemon = hub.daemon(QUICK).await;
    let (a, b) = (hub.open("a"), hub.open("b"));
    hub.world().comment(a, "stranger", "/land");
    hub.world().label(b, "triager", true);
    hub.tells(a, "stranger has no write access").await;
    hub.tells(b, "triager has no write access").await;
    until("the label to go", async || !hub.with(b, |pull| pull.is_labelled)).await;
    hub.say(a, "We could write\n/land\nhere.");
    hub.say(a, "/landing gear");
    hub.say(b, "/land please");
    hub.tells(b, "one of: rebase, squash, merge, promote, cancel").await;
    assert_eq!(requests(&daemon).await, 0);

    hub.say(a, "\r\n /Land \r\nThanks!");
    hub.tells(a, "position 1").await;
    hub.world().comment(a, "stranger", "/land cancel");
    hub.world().comment(a, "stranger", "/land merge");
    until("both to be read", async || {
        daemon.state("pull/1").await[0].matches("commented/").count() == 4
    })
    .await;
    hub.report(&hub.candidate("a").await, "test", "success");
    hub.merged(a).await;
    assert_eq!((requests(&daemon).await, hub.repo.log("%s")), (1, vec!["a".to_owned()]));
}

#[tokio::test]
async fn a_comment_or_removing_the_label_cancels_and_asking_again_queues_again() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let daemon = hub.daemon(QUICK).await;
    let a = hub.queue("a");
    hub.candidate("a").await;
    hub.tells(a, "position 1").await;
    hub.world().label(a, "writer", false);
    hub.tells(a, "its label was removed").await;
    hub.tidy().await;
    assert!(hub.world().workflow_runs.iter().all(|run| run["conclusion"] == "cancelled"));

    hub.world().label(a, "writer", true);
    hub.tells(a, "`q/2`").await;
    hub.say(a, "/land cancel");
    hub.tells(a, "writer cancelled it").await;
    until("its label and status to follow", async || {
        !hub.with(a, |pull| pull.is_labelled) && hub.status(&hub.head(a)) == "error"
    })
    .await;
    hub.say(a, "/land");
    hub.tells(a, "`q/3`").await;
    hub.say(a, "/land sqash");
    hub.tells(a, "A later command changed nothing").await;
    hub.say(a, "/land squash");
    assert_eq!(
        daemon.ends_as("q/3", "cancelled").await.metadata["reason"],
        "writer asked for another strategy"
    );
    hub.tells(a, "`q/4`").await;
    hub.passing(hub.merged(a)).await;
    assert_eq!((requests(&daemon).await, hub.repo.log("%s")), (4, vec!["Add a (#1)".to_owned()]));
}

#[tokio::test]
async fn m12_a_webhook_that_is_lost_repeated_or_late_queues_a_request_once() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let lost = hub.queue("lost");
    // After its first sweep, only webhooks can tell it anything.
    let daemon =
        hub.daemon("checks = ['test']\npoll = '1h'\nforge.sweep = '1h'\nbudget = 1\n").await;
    let first = hub.candidate("lost").await;
    hub.send_webhooks_to(Some(&daemon));
    let twice = hub.open("twice");
    hub.say(twice, "/land");
    for number in [twice, lost, twice, lost] {
        hub.world().edit(number);
    }
    daemon.shows("q/1", "building").await;
    hub.report(&first, "test", "success");
    let second = hub.candidate("lost twice").await;
    daemon.shows("q/2", "building").await;
    hub.world().check_run(&second, (1, 1), "test", Some("success"));
    hub.merged(twice).await;
    hub.world().edit(lost);
    until("the webhooks to be sent", async || hub.world().webhooks.is_empty()).await;
    assert_eq!((requests(&daemon).await, daemon.dead_letters().await), (2, vec![]));

    let post = reqwest::Client::builder()
        .no_proxy()
        .build()
        .unwrap()
        .post(format!("http://{}/webhooks/hub", daemon.address()));
    let forged =
        post.header("x-hub-signature-256", format!("sha256={:064}", 0)).json(&json!({})).send();
    assert_eq!(forged.await.unwrap().status(), 401);
}

#[tokio::test]
async fn m2_a_new_head_never_lands_on_the_old_request_or_on_an_old_command() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let mut daemon = hub.daemon(QUICK).await;
    let a = hub.queue("a");
    hub.candidate("a").await;
    hub.push(a, "late", ("author", "late"));
    hub.tells(a, "#1 has new commits").await;
    assert_has(&daemon.fails("q/1").await, "has new commits");
    until("the label to go", async || !hub.with(a, |pull| pull.is_labelled)).await;

    daemon.kill();
    hub.world().has_ci = true;
    let (numbers, asked_at) =
        (["b", "c", "fork"].map(|name| hub.queue(name)), super::hub::unix_time());
    until("the next second", async || super::hub::unix_time() > asked_at + 1).await;
    for number in numbers {
        hub.push(number, "late", ("author", "late"));
        // A commit that was made earlier comes before the label in the timeline.
        hub.world().pulls[number - 1].timeline.rotate_right(usize::from(number != numbers[0]));
    }
    daemon.run().await;
    for number in numbers {
        hub.tells(number, "it may have changed since that was asked for").await;
    }
    assert_eq!((requests(&daemon).await, hub.repo.files()), (1, vec!["shared".to_owned()]));
}

#[tokio::test]
async fn a_pattern_makes_a_queue_for_each_release_branch() {
    let hub = Hub::new();
    for branch in ["release/1", "release/2", "other"] {
        hub.repo.git(&["branch", branch, "main"]);
    }
    let pattern =
        format!("[queues.'release/*']\nrepository = 'app'\nforge.type = 'github'\n{QUICK}");
    let mut daemon = hub.daemon(&format!("{QUICK}{pattern}")).await;
    let [a, b, c, d] = [("release/1", "a"), ("release/2", "b"), ("main", "c"), ("other", "d")]
        .map(|(base, name)| hub.open_on(base, name, name));
    [a, c, d].into_iter().for_each(|number| hub.say(number, "/land"));
    let url = |number| format!("{}/org/app/pull/{number}/files", hub.url);
    assert_has(&daemon.ok(&format!("land {} --wait", url(b))).await, "queued as release/2/1");
    for sqid in ["release/1/1", "q/1"] {
        hub.merged(if sqid == "q/1" { c } else { a }).await;
        daemon.lands(sqid).await;
    }
    let tips = ["release/1", "release/2", "main"]
        .map(|branch| hub.repo.git(&["ls-tree", "--name-only", branch]));
    assert_eq!(tips, ["a\nshared", "b\nshared", "c\nshared"]);
    assert_has(
        &daemon.refused(&format!("land {}", url(d))).await,
        "no queue with a `forge` lands on",
    );
    assert_has(
        &daemon.refused(&format!("land {}", url(9))).await,
        "org/app has no pull request #9",
    );
    for queue in ["release/*", "release/a..b", "release/"] {
        assert_eq!(
            daemon.try_land(queue, &[&hub.uri(a)], 0).await.unwrap_err().code(),
            tonic::Code::InvalidArgument
        );
    }
    assert_eq!(hub.comment(d), "");
    daemon
        .restart_with(&(hub.config(&format!("{QUICK}{pattern}")) + "[queues.main]\nfake = true"))
        .await;
    assert_has(&daemon.ok("status").await, "--queue shows another: q, release/*");
}

#[tokio::test]
async fn the_queue_taking_a_label_off_does_not_cancel_the_next_request() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let a = hub.queue("a");
    let daemon = hub.daemon("checks = ['test']\npoll = '200ms'\nforge.sweep = '1h'\n").await;
    hub.report(&hub.candidate("a").await, "test", "failure");
    until("the label to go", async || !hub.with(a, |pull| pull.is_labelled)).await;
    let sqid = daemon.land(&hub.uri(a)).await;
    let candidate = hub.candidate("a").await;
    hub.send_webhooks_to(Some(&daemon));
    hub.world().edit(a);
    until("that to be read", async || daemon.state("pull/1").await[0].contains("unlabeled/")).await;
    hub.report(&candidate, "test", "success");
    daemon.lands(&sqid).await;
}

#[tokio::test]
async fn bot_may_queue_only_if_it_is_allowed() {
    let hub = Hub::new();
    let _daemon = hub.daemon(&format!("{QUICK}forge.allowed_bots = ['Updater[bot]']")).await;
    let [allowed, other] = ["a", "b"].map(|name| hub.open(name));
    hub.world().label(other, "other[bot]", true);
    hub.world().label(allowed, "updater[bot]", true);
    hub.tells(other, "other[bot] is not in `forge.allowed_bots`").await;
    hub.merged(allowed).await;
    assert_eq!(hub.repo.files(), ["a", "shared"]);
}
