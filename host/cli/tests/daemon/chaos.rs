//! Short runs of `cargo xtask chaos`.

use std::path::Path;
use std::time::Duration;

use stagehost_chaos::{Fault, Plan, Report};
use stagehost_testbed::{Kind, Setup};

use crate::support::*;

async fn run(store: Kind, faults: usize, only: &[Fault], skips_fence: bool) -> Option<Report> {
    let setup = Setup {
        binary: BINARY.into(),
        fixtures: env!("STAGEHOST_GUESTS").into(),
        compile_cache: Path::new(env!("CARGO_TARGET_TMPDIR")).join("stagehost/compiled"),
    };
    let plan = Plan {
        setup,
        store,
        seed: 1,
        faults,
        limit: Duration::from_secs(600),
        only: only.into(),
        skips_fence,
    };
    let report = store.is_installed("chaos").then(|| stagehost_chaos::run(plan))?.await.unwrap();
    println!("{report}");
    Some(report)
}

/// So many faults hold each kind.
async fn nothing_goes_wrong(store: Kind) {
    let Some(report) = run(store, 41, &[], false).await else { return };
    assert!(report.violations.is_empty() && report.messages > 0 && report.requests > 0, "{report}");
}

#[tokio::test]
async fn on_sqlite() {
    nothing_goes_wrong(Kind::Sqlite).await;
}

#[tokio::test]
async fn on_mariadb() {
    nothing_goes_wrong(Kind::MariaDb).await;
}

#[tokio::test]
async fn on_postgres() {
    nothing_goes_wrong(Kind::Postgres).await;
}

#[tokio::test]
async fn the_checker_catches_a_skipped_fence_check() {
    // An orphaned commit does harm only if it holds a delivery, and on a busy machine few do.
    for _ in 0..5 {
        let Some(report) = run(Kind::Postgres, 12, &[Fault::OrphanCommit], true).await else {
            return;
        };
        if report.violations.iter().any(|violation| violation.contains("took effect twice")) {
            return;
        }
    }
    panic!("60 orphaned commits went unnoticed");
}
