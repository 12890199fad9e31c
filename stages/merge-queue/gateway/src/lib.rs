//! The gateway service. Each call is one transaction in its queue's scope.

mod read;
mod write;

use merge_queue_common::check_settings;
use merge_queue_common::contract::topics::Outgoing;
use merge_queue_common::service::{Reply, reply};
use stagehost_sdk::{Call, Status, settings};

use self::generated::contract::submitqueue::uber_submitqueue_gateway as api;
use self::generated::exports::contract::submitqueue::submit_queue_gateway::Guest;

merge_queue_common::service!("contract:submitqueue/submit-queue-gateway-service", Gateway);

stagehost_sdk::stage!(
    merge_queue_common::contract,
    consumes: ["order"],
    publishes: ["start", "cancel", "log"],
    handle: write::obey,
    check: |json| check_settings(json, |settings| settings.problems()),
);

struct Gateway;

impl Guest for Gateway {
    fn ping(
        call: Call,
        api::PingRequest { message }: api::PingRequest,
    ) -> Reply<api::PingResponse> {
        let message =
            if message.is_empty() { "pong!".to_owned() } else { format!("echo: {message}") };
        let (service_name, timestamp) = ("gateway".to_owned(), call.now_ms / 1000);
        Ok((
            api::PingResponse { message, service_name, timestamp, hostname: call.host },
            Vec::new(),
        ))
    }

    fn land(call: Call, request: api::LandRequest) -> Reply<api::LandResponse> {
        reply(call, |cx| Ok(api::LandResponse { sqid: write::land(cx, request)? }))
    }

    fn cancel(call: Call, request: api::CancelRequest) -> Result<Vec<Outgoing>, Status> {
        reply(call, |cx| write::cancel(cx, request)).map(|((), publishes)| publishes)
    }

    fn get_request_summary_by_id(
        call: Call,
        request: api::GetRequestSummaryByIdRequest,
    ) -> Reply<api::GetRequestSummaryByIdResponse> {
        reply(call, |cx| {
            let summary = read::by_id(cx, &request.sqid)?;
            Ok(api::GetRequestSummaryByIdResponse { request: Some(read::summary(cx, summary)) })
        })
    }

    fn get_request_summary_by_change_uri(
        call: Call,
        request: api::GetRequestSummaryByChangeUriRequest,
    ) -> Reply<api::GetRequestSummaryByChangeUriResponse> {
        reply(call, |cx| {
            let found = read::by_uri(cx, &request.change_uri)?.into_iter();
            let mut requests: Vec<_> = found.map(|summary| read::summary(cx, summary)).collect();
            requests.sort_by(|a, b| (b.received_at_ms, &b.sqid).cmp(&(a.received_at_ms, &a.sqid)));
            Ok(api::GetRequestSummaryByChangeUriResponse { requests })
        })
    }

    fn list(call: Call, request: api::ListRequest) -> Reply<api::ListResponse> {
        reply(call, |cx| read::list(cx, &request))
    }

    fn get_request_history_by_id(
        call: Call,
        request: api::GetRequestHistoryByIdRequest,
    ) -> Reply<api::GetRequestHistoryByIdResponse> {
        reply(call, |cx| {
            let events = read::history(cx, &read::by_id(cx, &request.sqid)?)?.events;
            Ok(api::GetRequestHistoryByIdResponse { events })
        })
    }

    fn get_request_history_by_change_uri(
        call: Call,
        request: api::GetRequestHistoryByChangeUriRequest,
    ) -> Reply<api::GetRequestHistoryByChangeUriResponse> {
        reply(call, |cx| {
            let found = read::by_uri(cx, &request.change_uri)?;
            let histories =
                found.iter().map(|summary| read::history(cx, summary)).collect::<Result<_, _>>()?;
            Ok(api::GetRequestHistoryByChangeUriResponse { histories })
        })
    }

    fn list_queues(_: Call) -> Reply<api::ListQueuesResponse> {
        let queues = settings::scopes().into_iter().map(|name| api::Queue { name }).collect();
        Ok((api::ListQueuesResponse { queues }, Vec::new()))
    }
}
