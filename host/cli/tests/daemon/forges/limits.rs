//! GitHub's rate limits.

use std::collections::BTreeMap;
use std::time::Duration;

use super::hub::{Hub, QUICK, unix_time};
use crate::support::*;

#[tokio::test]
async fn m13_when_the_quota_runs_out_the_queue_waits_says_so_and_fails_nobody() {
    let hub = Hub::new();
    hub.world().has_ci = false;
    let daemon = hub.daemon(QUICK).await;
    let [a, b, c] = ["a", "b", "c"].map(|name| hub.uri(hub.open(name)));
    let (a, candidate) = (daemon.land(&a).await, hub.candidate("a").await);
    let since = unix_time();
    hub.door().is_spent = true;
    hub.report(&candidate, "test", "success");
    let ([b, c], words) =
        (daemon.land_each([&b, &c]).await, "the rate limit of 127.0.0.1 has been reached");
    until(words, async || daemon.summary(&b).await.last_error == words).await;
    assert_has(&daemon.ok("status --queue q").await, words);
    daemon.cancel(&c, "").await;
    daemon.ends_as(&c, "cancelled").await;

    // Only those that are on their way each time that it resets, however many want to ask.
    until("two resets", async || unix_time() > since + 6).await;
    let (count, resets) = (hub.door().turned_away, (unix_time() - since) as usize / 2);
    assert!(count <= 5 * (resets + 1), "{count} were turned away");
    hub.world().has_ci = true;
    hub.door().is_spent = false;
    daemon.lands(&a).await;
    daemon.lands(&b).await;
}

/// An hour lasts a minute here, for the queue's own timers and for the limit on each minute's writes. The
/// hourly limits are GitHub's, and apply to the whole run however long that takes.
#[tokio::test]
async fn three_hundred_pull_requests_in_an_hour_stay_inside_the_limits() {
    let hub = Hub::new();
    hub.door().minute = Duration::from_secs(1);
    hub.world().protection = Some(
        serde_json::json!({ "required_pull_request_reviews": { "required_approving_review_count": 1 } }),
    );
    hub.world().exempt_queue();
    let keys = "checks = ['test']\npoll = '333ms'\nforge.sweep = '1s'\nscorer = { type = 'heuristic', buckets = [{ score = 0.9 }] }\n\
                forge.write_limits = [{ most = 80, per = '1s' }, { most = 500, per = '1h' }]\n";
    let daemon = hub.daemon(keys).await;
    hub.send_webhooks_to(Some(&daemon));
    let is_bad = |number: usize| number % 10 == 5;
    let is_over = |number: usize| match is_bad(number) {
        true => hub.comment(number).contains("check `test` failed"),
        false => hub.with(number, |pull| pull.merged_as.is_some()),
    };
    for number in 1..=300 {
        until("room in the queue", async || number <= 5 || is_over(number - 5)).await;
        let name = format!("change-{number}");
        hub.open_on("main", &name, if is_bad(number) { "bad" } else { &name });
        hub.review(number, "writer", "APPROVED");
        // Every seventh loses its webhooks.
        let mut world = hub.world();
        world.label(number, "writer", true);
        world.webhooks.retain(|_| number % 7 != 0);
    }
    until("all to end", async || (1..=300).all(is_over)).await;
    hub.tidy().await;

    let with_progress =
        (1..=300).filter(|number| !is_bad(*number) && !hub.comment(*number).is_empty()).count();
    let door = hub.door();
    let mut counts = BTreeMap::<_, usize>::new();
    door.counted.iter().for_each(|call| *counts.entry(call).or_default() += 1);
    println!(
        "{} requests, {} writes, {with_progress} got progress: {counts:#?}",
        door.counted.len(),
        door.writes.len()
    );
    assert_eq!((door.turned_away, hub.repo.files().len()), (0, 271));
    assert!((1..270).contains(&with_progress), "progress has to be posted, and then give way");
}

#[tokio::test]
async fn a_comment_that_is_refused_is_tried_less_and_less_often_and_arrives_in_the_end() {
    let hub = Hub::new();
    hub.door().forbidden = vec!["/comments"];
    let (daemon, a) = (hub.daemon(QUICK).await, hub.open_on("main", "a", "bad"));
    daemon.fails(&daemon.land(&hub.uri(a)).await).await;
    let waits = "SELECT due_at_ms - published_at_ms FROM deliveries JOIN messages USING (seq) WHERE stage = 'forge-report'";
    until("it to back off", async || {
        daemon.sql(waits).await.iter().any(|ms| ms.parse::<i64>().unwrap() > 3000)
    })
    .await;
    assert!(hub.door().counted.iter().filter(|call| call.ends_with("/comments")).count() < 12);
    hub.door().forbidden.clear();
    hub.tells(a, "check `test` failed").await;
}
