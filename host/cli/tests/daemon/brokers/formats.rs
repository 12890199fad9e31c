//! What the brokers' own tools see, and what they can put in.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use stagehost_testbed::{BrokerKind, Kind};

use super::{broker, receiving, relay, sending, tool};
use crate::support::*;

/// `Hop { number: 1, data: "x" }`.
const BINARY_HOP: &[u8] = b"\x08\x01\x12\x01x";

fn parsed(bytes: Option<Vec<u8>>) -> Value {
    serde_json::from_slice(&bytes.unwrap()).unwrap()
}

#[tokio::test]
async fn a_plain_brpop_gets_each_encoding() {
    let Some(redis) = broker(BrokerKind::Redis).await else { return };
    let list = |name: &str| {
        let keys = format!(
            "url = {:?}\nca = {:?}\nlist = '{name}'\nencoding = '{name}'",
            redis.tls_url(),
            redis.ca()
        );
        sending(&keys).replace(".out]", &format!(".{name}]"))
    };
    let daemon = Daemon::relaying(&["json", "protobuf", "envelope"].map(list).concat()).await;
    daemon.emit("p", 2, "x").await;
    let pop = async |list: &str| {
        let printed = tool(&redis, &format!("redis-cli BRPOP {list} 300"), b"").await;
        printed.map(|printed| printed[list.len() + 1..].to_vec())
    };
    for number in [1, 2] {
        assert_eq!(parsed(pop("json").await), json!({ "number": number, "data": "x" }));
    }
    assert_eq!(pop("protobuf").await.unwrap(), BINARY_HOP);
    let envelope = parsed(pop("envelope").await);
    let (id, time) =
        (envelope["message_id"].as_str().unwrap(), envelope["timestamp"].as_str().unwrap());
    assert!(id.len() == 32 && humantime::parse_rfc3339(time).is_ok());
    let offset = &envelope["headers"]["stagehost-offset"];
    let headers = json!({
        "retry_count": 0, "stagehost-topic": "second", "stagehost-scope": "q", "stagehost-partition": "p", "stagehost-offset": offset,
    });
    let expected = json!({
        "message_id": id, "correlation_id": id, "message_type": "Hop", "version": "1.0", "timestamp": time,
        "headers": headers, "payload": { "number": 1, "data": "x" },
    });
    assert_eq!(envelope, expected);
}

#[tokio::test]
async fn a_plain_lpush_gets_in_and_what_is_undecodable_keeps_its_bytes() {
    let Some(redis) = broker(BrokerKind::Redis).await else { return };
    let keys = format!(
        "url = {:?}\nlist = 'l'\nencoding = 'json'\nscope = 'shop'\npartition_field = 'data'",
        redis.url()
    );
    let daemon = Daemon::relaying(&receiving("third", &keys)).await;
    let large = [br#"{"data":"p","more":[] "#, &vec![b'x'; 5 << 20][..]].concat();
    let bad: [&[u8]; 5] =
        [b"\xff\x00\xfe", b"", br#"{"number":"many"}"#, br#"{"number":3}"#, &large];
    let good: [&[u8]; 2] = [
        br#"{"number":1,"data":"a","new":true}"#,
        b"\xef\xbb\xbf{\"number\":2,\"data\":\"b\"}\r\n",
    ];
    for body in good[..1].iter().chain(&bad).chain(&good[1..]) {
        tool(&redis, "redis-cli -x LPUSH l", body).await.unwrap();
    }
    daemon.received(7).await;
    let stored = daemon.messages("relay", "third").await;
    let stored: Vec<_> =
        stored.iter().map(|own| [&*own.scope, &own.partition, &own.payload]).collect();
    assert_eq!(
        stored,
        [["shop", "a", r#"{"number":1,"data":"a"}"#], ["shop", "b", r#"{"number":2,"data":"b"}"#]]
    );

    let letters = daemon.payloads("relay", "third_dlq").await;
    let bytes: Vec<_> = letters
        .iter()
        .map(|own| BASE64_STANDARD.decode(own["base64"].as_str().unwrap()).unwrap())
        .collect();
    assert!(bytes[..4] == bad[..4] && bytes[4..].concat() == large);
    let reasons = daemon.dead_letters().await;
    assert_eq!(reasons[3]["reason"], "it has no `data`");
    assert_has(
        reasons[6]["reason"].as_str().unwrap(),
        "(part 3 of 3) it is not valid JSON for chain.Hop",
    );
    until("the lists to empty", async || {
        tool(&redis, "redis-cli DBSIZE", b"").await.unwrap() == b"0"
    })
    .await;
}

#[tokio::test]
async fn envelopes_name_their_topic_and_a_repeated_id_takes_effect_once() {
    let Some(redis) = broker(BrokerKind::Redis).await else { return };
    let (automation, url) = (Automation::new(), redis.url());
    let topics = "receive = ['event.created', 'inquiry.responded']";
    let mut daemon = automation.daemon(&format!(
        "[bridges.in]\npipeline = 'automation'\n{topics}\nurl = {url:?}\nlist = 'l'\nencoding = 'envelope'"
    ));
    daemon.run().await;
    let long = "long".repeat(100);
    for (id, kind) in [
        (json!("a"), "EventCreated"),
        (json!(long), "EventCreated"),
        (json!(null), "EventCreated"),
        (json!("b"), "RuleCreated"),
    ] {
        let envelope = json!({ "message_id": id, "message_type": kind, "headers": { "trace_id": "t", "retry_count": 2 }, "payload": {} });
        for _ in 0..2 {
            tool(&redis, "redis-cli -x LPUSH l", envelope.to_string().as_bytes()).await.unwrap();
        }
    }
    daemon.received(8).await;
    // Without an id, nothing tells a repeat from a new message.
    assert_eq!(daemon.state("seen/").await, ["seen/event.created=4"]);
    let first = daemon.messages("automation", "event.created").await.remove(0);
    assert_eq!(json!(first.metadata), json!({ "trace_id": "t", "retry_count": "2" }));
    assert_eq!(
        daemon.dead_letters().await[0]["reason"],
        "it is for `RuleCreated`, which is no topic that the bridge receives"
    );
}

#[tokio::test]
async fn streams_work_with_xadd_and_xrange() {
    let Some(redis) = broker(BrokerKind::Redis).await else { return };
    tool(&redis, "redis-cli -x XADD in * body", BINARY_HOP).await.unwrap();
    let keys =
        |stream| format!("url = {:?}\nstream = '{stream}'\nencoding = 'protobuf'", redis.url());
    let daemon =
        Daemon::relaying(&(receiving("fourth", &keys("in")) + &sending(&keys("out")))).await;
    for _ in 0..2 {
        tool(&redis, "redis-cli -x XADD in * id same stagehost-scope far body", b"\x08\x02")
            .await
            .unwrap();
    }
    daemon.received(3).await;
    assert_eq!(daemon.state("count/").await, ["count/1=1", "count/2=1"]);
    assert_eq!(daemon.messages("relay", "fourth").await[1].scope, "far");

    daemon.emit("p", 1, "x").await;
    daemon.sent().await;
    let entry = parsed(tool(&redis, "redis-cli --json XRANGE out - +", b"").await);
    let fields: Vec<_> =
        entry[0][1].as_array().unwrap().iter().map(|own| own.as_str().unwrap()).collect();
    assert_eq!(
        (fields[0], fields[1].as_bytes(), fields[2], fields[3].len()),
        ("body", BINARY_HOP, "id", 32)
    );
    assert_eq!(
        fields[6..],
        ["stagehost-partition", "p", "stagehost-scope", "q", "stagehost-topic", "second"]
    );
}

#[tokio::test]
async fn rabbitmq_works_with_its_tools() {
    let Some(rabbit) = broker(BrokerKind::RabbitMq).await else { return };
    let server = format!("url = {:?}\nca = {:?}\n", rabbit.tls_url(), rabbit.ca());
    let inbound = receiving(
        "third', 'fourth",
        &format!("{server}exchange = 'up'\nqueue = 'in'\nbindings = ['#']"),
    );
    let outbound =
        |keys| relay() + &inbound + &sending(&format!("{server}exchange = 'down'\n{keys}"));
    let mut daemon = Daemon::stopped();
    daemon.configure(&outbound(""));
    daemon.run_relay().await;

    // With no queue bound, the message is returned and kept.
    daemon.emit("p", 1, "x").await;
    let returned =
        daemon.bridge_when("out", |own| own.refusals > 0 && !own.trouble.is_empty()).await;
    assert_eq!(
        (returned.pending, &*returned.trouble),
        (1, "no queue is bound to \"down\" for `second`; bind one")
    );
    daemon.configure(&outbound("queue = 'out'"));
    daemon.ok("reload").await;
    daemon.sent().await;
    assert_eq!(
        parsed(tool(&rabbit, "amqp-get -q out", b"").await),
        json!({ "number": 1, "data": "x" })
    );

    tool(&rabbit, "amqp-delete-queue -q out", b"").await.unwrap();
    daemon.emit("p", 1, "again").await;
    daemon.sent().await;
    assert_eq!(parsed(tool(&rabbit, "amqp-get -q out", b"").await)["data"], "again");

    until("the queue", async || {
        rabbit.tool("amqp-declare-queue", &["-d", "-q", "in"], b"").await.unwrap().is_some()
    })
    .await;
    for (key, body) in [
        ("fourth", r#"{"number":4}"#),
        ("third", r#"{"number":3}"#),
        ("other", "{}"),
        ("third", "{"),
        ("third", r#"{"Number":1}"#),
        ("third", r#"{"message_id":"m","data":"x","payload":{}}"#),
    ] {
        tool(&rabbit, &format!("amqp-publish -p -e up -r {key}"), body.as_bytes()).await;
    }
    daemon.received(6).await;
    assert_eq!(daemon.state("count/").await, ["count/4=1"]);
    assert_eq!(daemon.payloads("relay", "third").await, [json!({ "number": 3 })]);
    let letters = daemon.dead_letters().await;
    assert_has(letters[2]["reason"].as_str().unwrap(), "none of its fields is one of chain.Hop");
    assert_has(letters[3]["reason"].as_str().unwrap(), "it looks like an envelope");
    daemon.send_sigterm();
    assert!(daemon.exited().await.success());
    assert_eq!(tool(&rabbit, "amqp-get -q in", b"").await, None);
}

#[tokio::test]
async fn order_holds_as_hosts_come_and_go() {
    let Some((mut cluster, redis)) =
        Cluster::on(Kind::MariaDb).await.zip(broker(BrokerKind::Redis).await)
    else {
        return;
    };
    let keys =
        format!("url = {:?}\nlist = 'l'\nencoding = 'json'\nscope_field = 'data'", redis.url());
    let config = format!("{LONG_LEASE}{}{}", relay(), receiving("third", &keys));
    cluster.add(&config).run_relay().await;
    let (is_over, mut count) = (std::cell::Cell::new(false), 0);
    let push = async {
        while !is_over.get() {
            let items = (count..count + 40).map(|number| {
                json!({ "number": number + 1, "data": format!("s{}", number % 8) }).to_string()
            });
            tool(&redis, &format!("redis-cli LPUSH l {}", Vec::from_iter(items).join(" ")), b"")
                .await
                .unwrap();
            count += 40;
        }
    };
    let roll = async {
        for _ in 0..2 {
            cluster.add(&config).run_relay().await;
            cluster.balanced("relay", 2).await;
            cluster.hosts[0].send_sigterm();
            assert!(cluster.hosts.remove(0).exited().await.success());
        }
        is_over.set(true);
    };
    tokio::join!(push, roll);
    let (daemon, all) = (&cluster.hosts[0], "SELECT payload FROM messages ORDER BY scope, seq");
    until("the lists to empty", async || {
        tool(&redis, "redis-cli DBSIZE", b"").await.unwrap() == b"0"
    })
    .await;
    until("the inboxes to empty", async || daemon.sql("SELECT seq FROM inbox").await.is_empty())
        .await;
    let numbers = daemon
        .sql(all)
        .await
        .into_iter()
        .map(|own| own.parse::<Value>().unwrap()["number"].as_u64().unwrap());
    // With no ids, a repeat would show too.
    assert!(numbers.eq((1..=8).flat_map(|first| (first..=count).step_by(8))));
}
