//! Interrupts the work on a request that has been cancelled.
//!
//! A delivery runs again when state that it has read changes. So one read of the record, before a long
//! series of git calls, ends that series at the first call after a cancel.

use merge_queue_model::ids;
use stagehost_sdk::{Error, Result, state};

use crate::Step;

const SUBJECT_KIND: &str = "cancelled request";

pub fn record_cancel(request_id: &str) -> Result<()> {
    state::put(&key(request_id), &())
}

pub(crate) fn fail_if_cancelled(step: &Step) -> Result<()> {
    match state::get::<()>(&key(&step.id))? {
        None => Ok(()),
        Some(()) => {
            Err(Error::retry(format!("{} is being cancelled", step.id))
                .about(SUBJECT_KIND, &step.id))
        }
    }
}

pub(crate) fn is_cancellation(Error(rejection): &Error) -> bool {
    rejection.subjects.iter().any(|subject| subject.kind == SUBJECT_KIND)
}

fn key(request_id: &str) -> String {
    format!("cancelled/{}", ids::digest(&[request_id]))
}
