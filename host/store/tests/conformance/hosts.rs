//! Fences, leases, and transactions that go wrong.

use futures::FutureExt;
use stagehost_testbed::{Proxy, Trap, wait_for};

use crate::*;

const PATIENCE: Duration = Duration::from_secs(60);

fn shards(numbers: std::ops::Range<u32>) -> Vec<ShardId> {
    numbers.map(|number| ShardId { pipeline: "p".into(), number }).collect()
}

pub async fn a_fence_stands_until_its_host_is_replaced(database: &Database) {
    let old = Member::join(database).await;
    old.store.trade(&old.fence, &[], &shards(0..2)).await.unwrap();
    let new = Member::join(database).await;
    assert!(matches!(old.try_commit("q", [put("old", "1")]).await, Err(Error::Fenced)));
    assert!(matches!(old.store.renew(&old.fence, &host("host")).await, Err(Error::Fenced)));
    assert!(matches!(old.store.trade(&old.fence, &shards(0..2), &[]).await, Err(Error::Fenced)));
    old.store.leave(&old.fence).await.unwrap();

    new.commit("q", [put("new", "1")]).await;
    assert_eq!(new.keys("q", "").await, ["new"]);
    let cluster = new.store.cluster().await.unwrap();
    assert_eq!((cluster.hosts, cluster.leases.len()), (vec![(host("host"), false)], 2));
    new.store.leave(&new.fence).await.unwrap();
    assert!(matches!(new.try_commit("q", [put("gone", "1")]).await, Err(Error::Fenced)));
    assert!(new.store.cluster().await.unwrap().leases.is_empty());
}

pub async fn a_shard_goes_to_one_host(database: &Database) {
    let url = database.url();
    let (a, b) = (
        Member::join_as("a", &url, LEASE).await,
        Member::join_as("b", &url, Duration::from_secs(2)).await,
    );
    assert_ne!(a.fence.seat, b.fence.seat);
    let all = shards(0..64);
    tokio::try_join!(a.store.trade(&a.fence, &[], &all), b.store.trade(&b.fence, &[], &all))
        .unwrap();
    assert_eq!(a.store.cluster().await.unwrap().leases.len(), 64);
    a.store.trade(&a.fence, &all, &[]).await.unwrap();
    b.store.trade(&b.fence, &[], &all).await.unwrap();
    a.store.trade(&a.fence, &all, &all).await.unwrap();
    assert!(a.store.cluster().await.unwrap().leases.iter().all(|(_, host)| host == "b"));

    assert!(!a.store.is_shared || !b.store.evict("a").await.unwrap());
    let has_expired = || async { Ok(a.store.cluster().await?.hosts[1].1.then_some(())) };
    wait_for("the lease to expire", PATIENCE, has_expired).await.unwrap();
    assert!(a.store.evict("b").await.unwrap());
    assert!(a.store.cluster().await.unwrap().leases.is_empty());
    assert!(matches!(b.try_commit("q", [put("late", "1")]).await, Err(Error::Fenced)));
}

pub async fn s1_an_entry_that_commits_late_is_still_found(database: &Database) {
    let member = Member::join(database).await;
    for offset in [9, 2] {
        let entry = InboxEntry { message: message(offset, "x"), due_at_ms: 0 };
        member.commit("near", [Change::Send(id("q"), entry.clone())]).await;
        assert_eq!(member.store.inbox(&id("q"), 10).await.unwrap().rows, [entry]);
        member.commit("q", [Change::Receive { offset }]).await;
    }
}

/// Each commit is dropped after one more step than the last, so at every point on its way.
pub async fn s4_abandoned_commits_leave_no_transaction_open(database: &Database) {
    let member = Member::join(database).await;
    for steps in 0.. {
        let keys = ["a", "b"].map(|name| format!("{steps:03}{name}"));
        let mut commit = Box::pin(
            member.try_commit(
                "q",
                deliver(message(steps + 1, "x"))
                    .into_iter()
                    .chain(keys.iter().map(|key| put(key, "1"))),
            ),
        );
        let mut left = steps;
        let is_done = std::future::poll_fn(|context| {
            left -= 1;
            if left < 0 { false.into() } else { commit.poll_unpin(context).map(|_| true) }
        });
        let is_done = is_done.await;
        drop(commit);
        // This would join a transaction that was left open, and commit its half.
        member.commit("q", [put("next", "1")]).await;
        let stored = database
            .sql("SELECT (SELECT COUNT(*) FROM state) - 2 * (SELECT COUNT(*) FROM messages)");
        assert_eq!(stored.await.unwrap(), ["1"], "after {steps} steps");
        if is_done {
            assert!(steps > 1);
            break;
        }
    }
    // Each of these fails, or gives a row, if a transaction is open.
    let open = match database.kind {
        Kind::Sqlite => "BEGIN IMMEDIATE; COMMIT",
        Kind::Postgres => {
            "SELECT pid FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'"
        }
        _ => "SELECT trx_id FROM information_schema.innodb_trx",
    };
    let is_closed = || async { Ok(database.sql(open).await?.is_empty().then_some(())) };
    wait_for("the transactions to end", PATIENCE, is_closed).await.unwrap();
}

pub async fn deadlocks_are_retried(database: &Database) {
    let waiting = match database.kind {
        Kind::Sqlite => return,
        Kind::Postgres => "SELECT 1 FROM pg_locks WHERE NOT granted",
        _ => "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'INSERT INTO state%'",
    };
    let member = Member::join(database).await;
    member.commit("q", [put("a", "0"), put("b", "0")]).await;
    // MySQL rolls back whichever has changed less, and PostgreSQL whichever has waited longer.
    let mut rival = database.connect().await.unwrap();
    let ballast = (0..50).map(|number| format!("('{number}', 0)")).collect::<Vec<_>>().join(",");
    rival.sql(&format!("BEGIN; INSERT INTO counters VALUES {ballast}")).await.unwrap();
    rival
        .sql(
            "UPDATE state SET value = '1' WHERE pipeline = 'p' AND scope = 'q' AND state_key = 'b'",
        )
        .await
        .unwrap();
    tokio::join!(member.commit("q", [put("a", "2"), put("b", "2")]), async {
        wait_for("the commit to wait", PATIENCE, || async {
            Ok(database.sql(waiting).await?.pop())
        })
        .await
        .unwrap();
        rival.sql("UPDATE state SET value = '1' WHERE pipeline = 'p' AND scope = 'q' AND state_key = 'a'; COMMIT").await.unwrap();
    });
    assert_eq!(database.sql("SELECT value FROM state").await.unwrap(), ["2", "2"]);
}

pub async fn joining_again_settles_a_commit_whose_answer_was_lost(database: &Database) {
    if database.kind == Kind::Sqlite {
        return;
    }
    let link = Proxy::to(database.port).await.unwrap();
    for (trap, expected) in [(Trap::Drop, 0), (Trap::Orphan(Duration::from_millis(500)), 1)] {
        let member = Member::join_as("host", &database.url_at(link.port), LEASE).await;
        let _sprung = link.trap(trap);
        let error = member.try_commit("q", [put("k", "1")]).await.unwrap_err();
        assert!(error.is_transient() && error.is_away(), "{error}");
        member.store.join(&host("host")).await.unwrap();
        assert_eq!(member.keys("q", "").await.len(), expected);
    }
}

pub async fn a_frozen_transaction_does_not_block_a_take_over(database: &Database) {
    if database.kind == Kind::Sqlite {
        return;
    }
    let link = Proxy::to(database.port).await.unwrap();
    let other = Member::join(database).await;
    let frozen =
        Member::join_as("frozen", &database.url_at(link.port), Duration::from_secs(2)).await;
    let sprung = link.trap(Trap::Delay(Duration::from_secs(3600)));
    let (committed, ()) = tokio::join!(frozen.try_commit("q", [put("k", "frozen")]), async {
        sprung.await.unwrap();
        wait_for("the eviction", PATIENCE, || async {
            Ok(other.store.evict("frozen").await?.then_some(()))
        })
        .await
        .unwrap();
        other.commit("q", [put("k", "other")]).await;
    });
    assert!(matches!(committed, Err(Error::Silent(_))));
    assert_eq!(database.sql("SELECT value FROM state").await.unwrap(), ["other"]);
}
