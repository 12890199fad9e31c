//! Metrics, alert rules, JSON logs and traces.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::routing::post;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};

use super::{get_as, post_as};
use crate::support::*;

const ALERTS: &str = include_str!("../../../../../packaging/alerts.yml");
const SECRET: &str = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5MDE=";

fn hook_bridge(address: impl std::fmt::Display) -> String {
    format!(
        "[bridges.hooks]\npipeline = 'merge-queue'\nsend = ['hook']\nurl = 'http://{address}/hooks'\nsecret_env = 'SECRET'\n"
    )
}

#[tokio::test]
async fn metrics_count_what_happened_and_their_labels_do_not_grow() {
    let (probe, mut daemon) = (Probe::new(), Daemon::stopped());
    let nobody = format!("127.0.0.1:{}", stagehost_testbed::free_port());
    daemon.configure(&format!(
        "log_format = 'json'\n{FAKE}{}{}",
        probe.config(),
        hook_bridge(nobody)
    ));
    daemon.env = vec![("SECRET", SECRET.into())];
    daemon.run().await;
    let mut series = Vec::new();
    for round in 1..=2 {
        daemon.scope = "q".to_owned();
        daemon.lands(&daemon.land(&format!("change-{round}")).await).await;
        daemon.scope = format!("scope-{round}");
        daemon
            .publish(&format!("probe work partition-{round}"), json!({ "reject_in": "first" }))
            .await;
        post_as(&daemon, &daemon.token(), &format!("no.Such/Method{round}"), "{}").await;
        get_as(&daemon, "wrong", "metrics").await;
        daemon.quiet().await;
        let text = get_as(&daemon, &daemon.token(), "metrics").await.1;
        for line in [
            format!(r#"stagehost_dead_letters{{pipeline="probe",stage="first"}} {round}"#),
            format!(
                r#"stagehost_deliveries_total{{pipeline="probe",stage="first",outcome="rejected"}} {round}"#
            ),
            format!(
                r#"stagehost_stage_counts_total{{pipeline="merge-queue",stage="log",name="landed"}} {round}"#
            ),
            format!(r#"stagehost_calls_total{{method="Land",code="ok"}} {round}"#),
            format!(r#"stagehost_turned_away_total{{code="unauthenticated"}} {round}"#),
            format!(r#"stagehost_outbox_messages{{bridge="hooks"}} {}"#, 2 * round),
        ] {
            assert_has(&text, &line);
        }
        for name in ALERTS
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("stagehost_"))
        {
            assert_has(&text, &format!("\n{name}"));
        }
        series.push(BTreeSet::from_iter(
            text.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0.to_owned())),
        ));
    }
    assert_eq!(series[0], series[1]);

    let lines: Vec<Value> = daemon.log().lines().map(|line| line.parse().unwrap()).collect();
    let logged = lines.iter().find(|line| line["message"] == "a message is dead-lettered").unwrap();
    assert_eq!(
        (&logged["level"], &logged["stage"], &logged["scope"]),
        (&json!("ERROR"), &json!("first"), &json!("scope-1"))
    );
}

#[test]
fn the_manual_says_what_to_do_about_each_alert() {
    let names: Vec<_> =
        ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(names.len() > 5);
    names.iter().for_each(|name| {
        assert_has(include_str!("../../../../../docs/operations.md"), &format!("| `{name}` |"))
    });
}

#[tokio::test]
async fn each_request_has_one_trace_through_every_stage_and_bridge() {
    let (spans, hooks) =
        (Arc::new(Mutex::new(Vec::<Span>::new())), Arc::new(Mutex::new(Vec::new())));
    let (collected, received) = (spans.clone(), hooks.clone());
    let collect = async move |body: Bytes| {
        let scopes = ExportTraceServiceRequest::decode(body)
            .unwrap()
            .resource_spans
            .into_iter()
            .flat_map(|own| own.scope_spans);
        collected.lock().unwrap().extend(scopes.flat_map(|own| own.spans));
    };
    let receive = async move |headers: HeaderMap| {
        received.lock().unwrap().push(headers["traceparent"].to_str().unwrap().to_owned())
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let router =
        axum::Router::new().route("/v1/traces", post(collect)).route("/hooks", post(receive));
    tokio::spawn(axum::serve(listener, router).into_future());

    let mut daemon = Daemon::stopped();
    let inbound = "[bridges.in]\npipeline = 'merge-queue'\nreceive = ['hook']\nscope = 'q'\nsecret_env = 'SECRET'\nsignature_header = 'x-signature'\n";
    daemon
        .configure(&format!("otlp = 'http://{address}'\n{FAKE}{}{inbound}", hook_bridge(address)));
    daemon.env = vec![("SECRET", SECRET.into()), ("OTEL_BSP_SCHEDULE_DELAY", "50".into())];
    daemon.run().await;

    // One wake-up of the scheduler then acts for all three.
    daemon.pause("speculate").await;
    let (bearer, parent) = (format!("Bearer {}", daemon.token()), |number: u8| {
        format!("00-{}-{:016x}-01", hex::encode([number; 16]), 1)
    });
    for number in 1..=3 {
        let request = json!({ "queue": "q", "change": { "uris": [format!("change-{number}")] } });
        let headers = [("authorization", &*bearer), ("traceparent", &parent(number))];
        super::post(&daemon, "uber.submitqueue.gateway.SubmitQueueGateway/Land", &headers, request)
            .await;
    }
    daemon.shows("q/3", "batched").await;
    daemon.resume("speculate").await;
    daemon.lands("q/3").await;

    let body = json!({ "id": "1", "source": "outside", "type": "note" }).to_string();
    let signed = hmac::Mac::chain_update(
        <hmac::Hmac<sha2::Sha256> as hmac::KeyInit>::new_from_slice(SECRET.as_bytes()).unwrap(),
        &body,
    );
    let signature = hex::encode(hmac::Mac::finalize(signed).into_bytes());
    assert_eq!(
        super::post(
            &daemon,
            "webhooks/in",
            &[("x-signature", &signature), ("traceparent", &parent(4))],
            body
        )
        .await
        .0,
        204
    );

    let each_request = [
        "Land",
        "start",
        "validate",
        "runway-check",
        "batch",
        "build",
        "runway-compose",
        "buildsignal",
        "log",
        "hook",
        "send hooks",
    ];
    for (number, steps) in [
        (1, &each_request[..]),
        (2, &each_request),
        (3, &each_request),
        (4, &["receive in", "hook", "send hooks"]),
    ] {
        let trace = || {
            Vec::from_iter(
                spans.lock().unwrap().iter().filter(|own| own.trace_id == [number; 16]).cloned(),
            )
        };
        until(&format!("trace {number}"), async || {
            steps.iter().all(|name| trace().iter().any(|own| own.name == *name))
        })
        .await;
        for span in trace().iter().filter(|own| own.name == "log") {
            assert_has(&format!("{:?}", span.attributes), &format!("\"q/{number}\""));
        }
        until("its webhook", async || {
            hooks.lock().unwrap().iter().any(|own| own.starts_with(&parent(number)[..35]))
        })
        .await;
    }
    let has_landing = async || {
        ["speculate", "land", "runway-merge", "conclude"]
            .iter()
            .all(|name| spans.lock().unwrap().iter().any(|own| own.name == *name))
    };
    until("the landing's spans", has_landing).await;
}
