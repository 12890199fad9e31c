//! A database that is away, full or held up by others, and callers that ask too much.

use std::time::Duration;

use serde_json::json;
use stagehost_testbed::{Kind, Proxy, Session, limit_file_size};
use tonic::Code;

use crate::support::*;

/// A message is held across the outage, and the host has to come back by itself.
async fn outlasts(daemon: &Daemon, begin: impl FnOnce(), end: impl Future<Output = ()>) {
    daemon
        .publish(
            "probe work p",
            json!({ "name": "held", "hold": { "times": 1, "delay_ms": 1000 } }),
        )
        .await;
    daemon.quiet().await;
    begin();
    until("the host to notice", async || !daemon.is_ready().await).await;
    for _ in 0..20 {
        let refusal = daemon
            .client
            .admin()
            .publish(daemon.message("probe work p", &json!({})))
            .await
            .unwrap_err();
        assert_eq!(refusal.code(), Code::Unavailable, "{refusal}");
    }
    end.await;
    until("the host to be ready", async || daemon.is_ready().await).await;
    daemon.publish("probe work p", json!({ "name": "after" })).await;
    assert_eq!(daemon.handled("first", 3).await, ["held", "held", "after"]);
    assert!(daemon.journal("first").await.iter().all(|entry| entry["attempt"] == 1));
}

#[tokio::test]
async fn a_host_outlasts_a_crash_of_its_database() {
    for kind in [Kind::MariaDb, Kind::Postgres] {
        let probe = Probe::new();
        let Some(Cluster { hosts, database }) = Cluster::of_probe(kind, &probe, 1, "").await else {
            continue;
        };
        outlasts(&hosts[0], || database.crash(), async { database.run().await.unwrap() }).await;
    }
}

#[tokio::test]
async fn a_host_waits_for_a_database_that_does_not_answer() {
    let (Some(cluster), probe) = (Cluster::on(Kind::Postgres).await, Probe::new()) else { return };
    let (link, mut daemon) = (Proxy::to(cluster.database.port).await.unwrap(), probe.daemon(""));
    let (url, address) = (
        cluster.database.url_at(link.port),
        format!("127.0.0.1:{}", stagehost_testbed::free_port()),
    );
    daemon.configure(&format!(
        "listen = '{address}'\ndatabase = '{url}'\n{SHORT_LEASE}{}",
        probe.config()
    ));
    cluster.database.crash();
    daemon.spawn();
    let status = async |path| {
        reqwest::get(format!("http://{address}/{path}")).await.ok().map(|own| own.status().as_u16())
    };
    assert_eq!(eventually("an answer", async || status("readyz").await).await, 503);
    assert_eq!(status("healthz").await, Some(200));
    cluster.database.run().await.unwrap();
    daemon.listening().await;
    assert!(!daemon.log().contains("sesame"), "the log shows the password");
    outlasts(&daemon, || link.stall(true), async { link.stall(false) }).await;

    let refusal =
        Daemon::refusal(&format!("database = '{}'", url.replace("sesame", "barley"))).await;
    assert!(
        refusal.contains("password authentication failed") && !refusal.contains("barley"),
        "{refusal}"
    );
    let refusal = Daemon::refusal(&format!("database = {url}")).await;
    assert!(refusal.contains("line 4") && !refusal.contains("sesame"), "{refusal}");
}

#[tokio::test]
async fn a_full_disk_is_an_outage_too() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    let limit = |bytes| limit_file_size(daemon.pid(), bytes).unwrap();
    outlasts(&daemon, || limit(Some(100_000)), async { limit(None) }).await;
}

#[tokio::test]
async fn a_host_resumes_though_its_log_was_on_the_full_disk() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    limit_file_size(daemon.pid(), Some(1)).unwrap();
    let (log, message) = (daemon.log(), daemon.message("probe work p", &json!({})));
    daemon.client.admin().publish(message).await.unwrap_err();
    until("the daemon to notice", async || !daemon.is_ready().await).await;
    assert_eq!(daemon.log(), log);
    limit_file_size(daemon.pid(), None).unwrap();
    until("the daemon to resume", async || daemon.is_ready().await).await;
    assert_eq!(daemon.served_by("other").await, "");
}

#[tokio::test]
async fn s4_callers_that_hang_up_leave_no_transaction_open() {
    let probe = Probe::new();
    let Some(cluster) = Cluster::of_probe(Kind::Postgres, &probe, 1, LONG_LEASE).await else {
        return;
    };
    let (daemon, mut random) = (&cluster.hosts[0], fastrand::Rng::with_seed(4));
    for sequence in 0..300 {
        let (route, task) = (format!("probe work p {sequence}"), json!({ "sequence": sequence }));
        // The time only chooses where the call is cut off.
        let patience = Duration::from_micros(random.u64(..3000));
        tokio::time::timeout(patience, daemon.publish(&route, task.clone())).await.ok();
        daemon.publish(&route, task).await;
    }
    daemon.quiet().await;
    assert_eq!(daemon.sql("SELECT value FROM state").await, ["300", "300"]);
    let open = "SELECT pid FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'";
    until("no open transaction", async || daemon.sql(open).await.is_empty()).await;
}

#[tokio::test]
async fn s5_disk_use_recovers_once_a_long_reader_ends() {
    const MIB: u64 = 1 << 20;
    let probe = Probe::new().with("retention = '1ms'");
    let daemon = probe.start().await;
    let log_size = || daemon.path(".stagehost/stagehost.db-wal").metadata().unwrap().len();
    let large = json!({ "name": "x".repeat(MIB as usize), "sequence": 0 });
    let mut reader =
        Session::open(&format!("sqlite:{}", daemon.path(".stagehost/stagehost.db").display()))
            .await
            .unwrap();
    reader.sql("BEGIN; SELECT COUNT(*) FROM state").await.unwrap();
    while log_size() < 80 * MIB {
        daemon.publish("probe work p", large.clone()).await;
    }
    reader.close().await.unwrap();
    until("the log to shrink", async || {
        daemon.publish("probe work p", json!({ "sequence": 0 })).await;
        log_size() <= 64 * MIB
    })
    .await;
}

#[tokio::test]
async fn s5_a_server_can_clean_up_once_a_long_reader_ends() {
    let probe = Probe::new();
    let Some(cluster) = Cluster::of_probe(Kind::Postgres, &probe, 1, "").await else { return };
    let (daemon, reader) = (&cluster.hosts[0], cluster.database.hold_snapshot().await.unwrap());
    daemon.pause("first").await;
    for sequence in 0..300 {
        daemon.publish("probe work p", json!({ "sequence": sequence })).await;
    }
    daemon.resume("first").await;
    daemon.quiet().await;
    let size_after_vacuum = async || {
        daemon.sql("VACUUM deliveries").await;
        daemon.sql("SELECT pg_relation_size('deliveries')").await.remove(0)
    };
    assert_ne!(size_after_vacuum().await, "0");
    reader.close().await.unwrap();
    until("the space to come back", async || size_after_vacuum().await == "0").await;
}

#[tokio::test]
async fn a_flooded_scope_pushes_back_and_starves_no_other() {
    let probe = Probe::new().edit("pipeline.toml", "timeout = \"2s\"", "timeout = \"10m\"");
    let mut daemon = probe.start().await;
    daemon.publish("probe work p", json!({ "misbehave": "SPIN" })).await;
    let message = daemon.message("probe work p", &json!({ "name": "x".repeat(3 << 20) }));
    let client = daemon.client.clone();
    let flood = (0..16).map(|_| Box::pin(async { client.admin().publish(message.clone()).await }));
    let (refusal, _, _waiting) = futures::future::select_all(flood).await;
    let refusal = refusal.unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert_has(refusal.message(), "too many calls wait for the scope `q`");
    daemon.scope = "other".into();
    assert_eq!(daemon.served_by("p").await, "");
}
