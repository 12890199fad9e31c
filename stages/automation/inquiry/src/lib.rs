//! Asks a person about an execution, and acts on the first answer.

use common_automation::{
    Context, DONE, Execution, ExecutionCompleted, ExecutionRequested, InquiryCreated,
    InquiryResponded, Payload, notify, send, stage,
};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!(
    "inquiry.created" => InquiryCreated: ask,
    "inquiry.responded" => InquiryResponded: answer;
    publishes: ["execution.requested", "execution.completed", "notification.created"]
);

fn ask(cx: &mut Context, _: &Delivery, inquiry: InquiryCreated) -> Result<Outcome> {
    notify(cx, inquiry.inquiry_id, inquiry.question);
    DONE
}

fn answer(cx: &mut Context, _: &Delivery, response: InquiryResponded) -> Result<Outcome> {
    let (execution_id, execution) = (response.inquiry_id, Execution::load(response.inquiry_id)?);
    if execution.status != Execution::AWAITING_APPROVAL {
        return DONE;
    }
    let (status, next) = if response.approved {
        (Execution::REQUESTED, Payload::ExecutionRequested(ExecutionRequested { execution_id }))
    } else {
        (
            "refused",
            Payload::ExecutionCompleted(ExecutionCompleted {
                execution_id,
                outcome: "refused".into(),
            }),
        )
    };
    send(cx, execution_id, next);
    Execution { status: status.to_owned(), ..execution }.save().and(DONE)
}
