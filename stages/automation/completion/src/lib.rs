//! Ends an execution, once, and says how it went.

use common_automation::{Context, DONE, Execution, ExecutionCompleted, notify, stage};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!("execution.completed" => ExecutionCompleted: complete; publishes: ["notification.created"]);

fn complete(cx: &mut Context, _: &Delivery, completed: ExecutionCompleted) -> Result<Outcome> {
    let execution = Execution::load(completed.execution_id)?;
    if execution.is_over {
        return DONE;
    }
    let Execution { id, action, subject, .. } = &execution;
    notify(cx, *id, format!("{action} on {subject}: {}", completed.outcome));
    Execution { status: completed.outcome, is_over: true, ..execution }.save().and(DONE)
}
