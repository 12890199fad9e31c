//! Gives an execution to one of the workers that have its pack.

use std::time::Duration;

use common_automation::{
    Context, DONE, Execution, ExecutionRequested, ExecutionStatusChanged, Payload, send, stage,
};
use stagehost_sdk::{Delivery, Outcome, Result, state};

stage!("execution.requested" => ExecutionRequested: schedule; publishes: ["execution.status.changed"]);

fn schedule(cx: &mut Context, _: &Delivery, request: ExecutionRequested) -> Result<Outcome> {
    let Execution { id, action, subject, is_over, .. } = Execution::load(request.execution_id)?;
    let pack = action.split('.').next().unwrap_or_default();
    let mut workers: Vec<String> = state::values(&format!("pack/{pack}/"))?;
    if is_over {
        return DONE;
    } else if workers.is_empty() {
        return Ok(Outcome::Hold(
            Duration::from_secs(1),
            format!("no worker has the pack `{pack}`"),
        ));
    }
    let (worker, status) =
        (workers.swap_remove((id % workers.len() as u64) as usize), "scheduled".to_owned());
    let change = ExecutionStatusChanged { execution_id: id, status, worker, action, subject };
    send(cx, id, Payload::ExecutionStatusChanged(change));
    DONE
}
