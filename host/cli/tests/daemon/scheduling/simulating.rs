//! `stagehost simulate`.

use serde_json::Value;

use crate::support::*;

#[tokio::test]
async fn a_synthetic_workload_gives_a_table_and_a_chart() {
    let daemon = Daemon::stopped();
    let table = daemon.ok("simulate --arrivals 8 --workers 1,6 --seeds 2 --chart delay.svg").await;
    let chart = std::fs::read_to_string(daemon.path("delay.svg")).unwrap();
    for policy in ["Stagehost", "serial", "bors-ng", "GitHub", "Zuul", "full chain", "best-first"] {
        assert_eq!(table.matches(policy).count(), 2, "{table}");
        assert_has(&chart, policy);
    }
    assert_has(&table, "grows without bound");
    assert_has(&daemon.refused("simulate --arrivals 9000").await, "the limit is 20000");
}

#[tokio::test]
async fn a_recorded_history_is_replayed() {
    let daemon = Daemon::start(FAKE).await;
    assert_has(&daemon.refused("simulate --history").await, "a replay needs 20");
    for number in 0..24 {
        let marker = if number % 4 == 0 { "?sq-fake=build-fail" } else { "" };
        daemon.ended(&daemon.land(&format!("c{number}{marker}")).await).await;
    }
    let report: Value =
        daemon.ok("simulate --history --workers 4 --seeds 2 --json").await.parse().unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert_eq!(rows.len(), 7);
    assert!(
        rows.iter()
            .all(|row| row["landed_per_hour"].as_f64() > Some(0.0)
                && row["rejection_p95"].is_number()),
        "{report}"
    );
}
