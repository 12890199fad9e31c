//! One suite, run unchanged on each transport.

use std::sync::Arc;
use std::time::Duration;

use stagehost_brokers::{BATCH, Broker, Parcel, Receipt, Transport, label};
use tokio::task::JoinHandle;

/// Two ends of one empty queue.
pub struct Pair {
    pub sender: Arc<dyn Transport>,
    pub receiver: Arc<dyn Transport>,
    pub carries_ids: bool,
    pub carries_labels: bool,
}

pub async fn conform(pair: Pair) {
    let all = async {
        bodies_arrive_whole_and_in_order(&pair).await;
        ids_and_labels_travel(&pair).await;
        what_is_not_acknowledged_comes_again(&pair).await;
        more_than_a_batch_arrives_once(&pair).await;
    };
    tokio::time::timeout(Duration::from_secs(300), all).await.expect("the suite hangs");
}

pub fn parcel(number: usize, body: impl Into<Vec<u8>>) -> Parcel {
    let labels = [
        (label::TOPIC, "order.placed"),
        (label::SCOPE, "läden 1"),
        (label::PARTITION, "p"),
        ("trace", "t"),
    ];
    Parcel {
        id: Some(format!("{number:032x}")),
        content_type: "application/json".into(),
        labels: labels.map(|(name, value)| (name.into(), value.into())).into(),
        ..Parcel::of(body)
    }
}

/// In the background, since a webhook is taken only once it is acknowledged.
pub fn send(transport: &Arc<dyn Transport>, mut parcels: Vec<Parcel>) -> JoinHandle<()> {
    let transport = transport.clone();
    tokio::spawn(async move {
        let mut broker = transport.connect().await.unwrap();
        while !parcels.is_empty() {
            let receipts = broker.submit(&parcels[..parcels.len().min(BATCH)]).await;
            let taken = receipts.iter().take_while(|own| **own == Receipt::Taken).count();
            assert!(
                receipts[taken..].iter().all(|own| *own == Receipt::NotTried),
                "{:?}",
                receipts[taken]
            );
            parcels.drain(..taken);
        }
        broker.shut_down().await;
    })
}

pub async fn take(broker: &mut dyn Broker, count: usize) -> Vec<Parcel> {
    let mut parcels = Vec::new();
    while parcels.len() < count {
        parcels.extend(broker.receive().await.unwrap());
        broker.acknowledge().await.unwrap();
    }
    parcels
}

pub async fn round_trip(pair: &Pair, parcels: Vec<Parcel>) -> Vec<Parcel> {
    let mut receiver = pair.receiver.connect().await.unwrap();
    let sending = send(&pair.sender, parcels.clone());
    let received = take(&mut *receiver, parcels.len()).await;
    sending.await.unwrap();
    receiver.shut_down().await;
    assert!(
        received
            .iter()
            .map(|own| (&own.body, &own.defect))
            .eq(parcels.iter().map(|own| (&own.body, &None)))
    );
    received
}

async fn bodies_arrive_whole_and_in_order(pair: &Pair) {
    let bodies =
        [b"same".to_vec(), b"same".to_vec(), Vec::new(), (0..=255).collect(), vec![b'x'; 4 << 20]];
    round_trip(
        pair,
        bodies.into_iter().enumerate().map(|(number, body)| parcel(number, body)).collect(),
    )
    .await;
}

async fn ids_and_labels_travel(pair: &Pair) {
    let sent = parcel(7, "{}");
    let received = round_trip(pair, vec![sent.clone()]).await.remove(0);
    assert_eq!(received.id, sent.id.filter(|_| pair.carries_ids));
    assert_eq!(received.labels, if pair.carries_labels { sent.labels } else { Default::default() });
}

async fn what_is_not_acknowledged_comes_again(pair: &Pair) {
    let mut crashing = pair.receiver.connect().await.unwrap();
    let sending = send(&pair.sender, vec![parcel(1, "kept")]);
    let first = crashing.receive().await.unwrap();
    drop(crashing);

    let mut stopping = pair.receiver.connect().await.unwrap();
    assert_eq!(stopping.receive().await.unwrap(), first);
    stopping.shut_down().await;

    let mut last = pair.receiver.connect().await.unwrap();
    assert_eq!(take(&mut *last, 1).await, first);
    sending.await.unwrap();
    last.shut_down().await;
    // It would come before this one.
    round_trip(pair, vec![parcel(2, "next")]).await;
}

async fn more_than_a_batch_arrives_once(pair: &Pair) {
    round_trip(pair, (0..2 * BATCH + 5).map(|number| parcel(number, number.to_string())).collect())
        .await;
    round_trip(pair, vec![parcel(0, "last")]).await;
}

/// Why a connection is refused.
pub async fn refusal(transport: impl Transport) -> String {
    transport.connect().await.err().expect("it connected").0
}
