//! The gateway's methods, over gRPC and as JSON.

use prost::Message;
use serde_json::{Value, json};
use stagehost_api::Client;
use stagehost_api::gateway::*;
use tonic::Code;

use crate::support::*;

fn everything(queue: &str) -> ListRequest {
    ListRequest { queue: queue.into(), received_before_ms: i64::MAX, ..Default::default() }
}

fn detail<T: Message + Default>(status: &tonic::Status) -> T {
    T::decode(&tonic_types::Status::decode(status.details()).unwrap().details[0].value[..]).unwrap()
}

#[tokio::test]
async fn s01_ping() {
    let daemon = Daemon::start(FAKE).await;
    for (message, answer) in [("", "pong!"), ("hi", "echo: hi")] {
        let pong = daemon
            .client
            .gateway()
            .ping(PingRequest { message: message.into() })
            .await
            .unwrap()
            .into_inner();
        assert_eq!((&*pong.message, &*pong.service_name), (answer, "gateway"));
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!(pong.timestamp.unsigned_abs().abs_diff(now) < 600 && !pong.hostname.is_empty());
    }
}

#[tokio::test]
async fn s02_each_queue_counts_its_own_requests() {
    let daemon = Daemon::start(
        "[queues.r]\nfake = true\n[queues.q]\nfake = true\n[queues.'a/b']\nfake = true",
    )
    .await;
    for (queue, uri, sqid) in [
        ("q", "a", "q/1"),
        ("q", "b", "q/2"),
        ("r", "a", "r/1"),
        ("r", "b", "r/2"),
        ("a/b", "a", "a/b/1"),
    ] {
        assert_eq!(daemon.try_land(queue, &[uri], 0).await.unwrap(), sqid);
        assert_eq!(daemon.summary(sqid).await.change_uris, [uri]);
    }
    daemon.lands("a/b/1").await;
    let queues = daemon
        .client
        .gateway()
        .list_queues(ListQueuesRequest {})
        .await
        .unwrap()
        .into_inner()
        .queues;
    assert_eq!(queues.iter().map(|queue| &queue.name).collect::<Vec<_>>(), ["a/b", "q", "r"]);
}

#[tokio::test]
async fn s03_a_bad_land_is_refused_and_leaves_nothing() {
    let daemon = Daemon::start(FAKE).await;
    let (long, many) = ("x".repeat(256), (0..101).map(|n| n.to_string()).collect::<Vec<_>>());
    let many: Vec<&str> = many.iter().map(String::as_str).collect();
    for (queue, uris, strategy, cause) in [
        ("", &["a"][..], 0, "`queue` must not be empty"),
        ("nope", &["a"], 0, "use one of: q"),
        (&long[..236], &["a"], 0, "the limit is 235"),
        ("q", &[], 0, "1 to 100 URIs"),
        ("q", &many, 0, "1 to 100 URIs"),
        ("q", &[""], 0, "must not be empty"),
        ("q", &[&long], 0, "the limit is 255"),
        ("q", &["a", "b", "a"], 0, "given twice"),
        ("q", &["a"], 9, "`strategy` must be"),
    ] {
        let status = daemon.try_land(queue, uris, strategy).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_has(status.message(), cause);
    }
    let unknown = daemon.try_land("nope", &["a"], 0).await.unwrap_err();
    assert_eq!(detail::<UnrecognizedQueueError>(&unknown).queue, "nope");
    assert_eq!(
        daemon.client.gateway().list(everything("q")).await.unwrap().into_inner().requests,
        []
    );
    assert_eq!(daemon.land(&long[..255]).await, "q/1");
}

#[tokio::test]
async fn s04_unknown_requests_are_not_found() {
    let daemon = Daemon::start(&format!("{FAKE}[queues.r]\nfake = true")).await;
    daemon.land("a").await;
    let mut gateway = daemon.client.gateway();
    for (sqid, queue, code) in [
        ("q/999", "q", Code::NotFound),
        ("q/01", "q", Code::NotFound),
        ("q/1", "r", Code::NotFound),
        ("q/1", "unconfigured", Code::NotFound),
        ("", "q", Code::InvalidArgument),
    ] {
        let (id, queue) = (|| sqid.to_owned(), || queue.to_owned());
        let refusals = [
            gateway
                .get_request_summary_by_id(GetRequestSummaryByIdRequest {
                    sqid: id(),
                    queue: queue(),
                })
                .await
                .unwrap_err(),
            gateway
                .get_request_history_by_id(GetRequestHistoryByIdRequest {
                    sqid: id(),
                    queue: queue(),
                })
                .await
                .unwrap_err(),
            gateway
                .cancel(CancelRequest { sqid: id(), queue: queue(), reason: String::new() })
                .await
                .unwrap_err(),
        ];
        for status in refusals {
            assert_eq!(status.code(), code);
            assert!(code != Code::NotFound || detail::<RequestNotFoundError>(&status).sqid == sqid);
        }
    }
}

#[tokio::test]
async fn s05_list_pages_newest_first() {
    let daemon = Daemon::start(FAKE).await;
    daemon.land_each(["a", "b", "c", "d", "e"]).await;
    let list = async |request| {
        daemon.client.gateway().list(request).await.map(tonic::Response::into_inner)
    };
    let mut request = ListRequest { page_size: 2, ..everything("q") };
    for expected in [&["q/5", "q/4"][..], &["q/3", "q/2"], &["q/1"]] {
        let page = list(request.clone()).await.unwrap();
        assert_eq!(page.requests.iter().map(|row| &row.sqid).collect::<Vec<_>>(), expected);
        assert_eq!(page.next_page_token.is_empty(), expected.len() == 1);
        request.page_token = page.next_page_token;
    }
    assert_eq!(
        list(ListRequest { page_size: 5, ..everything("q") }).await.unwrap().next_page_token,
        ""
    );

    let at = daemon.summary("q/3").await.received_at_ms;
    let within = |from, before| ListRequest {
        received_at_or_after_ms: from,
        received_before_ms: before,
        ..everything("q")
    };
    for (range, has_third) in [
        (within(at, at + 1), true),
        (within(i64::MIN, at), false),
        (within(at + 1, i64::MAX), false),
    ] {
        assert_eq!(
            list(range).await.unwrap().requests.iter().any(|row| row.sqid == "q/3"),
            has_third
        );
    }
    let page_token = list(request).await.unwrap().next_page_token;
    for bad in [
        ListRequest { page_token, ..within(1, i64::MAX) },
        ListRequest { page_token: "nonsense".into(), ..everything("q") },
        ListRequest { page_size: 201, ..everything("q") },
        within(7, 7),
        everything("nope"),
    ] {
        assert_eq!(list(bad).await.unwrap_err().code(), Code::InvalidArgument);
    }
}

#[tokio::test]
async fn s06_lookups_by_uri_are_ordered_and_bounded() {
    let daemon = Daemon::start(FAKE).await;
    let mut gateway = daemon.client.gateway();
    let summaries =
        GetRequestSummaryByChangeUriRequest { change_uri: "a".into(), queue: "q".into() };
    let histories =
        GetRequestHistoryByChangeUriRequest { change_uri: "a".into(), queue: "q".into() };
    let missing = gateway.get_request_summary_by_change_uri(summaries.clone()).await.unwrap_err();
    assert_eq!(detail::<RequestNotFoundError>(&missing).change_uri, "a");

    daemon.land_each(["a", "a"]).await;
    let found = gateway
        .get_request_summary_by_change_uri(summaries.clone())
        .await
        .unwrap()
        .into_inner()
        .requests;
    assert_eq!(found.iter().map(|row| &row.sqid).collect::<Vec<_>>(), ["q/2", "q/1"]);
    let found = gateway
        .get_request_history_by_change_uri(histories.clone())
        .await
        .unwrap()
        .into_inner()
        .histories;
    assert_eq!(found.iter().map(|row| &row.sqid).collect::<Vec<_>>(), ["q/1", "q/2"]);

    // At once, so that many share a millisecond and their ids decide the order.
    futures::future::join_all((2..100).map(|_| daemon.land("a"))).await;
    let found = gateway
        .get_request_summary_by_change_uri(summaries.clone())
        .await
        .unwrap()
        .into_inner()
        .requests;
    let listed = gateway
        .list(ListRequest { page_size: 200, ..everything("q") })
        .await
        .unwrap()
        .into_inner()
        .requests;
    for rows in [found, listed] {
        assert!(
            rows.len() == 100
                && rows.iter().rev().is_sorted_by_key(|row| (row.received_at_ms, &row.sqid))
        );
    }
    daemon.land("a").await;
    assert_eq!(
        gateway.get_request_summary_by_change_uri(summaries).await.unwrap_err().code(),
        Code::ResourceExhausted
    );
    assert_eq!(
        gateway.get_request_history_by_change_uri(histories).await.unwrap_err().code(),
        Code::ResourceExhausted
    );
}

#[tokio::test]
async fn s07_late_entries_do_not_move_a_landed_summary() {
    let daemon = Daemon::start(FAKE).await;
    let a = daemon.land("a").await;
    let later = daemon.lands(&a).await.received_at_ms + 3_600_000;
    for (kind, name) in [("status", "speculating"), ("event", "building")] {
        let entry = json!({ "request_id": a, "queue": "q", "timestamp_ms": later, "type": kind, kind: name });
        daemon.publish("merge-queue log q/1", entry).await;
    }
    daemon.quiet().await;
    assert!(
        daemon.story(&a).await.ends_with(&["landed", "speculating", "building"].map(String::from))
    );
    assert_eq!(daemon.status(&a).await, "landed");
}

#[tokio::test]
async fn s08_an_entry_without_a_type_is_a_status() {
    let mut daemon = Daemon::start(FAKE).await;
    daemon.pause("validate").await;
    let a = daemon.land("a").await;
    let later = daemon.summary(&a).await.received_at_ms + 3_600_000;
    let entry = json!({ "request_id": a, "queue": "q", "timestamp_ms": later, "status": "reviewing", "novel": 1 });
    daemon.inject("merge-queue log q/1", &format!("'{entry}'")).await;
    daemon.quiet().await;
    assert_eq!(daemon.history(&a).await.pop().unwrap().r#type, "status");
    assert_eq!(daemon.status(&a).await, "reviewing");
}

#[tokio::test]
async fn methods_answer_as_json_on_the_same_port() {
    let daemon = Daemon::start(FAKE).await;
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let call = async |method: &str, token: &str, body: &'static str| {
        let url = format!(
            "http://{}/uber.submitqueue.gateway.SubmitQueueGateway/{method}",
            daemon.address()
        );
        let reply = http
            .post(url)
            .bearer_auth(token)
            .header("content-type", "application/json")
            .body(body)
            .send()
            .await
            .unwrap();
        (reply.status().as_u16(), reply.json::<Value>().await.unwrap())
    };
    let token = daemon.token();
    let land = r#"{"queue":"q","change":{"uris":["a"]},"strategy":"SQUASH_REBASE"}"#;
    assert_eq!(call("Land", &token, land).await, (200, json!({ "sqid": "q/1" })));
    let (_, found) = call(
        "GetRequestSummaryByChangeURI",
        &token,
        "\u{feff}{\"change_uri\":\"a\",\r\n\"queue\":\"q\"}",
    )
    .await;
    assert_eq!(found["requests"][0]["changeUris"], json!(["a"]));
    assert_eq!(call("ListQueues", &token, "").await, (200, json!({ "queues": [{ "name": "q" }] })));

    for (method, token, body, status, code, cause) in [
        ("Land", "wrong", land, 401, "unauthenticated", "stagehost token"),
        ("Lend", &token, land, 501, "unimplemented", "did you mean"),
        ("Land", &token, r#"{"queue":"q","stratgy":1}"#, 400, "invalid_argument", "stratgy"),
        ("Land", &token, r#"{"queue":"q","strategy":"SQUASH"}"#, 400, "invalid_argument", "SQUASH"),
        ("Land", &token, "{", 400, "invalid_argument", "EOF"),
        ("Cancel", &token, r#"{"queue":"q","sqid":"q/9"}"#, 404, "not_found", "q/9"),
    ] {
        let (answered, error) = call(method, token, body).await;
        assert_eq!((answered, error["code"].as_str().unwrap()), (status, code));
        assert_has(error["message"].as_str().unwrap(), cause);
    }
    assert_eq!(
        http.get(format!("http://{}/readyz", daemon.address())).send().await.unwrap().status(),
        200
    );
}

#[tokio::test]
async fn grpc_wants_the_token_and_offers_reflection() {
    use tonic_reflection::pb::v1::ServerReflectionRequest;
    use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
    use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;

    let daemon = Daemon::start(FAKE).await;
    let stranger = Client::new(&daemon.address(), "guess").unwrap();
    assert_eq!(
        stranger.gateway().ping(PingRequest::default()).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    assert_eq!(
        stranger
            .admin()
            .list_stages(stagehost_api::admin::ListStagesRequest::default())
            .await
            .unwrap_err()
            .code(),
        Code::Unauthenticated
    );

    let channel = tonic::transport::Endpoint::new(format!("http://{}", daemon.address()))
        .unwrap()
        .connect_lazy();
    let ask = async |question, token: &str| {
        let question =
            ServerReflectionRequest { host: String::new(), message_request: Some(question) };
        let mut request = tonic::Request::new(futures::stream::iter([question]));
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        let mut answers = ServerReflectionClient::new(channel.clone())
            .server_reflection_info(request)
            .await?
            .into_inner();
        tonic::Result::<_>::Ok(format!("{:?}", answers.message().await?))
    };
    let service = "uber.submitqueue.gateway.SubmitQueueGateway";
    assert_has(
        &ask(MessageRequest::ListServices(String::new()), &daemon.token()).await.unwrap(),
        service,
    );
    assert_has(
        &ask(MessageRequest::FileContainingSymbol(service.into()), &daemon.token()).await.unwrap(),
        "FileDescriptorResponse",
    );
    assert_eq!(
        ask(MessageRequest::ListServices(String::new()), "guess").await.unwrap_err().code(),
        Code::Unauthenticated
    );
}
