//! Runs the host inside this program, and talks to the automation pipeline through two channels.
//!
//! `cargo xtask build`, and then `cargo run --example embed`. It takes the pipeline's folder, if that
//! is not `plugins/automation`.

use std::num::NonZeroU32;

use anyhow::Result;
use stagehost::brokers::channel::Channel;
use stagehost::brokers::{Broker, Parcel, label};
use stagehost::{Config, Daemon};
use stagehost_api::Client;
use stagehost_api::admin::PublishRequest;

const CAPACITY: NonZeroU32 = NonZeroU32::new(64).unwrap();

const BRIDGES: &str = r#"
[bridges.events]
pipeline = "automation"
receive = ["event.created"]

[bridges.notices]
pipeline = "automation"
send = ["notification.created"]
"#;

#[tokio::main]
async fn main() -> Result<()> {
    let pipeline =
        std::path::absolute(std::env::args().nth(1).unwrap_or("plugins/automation".into()))?;
    let folder = tempfile::tempdir()?;
    let (file, head) =
        (folder.path().join("stagehost.toml"), "listen = '127.0.0.1:0'\nwork = 'work'");
    std::fs::write(
        &file,
        format!("{head}\n[pipelines.automation]\npath = {pipeline:?}\n{BRIDGES}"),
    )?;

    let (events, notices) = (Channel::new(CAPACITY), Channel::new(CAPACITY));
    let config = Config::read(&file)?
        .with_transport("events", events.clone())
        .with_transport("notices", notices.clone());
    let daemon = Daemon::start(config, vec!["automation".to_owned()]).await?;

    // The daemon's port works as usual.
    let client =
        Client::new(&daemon.address.to_string(), &daemon.token).map_err(anyhow::Error::msg)?;
    let rule = PublishRequest {
        pipeline: "automation".into(),
        scope: "default".into(),
        topic: "rule.created".into(),
        partition: "default".into(),
        payload: r#"{"rule": "tidy", "trigger": "disk.full", "action": "ops.clean", "needs_approval": true}"#.into(),
        ..PublishRequest::default()
    };
    client.admin().publish(rule).await?;

    // This returns once the event is durable.
    events.hand_over(Parcel::of(r#"{"trigger": "disk.full", "subject": "db-1"}"#)).await?;

    let mut reader = notices.end();
    for notice in reader.receive().await? {
        println!(
            "{}: {}",
            notice.label(label::TOPIC).unwrap_or_default(),
            String::from_utf8_lossy(&notice.body)
        );
    }
    reader.acknowledge().await?;
    daemon.stop().await;
    Ok(())
}
