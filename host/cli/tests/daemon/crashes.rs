//! `kill -9` at seeded random points. The pauses before a kill choose the point; nothing waits on them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::Duration;

use serde_json::json;
use stagehost_api::Strategy;

use crate::support::*;

/// Each delivery's write, publish and ack commit together, in order, exactly once.
#[tokio::test]
async fn deliveries_are_atomic_across_crashes() {
    const PARTITIONS: usize = 8;
    let mut random = fastrand::Rng::with_seed(1);
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    let mut accepted = [0; PARTITIONS];
    for is_last in (0..20).map(|round| round == 19) {
        // A publish whose answer was lost is made again under its id.
        let publishers = accepted.iter_mut().enumerate().map(async |(partition, accepted)| {
            for _ in 0..if is_last { 1 } else { 1000 } {
                let forward =
                    if partition % 2 == 0 { json!({}) } else { json!({ "scope": "far" }) };
                let task = json!({ "name": accepted.to_string(), "forward": forward });
                daemon
                    .client
                    .admin()
                    .publish(daemon.message(&format!("probe work {partition} {accepted}"), &task))
                    .await
                    .unwrap();
                *accepted += 1;
            }
        });
        let lifetime =
            if is_last { Duration::MAX } else { Duration::from_micros(random.u64(..150_000)) };
        tokio::time::timeout(lifetime, futures::future::join_all(publishers)).await.ok();
        if !is_last {
            daemon.kill();
            daemon.run().await;
        }
    }
    daemon.quiet().await;

    let (first, mut second) = (daemon.journal("first").await, daemon.journal("second").await);
    daemon.scope = "far".into();
    second.extend(daemon.journal("second").await);
    for (partition, accepted) in accepted.into_iter().enumerate() {
        for journal in [&first, &second] {
            let own = journal.iter().filter(|entry| entry["partition"] == *partition.to_string());
            let names: Vec<usize> =
                own.map(|entry| entry["name"].as_str().unwrap().parse().unwrap()).collect();
            assert_eq!(names, (0..accepted).collect::<Vec<_>>(), "partition {partition}");
        }
    }
    assert!(first.len() > PARTITIONS, "the crashes met no work");
}

/// The branch only moves to tested trees, and every request's ending is true.
#[tokio::test]
async fn the_queue_keeps_its_promises_across_crashes() {
    for (seed, max_batch) in [(1, 1), (2, 3)] {
        crash_the_queue(fastrand::Rng::with_seed(seed), max_batch).await;
    }
}

async fn crash_the_queue(mut random: fastrand::Rng, max_batch: u32) {
    let repo = Repo::new();
    let is_bad = |n: usize| n % 7 == 3;
    let edits = |n: usize| match n {
        _ if is_bad(n) => format!("file-{n}=1 bad={n}"),
        5 | 6 => format!("file-{n}=1 shared={n}"),
        _ => format!("file-{n}=1"),
    };
    let uris: Vec<String> =
        (0..16).map(|n| repo.branch(&format!("change-{n}"), &[&edits(n)])).collect();
    let (passed, trap, pushed) =
        (repo.beside("passed"), repo.path().join("trap"), repo.path().join("pushed"));
    // While `trap` exists a push does not return, although the branch has moved.
    repo.hook("post-receive", "while [ -e trap ]; do touch pushed; sleep 0.02; done");
    let build = format!(
        "[commands.test]\nrun = 'test ! -e bad && git rev-parse HEAD^{{tree}} >>{}'\nsandbox = false\n",
        passed.display()
    );
    let mut daemon =
        Daemon::start(&format!("{build}{}max_batch = {max_batch}", repo.queue())).await;

    let (mut requests, mut cancelled) = (BTreeMap::new(), BTreeSet::new());
    for (n, uri) in uris.iter().enumerate() {
        // These four pass, so a push is sure to come.
        let kills_after_push = [1, 4, 9, 13].contains(&n);
        if kills_after_push {
            fs::write(&trap, "").unwrap();
        }
        let strategy =
            random.choice([Strategy::Rebase, Strategy::SquashRebase, Strategy::Merge]).unwrap();
        requests.insert(n, daemon.land_as(strategy, &[uri]).await);
        if kills_after_push {
            until("a push", async || pushed.exists()).await;
        } else {
            tokio::time::sleep(Duration::from_millis(random.u64(..400))).await;
        }
        if random.u8(..4) == 0 {
            let victim = random.usize(n.saturating_sub(2)..=n);
            daemon.cancel(&requests[&victim], "").await;
            cancelled.insert(victim);
        }
        daemon.kill();
        fs::remove_file(&trap).ok();
        daemon.run().await;
        fs::remove_file(&pushed).ok();
    }

    let mut landed = BTreeSet::new();
    for (&n, request) in &requests {
        let summary = daemon.ended(request).await;
        match summary.status.as_str() {
            "landed" => assert!(!is_bad(n) && landed.insert(n)),
            "cancelled" => assert!(cancelled.contains(&n)),
            _ => assert!(
                is_bad(n)
                    || (n == 6 && landed.contains(&5))
                    || (n == 5 && repo.files().contains(&"file-6".into())),
                "{summary:?}"
            ),
        }
        for once in ["accepted", &summary.status] {
            assert_eq!(daemon.count(request, once).await, 1, "{request}: {once}");
        }
    }
    let expected: BTreeSet<String> =
        landed.iter().map(|n| format!("file-{n}")).chain(["shared".into()]).collect();
    assert_eq!(BTreeSet::from_iter(repo.files()), expected);
    assert_eq!(repo.log("%H").len(), landed.len(), "nothing landed twice");
    let passed = fs::read_to_string(passed).unwrap();
    for pair in repo.tips().windows(2) {
        repo.git(&["merge-base", "--is-ancestor", &pair[0], &pair[1]]);
        assert_has(&passed, &repo.rev(&format!("{}^{{tree}}", pair[1])));
    }
    assert!(daemon.dead_letters().await.is_empty());
}
