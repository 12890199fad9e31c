//! The `MergeQueue` service. Each call is one transaction in its queue's scope.

mod explain;
mod requests;

use merge_queue_common::queue::{
    self, Ending, ExplainRequest, ExplainResponse, ListEndingsRequest, ListEndingsResponse,
    ListRequestsRequest, ListRequestsResponse, RetryRequest, RetryResponse, SetModeRequest,
    SetModeResponse,
};
use merge_queue_common::records::{self, Record};
use merge_queue_common::service::{
    LONGEST_REASON, Reply, check_configured, check_text, invalid, reply,
};
use merge_queue_common::{Context, DONE, send};
use merge_queue_model::{Batch, BatchState, Mode};
use stagehost_sdk::Call;

use self::generated::exports::contract::submitqueue::merge_queue::Guest;

merge_queue_common::service!("contract:submitqueue/merge-queue-service", Control);

stagehost_sdk::stage!(merge_queue_common::contract, consumes: [], publishes: ["speculate", "start", "log"], handle: |_: &mut Context, _, _| DONE);

const MOST_ENDINGS: u32 = 10_000;

struct Control;

impl Guest for Control {
    fn explain(call: Call, _: ExplainRequest) -> Reply<ExplainResponse> {
        reply(call, |cx| {
            check_configured(cx)?;
            Ok(explain::queue(cx)?)
        })
    }

    fn set_mode(
        call: Call,
        SetModeRequest { mode, reason, .. }: SetModeRequest,
    ) -> Reply<SetModeResponse> {
        reply(call, |cx| {
            check_configured(cx)?;
            if !reason.is_empty() {
                check_text("`reason`", &reason, LONGEST_REASON)?;
            }
            let mut branch = records::branch()?;
            let previous = wire_mode(branch.mode);
            branch.reason = reason;
            branch.mode = match mode {
                queue::Mode::Open => Mode::Open,
                queue::Mode::Paused => Mode::Paused,
                queue::Mode::Draining => Mode::Draining,
                queue::Mode::Unrecognized => {
                    return Err(invalid("`mode` must be OPEN, PAUSED or DRAINING"));
                }
            };
            branch.save()?;
            send::speculate(cx, None);
            Ok(SetModeResponse { previous })
        })
    }

    fn list_requests(call: Call, _: ListRequestsRequest) -> Reply<ListRequestsResponse> {
        reply(call, |cx| {
            check_configured(cx)?;
            Ok(requests::list(cx)?)
        })
    }

    fn retry(
        call: Call,
        RetryRequest { sqids, caller_roles, .. }: RetryRequest,
    ) -> Reply<RetryResponse> {
        reply(call, |cx| {
            check_configured(cx)?;
            Ok(RetryResponse { requests: requests::retry(cx, &sqids, &caller_roles)? })
        })
    }

    fn list_endings(
        call: Call,
        ListEndingsRequest { limit, .. }: ListEndingsRequest,
    ) -> Reply<ListEndingsResponse> {
        reply(call, |cx| {
            check_configured(cx)?;
            if !(1..=MOST_ENDINGS).contains(&limit) {
                return Err(invalid("`limit` must be from 1 to 10,000"));
            }
            let endings =
                records::latest_unqueued(limit as usize)?.into_iter().filter_map(ending).collect();
            Ok(ListEndingsResponse { endings, flaky: records::memory().rates.flake() })
        })
    }
}

fn ending(Batch { state, queued_at_ms, build_ms, lanes, .. }: Batch) -> Option<Ending> {
    (matches!(state, BatchState::Succeeded | BatchState::Failed) && queued_at_ms > 0).then(|| {
        Ending {
            queued_at_ms,
            has_landed: state == BatchState::Succeeded,
            build_ms: build_ms.map_or(0, |build_ms| build_ms.max(1)),
            is_in_every_lane: lanes.0.is_none(),
            lanes: lanes.0.unwrap_or_default(),
        }
    })
}

fn wire_mode(mode: Mode) -> queue::Mode {
    match mode {
        Mode::Open => queue::Mode::Open,
        Mode::Paused => queue::Mode::Paused,
        Mode::Draining => queue::Mode::Draining,
    }
}
