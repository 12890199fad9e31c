//! The host as a library.

use stagehost::Config;
use stagehost::brokers::channel::Channel;
use stagehost::brokers::encoding::{Json, MessageOf};
use stagehost::brokers::{Broker, Encoder, Parcel};

use super::{receiving, relay, sending};
use crate::support::*;

/// JSON, written backwards.
struct Backwards;

impl Encoder for Backwards {
    fn encode(
        &self,
        parcel: &mut Parcel,
        _: &prost_reflect::MessageDescriptor,
    ) -> Result<(), String> {
        parcel.body.reverse();
        Ok(())
    }

    fn decode(
        &self,
        parcel: &mut Parcel,
        message_of: MessageOf,
    ) -> Result<prost_reflect::DynamicMessage, String> {
        Json.decode(&mut Parcel::of(Vec::from_iter(parcel.body.iter().rev().copied())), message_of)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_program_talks_through_channels_in_an_encoding_of_its_own() {
    let files = Daemon::stopped();
    files.configure(
        &(relay() + &receiving("second", "") + &sending("encoding = 'backwards'\nfresh = '1h'")),
    );
    let [inbound, outbound] = [2, 1].map(|capacity| Channel::new(capacity.try_into().unwrap()));
    let config =
        Config::read(&files.path("stagehost.toml")).unwrap().with_encoder("backwards", Backwards);
    let config =
        config.with_transport("in", inbound.clone()).with_transport("out", outbound.clone());
    let daemon = stagehost::Daemon::start(config, vec!["relay".into()]).await.unwrap();
    for number in 1..=3 {
        inbound.hand_over(Parcel::of(format!(r#"{{"number":{number}}}"#))).await.unwrap();
    }
    let client = stagehost_api::Client::new(&daemon.address.to_string(), &daemon.token).unwrap();
    until("the full channel to show", async || {
        let listed =
            client.admin().list_bridges(stagehost_api::admin::ListBridgesRequest {}).await.unwrap();
        listed
            .into_inner()
            .bridges
            .iter()
            .any(|own| own.trouble.starts_with("the broker takes nothing"))
    })
    .await;
    let mut reader = outbound.end();
    for number in 1..=3 {
        assert_eq!(
            reader.receive().await.unwrap()[0].body,
            format!(r#"}}{number}:"rebmun"{{"#).as_bytes()
        );
        reader.acknowledge().await.unwrap();
    }
    daemon.stop().await;
    assert!(files.sql("SELECT id FROM reminders").await.is_empty());
}

/// `cargo test` builds the examples.
#[tokio::test]
async fn the_example_runs() {
    let (automation, example) =
        (Automation::new(), std::path::Path::new(BINARY).with_file_name("examples/embed"));
    let mut command = tokio::process::Command::new(example);
    let output = command
        .arg(automation.0.path())
        .env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"))
        .kill_on_drop(true)
        .output();
    let output = output.await.unwrap();
    assert_eq!(
        String::from_utf8(output.stdout).unwrap(),
        "notification.created: {\"execution_id\":\"1\",\"text\":\"may `tidy` run ops.clean on db-1?\"}\n",
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
