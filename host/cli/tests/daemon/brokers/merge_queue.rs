//! The merge queue's own topics, bridged.

use serde_json::{Value, json};
use stagehost_testbed::BrokerKind;

use super::sink::Sink;
use super::{SECRET, broker, tool};
use crate::support::*;

#[tokio::test]
async fn hook_events_leave_as_webhooks() {
    let (sink, mut daemon) = (Sink::start().await, Daemon::stopped());
    daemon.configure(&format!(
        "{FAKE}[bridges.out]\npipeline = 'merge-queue'\nsend = ['hook']\n{}",
        sink.keys()
    ));
    daemon.env = vec![("SECRET", SECRET.into())];
    daemon.run().await;
    let request = daemon.land("change").await;
    daemon.lands(&request).await;
    daemon.sent().await;
    let events = sink
        .posts()
        .into_iter()
        .map(|post| json!([post.body["type"], post.body["payload"]["request_id"]]));
    assert_eq!(
        Vec::from_iter(events),
        [json!(["request.received", request]), json!(["request.landed", request])]
    );
}

#[tokio::test]
async fn an_outside_merge_service_needs_the_opt_in() {
    let Some(redis) = broker(BrokerKind::Redis).await else { return };
    let server = format!("url = {:?}\nencoding = 'json'", redis.url());
    let bridges = |pipeline| {
        format!(
            "[bridges.out]\npipeline = 'merge-queue'\nsend = ['runway-merge']\ninstead_of = 'runway'\nlist = 'asks'\n{server}\n\
             [bridges.in]\npipeline = '{pipeline}'\nreceive = ['merge-signal']\nscope_field = 'queue_name'\nlist = 'answers'\n{server}\n"
        )
    };
    for pipeline in ["merge-queue", "runway"] {
        assert_has(
            &Daemon::refusal(&format!("{FAKE}{}", bridges(pipeline))).await,
            "set `allow_untested_merges = true` for `q`",
        );
    }
    let daemon =
        Daemon::start(&format!("{FAKE}allow_untested_merges = true\n{}", bridges("merge-queue")))
            .await;
    for change in ["first", "second"] {
        let request = daemon.land(change).await;
        let ask =
            eventually("a merge request", async || tool(&redis, "redis-cli RPOP asks", b"").await)
                .await;
        let ask: Value = serde_json::from_slice(&ask).unwrap();
        assert!(ask["tested"]["tree"].is_string());
        daemon.shows(&request, "landing").await;
        daemon.quiet().await;
        assert_eq!(daemon.status(&request).await, "landing", "the bundled Runway got it too");

        // Only what uber/submitqueue's own service would say.
        let steps = [json!({ "step_id": request, "outputs": [{ "id": "elsewhere" }] })];
        for queue in ["unknown", "q"] {
            let answer = json!({ "id": ask["id"], "queue_name": queue, "outcome": "SUCCEEDED", "steps": steps });
            tool(&redis, "redis-cli -x LPUSH answers", answer.to_string().as_bytes())
                .await
                .unwrap();
        }
        daemon.lands(&request).await;
    }
    assert_has(
        daemon.dead_letters().await[0]["reason"].as_str().unwrap(),
        "has no scope `unknown`",
    );
}
