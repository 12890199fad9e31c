//! `backup`, `restore` and `migrate`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use stagehost_api::Strategy;
use stagehost_testbed::Kind;

use crate::support::*;

fn number(request: &str) -> u64 {
    request.rsplit_once('/').unwrap().1.parse().unwrap()
}

#[tokio::test]
async fn after_a_restore_no_id_comes_again_and_what_landed_ends_landed() {
    let (repo, ci) = (Repo::new(), Ci::new());
    let mut daemon =
        Daemon::start(&format!("{}{}[queues.new]\nfake = true", ci.command(), repo.queue())).await;
    let mut requests = Vec::new();
    for (name, strategy) in [
        ("rebased", Strategy::Rebase),
        ("squashed", Strategy::SquashRebase),
        ("merged", Strategy::Merge),
        ("reverted", Strategy::Rebase),
    ] {
        let uri = repo.branch(name, &[&format!("{name}=1"), &format!("{name}=2")]);
        requests.push(daemon.land_as(strategy, &[&uri]).await);
        daemon.shows(requests.last().unwrap(), "batched").await;
    }
    ci.build("rebased").await;
    assert_has(&daemon.ok("backup saved.db").await, "rows to saved.db");
    assert_eq!(daemon.path("saved.db").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_has(&daemon.refused("backup saved.db").await, "exists already");

    // All of this is then forgotten: the landings, more ids, and changes on top of what landed.
    for request in &requests {
        ci.passing(daemon.lands(request)).await;
    }
    let mut ids =
        vec![daemon.land(&repo.branch("later", &["rebased=3 squashed=3 merged=3"])).await];
    ci.passing(daemon.lands(&ids[0])).await;
    ids.push(daemon.try_land("new", &["a"], 0).await.unwrap());
    repo.branch_from("main", "squashed", &["moved=1"]);
    repo.branch_from("main", "revert", &[]);
    repo.work(&["rm", "reverted"]);
    repo.commit("note=1");
    repo.push("main");

    for round in 0..2 {
        let (tip, builds) = (repo.rev("main"), ci.builds());
        // First with the daemon running, and then on a file that is beyond repair.
        if round == 1 {
            daemon.kill();
            fs::write(daemon.path(".stagehost/stagehost.db"), "ruined").unwrap();
        }
        assert_has(&daemon.ok("restore saved.db --yes").await, "What was there is now");
        if round == 1 {
            daemon.run().await;
        }
        assert_has(&daemon.refused(&format!("status {}", ids[0])).await, "no");
        for request in &requests {
            ci.passing(daemon.lands(request)).await;
        }
        assert_eq!(repo.rev("main"), tip, "something landed twice");
        let request =
            daemon.land(&repo.branch(&format!("new-{round}"), &[&format!("new-{round}=1")])).await;
        let build = ci.build(&format!("new-{round}")).await;
        assert!(builds.iter().all(|old| old.id != build.id));
        ci.passing(daemon.lands(&request)).await;
        let new = [request, daemon.try_land("new", &["a"], 0).await.unwrap()];
        assert!(
            new.iter().all(|new| ids.iter().all(|old| number(new) > number(old))),
            "{new:?} after {ids:?}"
        );
        ids.extend(new);
    }
}

#[tokio::test]
async fn a_file_that_is_no_backup_replaces_nothing() {
    let mut daemon = Daemon::start(FAKE).await;
    let request = daemon.land("a").await;
    daemon.ok("backup whole.db").await;
    daemon.kill();
    let whole = fs::read(daemon.path("whole.db")).unwrap();
    for (content, expected) in [
        (&b""[..], "holds no data"),
        (b"some notes", "not a database"),
        (&whole[..whole.len() / 2], "malformed"),
    ] {
        fs::write(daemon.path("other.db"), content).unwrap();
        assert_has(&daemon.refused("restore other.db --yes").await, expected);
    }
    assert_has(&daemon.refused("restore missing.db --yes").await, "cannot read missing.db");
    daemon.ok("restore --in-place").await;
    daemon.run().await;
    daemon.lands(&request).await;
    assert!(number(&daemon.land("b").await) > 1 << 32);
}

#[tokio::test]
async fn migrate_moves_a_queue_with_its_requests_deploys_and_pauses() {
    let (Some(first), Some(second)) =
        (Cluster::on(Kind::MariaDb).await, Cluster::on(Kind::Postgres).await)
    else {
        return;
    };
    let mut daemon = Daemon::start(FAKE).await;
    for (round, url) in [first.database.url(), second.database.url()].iter().enumerate() {
        daemon.pause("conclude").await;
        let request = daemon.land(&format!("change-{round}")).await;
        daemon.parked_at("conclude").await;
        assert_has(&daemon.refused(&format!("migrate --to {url}")).await, "stop");
        daemon.send_sigterm();
        daemon.exited().await;
        let moved = daemon.ok(&format!("migrate --to {url}")).await;
        assert_has(&daemon.refused("backup stale.db").await, "has moved its data");
        assert!(moved.contains("Moved") && !moved.contains("sesame"), "{moved}");
        assert_has(&daemon.refused("run").await, "has moved its data");

        daemon.configure(&format!("database_env = 'URL'\n{FAKE}"));
        assert_has(&daemon.refused("run").await, "URL is not set");
        daemon.configure(&format!("database = '{url}'\n{FAKE}"));
        daemon.run().await;
        daemon.resume("conclude").await;
        daemon.lands(&request).await;
        assert_eq!(number(&request), round as u64 + 1);
    }
    daemon.ok("backup saved.db").await;
    assert_has(&daemon.refused("restore saved.db --yes").await, "stop it first");
    daemon.lands("q/1").await;
    assert_eq!(daemon.sql("SELECT MAX(number) FROM deploys").await, ["1"]);
}
