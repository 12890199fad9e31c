//! `takeover`: how long a lost host's scopes go unanswered, with the default lease.

use std::time::Instant;

use anyhow::Result;
use futures::future::try_join_all;
use stagehost_testbed::{Host, Kind, Setup};

use crate::{Figure, RUNS, chain};

pub async fn measure(setup: &Setup, store: Kind) -> Result<Vec<Figure>> {
    if store == Kind::Sqlite {
        return Ok(Vec::new());
    }
    let staying = chain::start(setup, store).await?;
    let leaving = Host::new(setup, &staying.database.url(), &chain::config(setup), &[])?;
    let (mut crashes, mut stops) = (Vec::new(), Vec::new());
    for is_crash in [true, false].repeat(RUNS) {
        leaving.run().await?;
        let shares = "SELECT COUNT(*) FROM leases WHERE pipeline = 'chain' GROUP BY host";
        while staying.database.sql(shares).await? != ["32", "32"] {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
        let started = Instant::now();
        if is_crash {
            leaving.kill()
        } else {
            leaving.stop().await?
        }
        let reach_every_scope =
            || try_join_all((0..64).map(|number| chain::publish(&staying, number)));
        // A call that was sent on the broken connection is refused.
        if reach_every_scope().await.is_err() {
            reach_every_scope().await?;
        }
        if is_crash { &mut crashes } else { &mut stops }
            .push(started.elapsed().as_secs_f64() * 1000.0);
    }
    Ok(vec![
        Figure::new("takeover-kill", "ms", crashes),
        Figure::new("takeover-sigterm", "ms", stops),
    ])
}
