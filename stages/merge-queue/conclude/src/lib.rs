//! Ends the requests of a batch that has an outcome, and checks the scheduler's blame.

use merge_queue_common::candidates::{self, Review};
use merge_queue_common::endings::{self, FAILURE_REASON};
use merge_queue_common::messages::Conclude;
use merge_queue_common::records::{self, Record};
use merge_queue_common::{Context, DONE, stage};
use merge_queue_model::{Batch, BatchState, Blame, Candidate};
use stagehost_sdk::{Delivery, Outcome, Result};

stage!(
    "conclude" => Conclude,
    publishes: ["runway-compose", "speculate", "buildsignal", "log", "hook"],
    handle: handle,
);

fn handle(cx: &mut Context, delivery: &Delivery, conclude: Conclude) -> Result<Outcome> {
    let batch = records::named_batch(cx, &conclude.id)?;
    if conclude.candidate.is_empty() {
        endings::conclude(cx, batch, delivery.metadata(FAILURE_REASON).unwrap_or_default(), &[])?;
    } else if let Some(review) = Review::of(cx, &batch, &conclude.candidate)? {
        blame(cx, batch, &review)?;
    }
    DONE
}

/// Someone may have pushed since the build began, perhaps the very fix, so Runway is asked first.
fn blame(cx: &mut Context, mut batch: Batch, review: &Review) -> Result<()> {
    let candidate = &review.candidate;
    let blame = match (review.facts().blamable(candidate), candidate.blame) {
        (Some(_), Blame::Confirmed) => {
            batch.build_ms = candidate.solo_build_ms();
            endings::leave_queue(cx, &mut batch, BatchState::Failed)?;
            return endings::conclude(cx, batch, &candidate.reason, &[]);
        }
        (Some(proof), Blame::Suspect) => {
            let confirm = Some(review.tested(cx, &proof));
            candidates::ask_runway(
                cx,
                candidate.id,
                &proof.members,
                proof.tip.to_owned(),
                confirm,
            )?;
            Blame::Asked
        }
        // A confirmation is only good at once.
        (None, Blame::Confirmed) => Blame::Suspect,
        _ => return Ok(()),
    };
    Candidate { blame, ..candidate.clone() }.save()
}
