use std::collections::BTreeSet;
use std::sync::Arc;

use lapin::options::*;
use lapin::types::FieldTable;
use lapin::{BasicProperties, Connection, ExchangeKind};
use stagehost_brokers::amqp::{Amqp, Server};
use stagehost_brokers::{Receipt, Transport, label};
use stagehost_contract::ExchangeType;
use stagehost_testbed::{BrokerKind, BrokerServer, PASSWORD};

use super::suite::{Pair, conform, parcel, refusal};

/// The cases share a server, which is slow to start.
#[tokio::test]
async fn against_a_real_server() {
    if BrokerKind::RabbitMq.is_installed("RabbitMQ") {
        let rabbit = BrokerServer::start(BrokerKind::RabbitMq).await.unwrap();
        let server =
            Server::new(&rabbit.tls_url(), Some(std::fs::read_to_string(rabbit.ca()).unwrap()))
                .unwrap();
        conforms_over_tls(&server).await;
        each_refusal_has_its_receipt(&server).await;
        what_keeps_it_from_connecting_is_named(&rabbit, &server).await;
        our_matcher_agrees_with_it(&rabbit).await;
    }
}

fn amqp(server: &Server, name: &str) -> Amqp {
    Amqp {
        server: server.clone(),
        exchange: Some((name.into(), ExchangeType::Topic)),
        queue: Some(name.into()),
        bindings: vec!["order.*".into()],
        queue_type: None,
        declares: true,
        routing_key: None,
        consumer: None,
    }
}

async fn conforms_over_tls(server: &Server) {
    for kind in ["classic", "quorum"] {
        let sender = Amqp { queue_type: Some(kind.into()), ..amqp(server, kind) };
        let receiver = Arc::new(Amqp { consumer: Some(("tag".into(), 100)), ..sender.clone() });
        conform(Pair {
            sender: Arc::new(sender),
            receiver,
            carries_ids: true,
            carries_labels: true,
        })
        .await;
    }
}

async fn each_refusal_has_its_receipt(server: &Server) {
    let mut broker = amqp(server, "receipts").connect().await.unwrap();
    // Those that no queue takes are confirmed first, and out of order.
    let mut parcels: Vec<_> = (0..300).map(|number| parcel(number, "x")).collect();
    for lost in parcels.iter_mut().skip(1).step_by(3) {
        lost.labels.insert(label::TOPIC.into(), "unbound".into());
    }
    let returned =
        Receipt::Transient("no queue is bound to \"receipts\" for `unbound`; bind one".into());
    let three = [Receipt::Taken, returned, Receipt::Taken];
    assert_eq!(
        broker.submit(&parcels).await,
        three.iter().cycle().take(300).cloned().collect::<Vec<_>>()
    );

    let receipts =
        broker.submit(&[parcel(1, "x"), parcel(2, vec![0; 9 << 20]), parcel(3, "x")]).await;
    assert!(
        matches!(&receipts[..], [Receipt::Away(_), Receipt::Fatal(_), Receipt::Away(_)]),
        "{receipts:?}"
    );
}

async fn what_keeps_it_from_connecting_is_named(rabbit: &BrokerServer, server: &Server) {
    let to = |url: String| amqp(&Server::new(&url, None).unwrap(), "q");
    let wrong = refusal(to(rabbit.url().replace(PASSWORD, "wrong-one"))).await;
    assert!(wrong.contains("ACCESS_REFUSED") && !wrong.contains("wrong-one"), "{wrong}");
    assert!(refusal(to(rabbit.tls_url())).await.contains("UnknownIssuer"));
    assert!(
        refusal(Amqp { declares: false, ..amqp(server, "absent") })
            .await
            .contains("no exchange 'absent'")
    );
    assert!(refusal(amqp(server, "quorum")).await.contains("inequivalent arg 'x-queue-type'"));
    to(rabbit.url() + "/").connect().await.unwrap();
}

async fn our_matcher_agrees_with_it(rabbit: &BrokerServer) {
    let mut random = fastrand::Rng::with_seed(5);
    let mut texts = |count, words: &[&str]| -> BTreeSet<String> {
        let mut text = || {
            (0..random.usize(..6))
                .map(|_| words[random.usize(..words.len())])
                .collect::<Vec<_>>()
                .join(".")
        };
        (0..count).map(|_| text()).collect()
    };
    let mut patterns = texts(250, &["a", "b", "", "*", "*", "#", "#", "a*"]);
    // Later versions refuse more.
    patterns.retain(|pattern| pattern.matches('#').count() <= 2);
    let keys = texts(150, &["a", "a", "b", "b", "", "#", "*", "a*"]);

    let connection = Connection::connect(&rabbit.url(), Default::default()).await.unwrap();
    let (channel, none) = (connection.create_channel().await.unwrap(), FieldTable::default);
    channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
    let mut matches = 0;
    for (kind, stride) in
        [(ExchangeType::Topic, 1), (ExchangeType::Direct, 5), (ExchangeType::Fanout, 50)]
    {
        let (name, mut queues) = (kind.to_string(), Vec::new());
        let declared = ExchangeKind::Custom(name.clone());
        channel
            .exchange_declare((&*name).into(), declared, Default::default(), none())
            .await
            .unwrap();
        for pattern in patterns.iter().step_by(stride) {
            let options = QueueDeclareOptions { exclusive: true, ..Default::default() };
            let queue =
                channel.queue_declare("".into(), options, none()).await.unwrap().name().clone();
            channel
                .queue_bind(
                    queue.clone(),
                    (&*name).into(),
                    (&**pattern).into(),
                    Default::default(),
                    none(),
                )
                .await
                .unwrap();
            queues.push((pattern, queue));
        }
        for key in &keys {
            let (options, properties) =
                (BasicPublishOptions::default(), BasicProperties::default());
            let publish = channel.basic_publish(
                (&*name).into(),
                (&**key).into(),
                options,
                key.as_bytes(),
                properties,
            );
            publish.await.unwrap().await.unwrap();
        }
        for (pattern, queue) in queues {
            let mut got = Vec::new();
            while let Some(message) =
                channel.basic_get(queue.clone(), BasicGetOptions { no_ack: true }).await.unwrap()
            {
                got.push(message.routing_key.to_string());
            }
            let ours: Vec<_> =
                keys.iter().filter(|key| kind.matches(pattern, key)).cloned().collect();
            assert_eq!(ours, got, "{kind} exchange, binding {pattern:?}");
            matches += got.len();
        }
    }
    println!("{} patterns, {} keys, {matches} matches", patterns.len(), keys.len());
    assert!(matches > 1000);
}
