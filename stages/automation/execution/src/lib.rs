//! Keeps each execution's status.

use common_automation::{Context, DONE, Execution, ExecutionStatusChanged, stage};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!("execution.status.changed" => ExecutionStatusChanged: record; publishes: []);

fn record(_: &mut Context, _: &Delivery, change: ExecutionStatusChanged) -> Result<Outcome> {
    let execution = Execution::load(change.execution_id)?;
    // The completion is on another topic, and may have come first.
    let status = if execution.is_over { execution.status } else { change.status };
    Execution { status, worker: Some(change.worker), ..execution }.save().and(DONE)
}
