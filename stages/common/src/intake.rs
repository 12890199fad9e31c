//! How a request comes to be.

use merge_queue_model::{Branch, Entry, Lanes, Mode, Summary, Terms, ids};
use stagehost_sdk::{Code, Result, Status, state};

use crate::endings::FAILURE_REASON;
use crate::messages::Start;
use crate::queue::Priority;
use crate::records::{self, Record};
use crate::{Context, Payload, WireChange, WireStrategy, history, index, send, settings};

pub struct Submission {
    pub uris: Vec<String>,
    pub strategy: WireStrategy,
    pub priority: Priority,
    pub targets: Vec<String>,
    pub caller_roles: Vec<String>,
}

impl Submission {
    /// Returns why the submission is refused, if it asks to pass a freeze without the role for that.
    pub fn find_freeze_refusal(&self, cx: &Context) -> Result<Option<String>> {
        let is_refused = self.waits_for_freeze() && settings(cx)?.frozen(cx.now_ms).is_some();
        let reason = "the queue is frozen, and a hotfix during a freeze needs the role `operate`; \
                      use a token that has it, or queue the change with another priority";
        Ok(is_refused.then(|| reason.to_owned()))
    }

    fn waits_for_freeze(&self) -> bool {
        self.priority == Priority::Hotfix && !self.caller_roles.iter().any(|role| role == "operate")
    }
}

/// Why the queue takes no requests, if it takes none.
pub fn refusal() -> Result<Option<String>> {
    let Branch { mode, reason, .. } = records::branch()?;
    let reason = if reason.is_empty() { reason } else { format!(" ({reason})") };
    Ok((mode == Mode::Draining).then(|| {
        format!("the queue is draining{reason}; try again after `stagehost queue resume`")
    }))
}

pub fn check_open() -> std::result::Result<(), Status> {
    refusal()?.map_or(Ok(()), |refusal| Err(Status::new(Code::FailedPrecondition, refusal)))
}

/// Returns the request's id. With a `refusal`, it ends at once with that reason.
pub fn accept(cx: &mut Context, submission: Submission, refusal: Option<String>) -> Result<String> {
    let waits_for_freeze = submission.waits_for_freeze();
    let Submission { uris, strategy: land_strategy, priority, targets, .. } = submission;
    let terms = terms(cx, land_strategy, priority, &targets)?;
    let number = state::next_id("counter/request")?;
    let current = Entry {
        timestamp_ms: cx.now_ms,
        r#type: "status".into(),
        status: "accepted".into(),
        ..Entry::default()
    };
    let summary = Summary {
        number,
        uris,
        terms,
        received_at_ms: cx.now_ms,
        current,
        waits_for_freeze,
        ..Summary::default()
    };
    summary.save()?;
    index::add(&summary)?;

    history::status(cx, number, "accepted").log();
    let (id, change) = (ids::request(&cx.scope, number), Some(WireChange { uris: summary.uris }));
    let start = send::in_order(cx, Some(&id), |queue| {
        Payload::Start(Start { id: id.clone(), queue, change, land_strategy, priority, targets })
    });
    start.metadata.extend(refusal.map(|reason| (FAILURE_REASON.to_owned(), reason)));
    Ok(id)
}

/// With the queue's own strategy if none is named, and without targets if it has no use for them.
pub fn terms(
    cx: &Context,
    strategy: WireStrategy,
    priority: Priority,
    targets: &[String],
) -> Result<Terms> {
    let settings = settings(cx)?;
    Ok(Terms {
        strategy: crate::strategy(strategy, &settings).unwrap_or(settings.strategy),
        priority: match priority {
            Priority::High => merge_queue_model::Priority::High,
            Priority::Hotfix => merge_queue_model::Priority::Hotfix,
            _ => merge_queue_model::Priority::Normal,
        },
        targets: if settings.lanes == Lanes::Targets { targets.to_vec() } else { Vec::new() },
    })
}

pub fn wire_priority(priority: merge_queue_model::Priority) -> Priority {
    match priority {
        merge_queue_model::Priority::Normal => Priority::Normal,
        merge_queue_model::Priority::High => Priority::High,
        merge_queue_model::Priority::Hotfix => Priority::Hotfix,
    }
}
