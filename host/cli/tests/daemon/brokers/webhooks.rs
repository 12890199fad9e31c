//! Webhooks that come in.

use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, Engine};
use stagehost_testbed::{Proxy, Way};

use super::{SECRET, receiving, relay, sending};
use crate::support::*;

/// Signs with `openssl`, and returns the status and the text of the answer.
async fn post(daemon: &Daemon, bridge: &str, id: &str, signed: &str, sent: &str) -> (u16, String) {
    let (now, key) =
        (UNIX_EPOCH.elapsed().unwrap().as_secs(), BASE64_STANDARD.decode(&SECRET[6..]).unwrap());
    let script = r#"printf %s "$0" | openssl dgst -sha256 -hmac "$1" -binary"#;
    let args = ["-c", script, &format!("{id}.{now}.{signed}"), str::from_utf8(&key).unwrap()];
    let mac = std::process::Command::new("sh").args(args).output().unwrap().stdout;
    let request = (reqwest::Client::new()
        .post(format!("http://{}/webhooks/{bridge}", daemon.address())))
    .header("webhook-id", id)
    .header("webhook-timestamp", now)
    .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(mac)));
    let response = request.body(sent.to_owned()).send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

#[tokio::test]
async fn only_a_signed_webhook_gets_in_and_it_is_durable_once_answered() {
    let mut daemon = Daemon::relaying(&receiving("fourth", "secret_env = 'SECRET'")).await;
    let body = r#"{"number":1}"#;
    for _ in 0..2 {
        assert_eq!(post(&daemon, "in", "one", body, body).await.0, 204);
        daemon.kill();
        daemon.run().await;
    }
    let (status, text) = post(&daemon, "in", "two", body, r#"{"number":2}"#).await;
    assert!(status == 401 && text.contains("its signature does not match"), "{text}");
    assert_eq!(post(&daemon, "out", "two", body, body).await.0, 404);
    let bare = reqwest::Client::new().post(format!("http://{}/webhooks/in", daemon.address()));
    assert_eq!(bare.bearer_auth(daemon.token()).body(body).send().await.unwrap().status(), 401);
    assert_eq!(post(&daemon, "in", "three", "nonsense", "nonsense").await.0, 204);

    assert_eq!(daemon.dead_letters().await.len(), 1);
    assert_eq!(daemon.state("count/").await, ["count/1=1"]);
}

#[tokio::test]
async fn one_daemons_webhooks_reach_another_once_though_either_is_killed() {
    let port = stagehost_testbed::free_port();
    let (mut receiver, proxy) = (Daemon::stopped(), Proxy::to(port).await.unwrap());
    receiver.configure(&format!(
        "listen = '127.0.0.1:{port}'\n{}{}",
        relay(),
        receiving("third", "secret_env = 'SECRET'")
    ));
    receiver.run_relay().await;
    let keys = format!(
        "url = 'http://127.0.0.1:{}/webhooks/in'\nsecret_env = 'SECRET'\nfresh = '2s'",
        proxy.port
    );
    let mut sender = Daemon::relaying(&sending(&keys)).await;

    let mut count = 0;
    for (way, bytes) in [(Way::ToServer, &b"POST"[..]), (Way::ToHost, b"204")] {
        for victim in [0, 1] {
            let swallowed = proxy.look_for(way, bytes, true);
            sender.emit("p", 20, &format!("round {count}")).await;
            swallowed.await.unwrap();
            let victim = if victim == 0 { &mut sender } else { &mut receiver };
            victim.kill();
            proxy.cut();
            victim.run().await;
            sender.sent().await;
            count += 20;
        }
    }
    let counts = "SELECT COUNT(*) || ' ' || COUNT(DISTINCT payload) FROM messages";
    assert_eq!(receiver.sql(counts).await, [format!("{count} {count}")]);
}
