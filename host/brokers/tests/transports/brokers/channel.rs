use std::sync::Arc;

use futures::{FutureExt, poll};
use stagehost_brokers::channel::Channel;
use stagehost_brokers::{Broker, Receipt};

use super::suite::{Pair, conform, parcel};

#[tokio::test]
async fn conforms() {
    let channel = Arc::new(Channel::new(16.try_into().unwrap()));
    conform(Pair {
        sender: channel.clone(),
        receiver: channel,
        carries_ids: true,
        carries_labels: true,
    })
    .await;
}

#[tokio::test]
async fn a_submit_waits_until_an_acknowledgement_makes_room() {
    let channel = Channel::new(2.try_into().unwrap());
    let (mut sender, mut receiver, parcels) =
        (channel.end(), channel.end(), [0, 1, 2].map(|n| parcel(n, "")));
    let mut submit = sender.submit(&parcels);
    assert!(poll!(&mut submit).is_pending());
    assert_eq!(receiver.receive().await.unwrap(), parcels[..2]);
    assert!(poll!(&mut submit).is_pending());
    receiver.acknowledge().await.unwrap();
    assert_eq!(submit.now_or_never().unwrap(), [const { Receipt::Taken }; 3]);
}
