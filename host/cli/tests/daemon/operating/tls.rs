//! TLS for clients and between hosts.

use std::fs;

use serde_json::json;
use stagehost_testbed::{Kind, write_certificates};

use crate::support::*;

#[tokio::test]
async fn hosts_and_clients_speak_tls_and_take_a_renewed_certificate() {
    let Some(mut cluster) = Cluster::on(Kind::Postgres).await else { return };
    let (probe, keys) = (Probe::new(), tempfile::tempdir().unwrap());
    write_certificates(keys.path()).unwrap();
    let [cert, key, ca] = ["cert.pem", "key.pem", "ca.pem"].map(|name| keys.path().join(name));
    let tls = format!(
        "[tls]\ncert_file = {cert:?}\nkey_file = {key:?}\nca_file = {ca:?}\nname = 'localhost'\n"
    );
    for _ in 0..2 {
        cluster.add(&format!("{LONG_LEASE}{tls}{}", probe.config())).args =
            vec!["--pipeline", "probe"];
    }
    cluster.run().await;
    cluster.balanced("probe", 2).await;
    let other = &cluster.hosts[1 - cluster.owner("probe", "q").await];
    let publish = format!("topic publish probe/work {} --scope q", json!({ "name": "task" }));

    // A client that never shakes hands keeps nobody waiting.
    let _silent = tokio::net::TcpStream::connect(other.address()).await.unwrap();
    other.ok(&publish).await;
    other.handled("first", 1).await;
    let (url, token) =
        (format!("https://{}", other.address().replace("127.0.0.1", "localhost")), other.token());
    assert_eq!(
        other.cli_as(&token, &format!("hosts --addr {url} --ca {}", ca.display())).await.code,
        0
    );
    assert_has(&other.cli_as(&token, &format!("hosts --addr {url}")).await.stderr, "certificate");
    assert_eq!(other.cli_as(&token, &format!("hosts --addr {}", other.address())).await.code, 3);

    let secret = fs::read_to_string(&key).unwrap();
    fs::write(&key, &secret[..120]).unwrap();
    let refusal = other.refused("reload").await;
    assert!(
        refusal.contains("`key_file` holds no") && !refusal.contains(&secret[40..60]),
        "{refusal}"
    );
    other.ok("hosts").await;

    write_certificates(keys.path()).unwrap();
    assert_has(&other.exits_with(3, "hosts").await, "certificate");
    for host in &cluster.hosts {
        host.signal(rustix::process::Signal::HUP);
        until("the reload", async || host.log().contains("reloaded")).await;
    }
    other.ok(&publish).await;
    other.handled("first", 2).await;
}
