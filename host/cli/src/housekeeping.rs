//! Deletes the build logs, kept refs and audit entries that `[retention]` says are too old.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::Deserialize;
use stagehost_engine::Engine;

const LONGEST_PAUSE: Duration = Duration::from_secs(6 * 3600);
/// So that a daemon which is restarted often still gets to it.
const LONGEST_FIRST_PAUSE: Duration = Duration::from_secs(600);
const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Retention {
    /// For the output of builds and other commands.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    logs: Duration,
    /// For the mirrors' refs to candidates and fetched commits. One that is wanted later is made again.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    refs: Duration,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "String")]
    audit: Duration,
}

impl Default for Retention {
    fn default() -> Self {
        Self { logs: DAY * 30, refs: DAY * 7, audit: DAY * 400 }
    }
}

impl Retention {
    pub fn shortest(&self) -> Duration {
        self.logs.min(self.refs).min(self.audit)
    }
}

pub async fn run(engine: Arc<Engine>, retention: Retention) {
    let pause = (retention.shortest() / 8).min(LONGEST_PAUSE);
    let cutoff = |kept| SystemTime::now().checked_sub(kept).unwrap_or(SystemTime::UNIX_EPOCH);
    tokio::time::sleep(pause.min(LONGEST_FIRST_PAUSE)).await;
    loop {
        let runtime = engine.wiring().runtime.clone();
        runtime.commands.expire_logs(cutoff(retention.logs)).await;
        runtime.git.tidy(cutoff(retention.refs)).await;
        drop(runtime);
        if let Err(error) = engine.shorten_audit(retention.audit).await {
            tracing::warn!(%error, "cannot delete old entries of the audit log");
        }
        tokio::time::sleep(pause).await;
    }
}
