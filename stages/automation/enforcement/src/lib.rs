//! Makes an execution of a rule that has fired, and asks for approval if the rule needs it.

use common_automation::{
    Context, DONE, EnforcementCreated, Execution, ExecutionRequested, InquiryCreated, Payload,
    send, stage,
};
use stagehost_sdk::{Delivery, Outcome, Result, state};

stage!("enforcement.created" => EnforcementCreated: enforce; publishes: ["execution.requested", "inquiry.created"]);

fn enforce(cx: &mut Context, _: &Delivery, enforcement: EnforcementCreated) -> Result<Outcome> {
    let EnforcementCreated { rule, action, subject, needs_approval } = enforcement;
    let id = state::next_id("counter/execution")?;
    let (status, next) = if needs_approval {
        let question = format!("may `{rule}` run {action} on {subject}?");
        (
            Execution::AWAITING_APPROVAL,
            Payload::InquiryCreated(InquiryCreated { inquiry_id: id, question }),
        )
    } else {
        (Execution::REQUESTED, Payload::ExecutionRequested(ExecutionRequested { execution_id: id }))
    };
    send(cx, id, next);
    Execution { id, action, subject, status: status.to_owned(), worker: None, is_over: false }
        .save()
        .and(DONE)
}
