use std::sync::Arc;
use std::time::Duration;

use stagehost_brokers::redis::{List, Server, Stream};
use stagehost_brokers::{Receipt, Transport};
use stagehost_testbed::{BrokerKind, BrokerServer, PASSWORD};

use super::suite::{Pair, conform, parcel, refusal, take};

async fn start() -> Option<(BrokerServer, Server)> {
    let kind = BrokerKind::Redis;
    let redis = kind.is_installed("Redis").then(|| BrokerServer::start(kind))?.await.unwrap();
    let server = Server::new(&redis.tls_url(), Some(std::fs::read(redis.ca()).unwrap())).unwrap();
    Some((redis, server))
}

fn list(server: Server) -> List {
    List { server, key: "tasks".into(), taken_key: "taken".into() }
}

fn stream(server: &Server, consumer: Option<&str>) -> Stream {
    let reader = consumer.map(|name| ("group".into(), name.into()));
    Stream {
        server: server.clone(),
        key: "s".into(),
        field: "body".into(),
        reader,
        claim_after: Duration::from_secs(600),
    }
}

async fn cli(redis: &BrokerServer, line: &str) -> String {
    let printed = redis.tool("redis-cli", &line.split(' ').collect::<Vec<_>>(), b"").await;
    String::from_utf8(printed.unwrap().unwrap()).unwrap().trim().to_owned()
}

#[tokio::test]
async fn a_list_conforms_over_tls() {
    let Some((redis, server)) = start().await else { return };
    let list = Arc::new(list(server));
    conform(Pair {
        sender: list.clone(),
        receiver: list,
        carries_ids: false,
        carries_labels: false,
    })
    .await;
    assert_eq!(cli(&redis, "DBSIZE").await, "0");
}

#[tokio::test]
async fn a_stream_conforms_over_tls() {
    let Some((redis, server)) = start().await else { return };
    let (sender, receiver) =
        (Arc::new(stream(&server, None)), Arc::new(stream(&server, Some("one"))));
    conform(Pair { sender, receiver, carries_ids: true, carries_labels: true }).await;
    assert_eq!(cli(&redis, "XPENDING s group").await, "0");
}

#[tokio::test]
async fn a_wrong_password_an_unknown_authority_and_a_full_server_are_named() {
    let Some((redis, server)) = start().await else { return };
    let to = |url: String| list(Server::new(&url, None).unwrap());
    let wrong = refusal(to(redis.url().replace(PASSWORD, "wrong-one"))).await;
    assert!(wrong.to_lowercase().contains("password") && !wrong.contains("wrong-one"), "{wrong}");
    assert!(refusal(to(format!("redis://127.0.0.1:{}", redis.port))).await.contains("NOAUTH"));
    assert!(refusal(to(redis.tls_url())).await.contains("UnknownIssuer"));

    cli(&redis, "CONFIG SET maxmemory 1").await;
    for transport in [&list(server.clone()) as &dyn Transport, &stream(&server, None)] {
        let receipts = transport.connect().await.unwrap().submit(&[parcel(0, "x")]).await;
        assert!(
            matches!(&receipts[..], [Receipt::Away(why)] if why.0.contains("maxmemory")),
            "{receipts:?}"
        );
    }
}

#[tokio::test]
async fn a_shutdown_puts_items_back_where_a_plain_consumer_finds_them() {
    let Some((redis, server)) = start().await else { return };
    cli(&redis, "LPUSH tasks a b").await;
    let mut broker = list(server).connect().await.unwrap();
    assert_eq!(broker.receive().await.unwrap().len(), 2);
    cli(&redis, "LPUSH tasks c").await;
    broker.shut_down().await;
    assert_eq!(cli(&redis, "RPOP tasks 9").await, "a\nb\nc");
}

#[tokio::test]
async fn abandoned_entries_are_claimed_and_trimmed_ones_reported() {
    let Some((redis, server)) = start().await else { return };
    for entry in ["1-1 body trimmed", "2-1 body kept", "3-1 other field"] {
        cli(&redis, &format!("XADD s {entry}")).await;
    }
    assert_eq!(
        stream(&server, Some("gone")).connect().await.unwrap().receive().await.unwrap().len(),
        3
    );
    cli(&redis, "XTRIM s MAXLEN 2").await;
    let heir = Stream { claim_after: Duration::from_millis(500), ..stream(&server, Some("heir")) };
    let taken = take(&mut *heir.connect().await.unwrap(), 3).await;
    let seen =
        taken.iter().map(|own| (own.id.as_deref().unwrap(), &own.body[..], own.defect.as_deref()));
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [
            ("s/1-1", &b""[..], Some("the entry 1-1 was trimmed before it was read, and is lost")),
            ("s/2-1", b"kept", None),
            (
                "s/3-1",
                br#"{"other":"field"}"#,
                Some("the entry 3-1 has no field `body`; name the right one in `field`")
            ),
        ]
    );
}

#[tokio::test]
async fn nothing_counts_as_taken_that_a_transaction_did_not_add() {
    let Some((redis, server)) = start().await else { return };
    // One fails as the transaction is queued, and the other as it runs.
    for (command, words) in [("CONFIG SET maxmemory 1", "maxmemory"), ("SET s text", "wrong kind")]
    {
        let mut broker = stream(&server, None).connect().await.unwrap();
        cli(&redis, command).await;
        for receipt in broker.submit(&[parcel(0, "a"), parcel(1, "b")]).await {
            assert!(
                matches!(&receipt, Receipt::Away(away) if away.0.contains(words)),
                "{receipt:?}"
            );
        }
        cli(&redis, "CONFIG SET maxmemory 0").await;
    }
}

#[tokio::test]
async fn large_items_drain_from_a_full_server_a_few_at_a_time() {
    let Some((redis, server)) = start().await else { return };
    let (list, reader) = (list(server.clone()), stream(&server, Some("one")));
    let parcels: Vec<_> =
        (0..20).map(|number| parcel(number, vec![number as u8; 1 << 20])).collect();
    for transport in [&list as &dyn Transport, &reader] {
        transport.connect().await.unwrap().submit(&parcels).await;
    }
    cli(&redis, "CONFIG SET maxmemory 1").await;
    for transport in [&list as &dyn Transport, &reader] {
        let (mut broker, mut bodies) = (transport.connect().await.unwrap(), Vec::new());
        while bodies.len() < parcels.len() {
            let batch = broker.receive().await.unwrap();
            assert!(batch.len() <= 8);
            bodies.extend(batch.into_iter().map(|own| own.body));
            broker.acknowledge().await.unwrap();
        }
        assert!(bodies.iter().eq(parcels.iter().map(|own| &own.body)));
    }
}
