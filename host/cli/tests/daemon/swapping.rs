//! Deploys and rollbacks.

use std::cell::Cell;
use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use stagehost_api::admin::{Component, DeployRequest, Stage};

use crate::support::*;

fn digest(wasm: &[u8]) -> String {
    hex::encode(Sha256::digest(wasm))
}

/// A stage on probation keeps up to five fallbacks loaded, and how many depends on how fast deliveries
/// come. Sizes compare only with none, and without the passing peaks of the load.
async fn settled_kib(daemon: &Daemon) -> u64 {
    let has_passed = |stage: &Stage| stage.probation.is_none();
    until("the probations to end", async || daemon.stages().await.iter().all(has_passed)).await;
    let mut least = u64::MAX;
    for _ in 0..40 {
        daemon.stages().await;
        least = least.min(daemon.resident_kib());
    }
    least
}

#[tokio::test]
async fn p1_500_swaps_under_load_lose_repeat_and_reorder_nothing_and_memory_levels_off() {
    const PARTITIONS: u32 = 4;
    let probe = Probe::new().with("retention = '1ms'");
    let mut daemon = probe.daemon("");
    // Otherwise the allocator keeps freed pages for a second, which moves the size by more than 5 %.
    daemon.env = vec![("MIMALLOC_PURGE_DELAY", "0".into())];
    daemon.run().await;
    // More than a stage keeps, so each has to be loaded afresh and dropped again.
    let variants: Vec<_> = (0..8).map(|number| variant(&format!("n{number}"))).collect();
    let is_over = Cell::new(false);
    let load = futures::future::join_all((0..PARTITIONS).map(async |partition| {
        let mut sent = 0;
        while !is_over.get() {
            daemon.publish(&format!("probe work {partition}"), json!({ "sequence": sent })).await;
            sent += 1;
        }
        sent
    }));
    let swaps = async {
        let mut sizes = Vec::new();
        for (swap, wasm) in variants.iter().cycle().take(500).enumerate() {
            let stage = ["first", "second"][swap / variants.len() % 2].to_owned();
            let components = vec![Component { stage, wasm: wasm.clone(), source: String::new() }];
            daemon
                .client
                .admin()
                .deploy(DeployRequest { components, ..Default::default() })
                .await
                .unwrap();
            if [100, 500].contains(&(swap + 1)) {
                sizes.push(settled_kib(&daemon).await);
            }
        }
        is_over.set(true);
        sizes
    };
    let (sent, sizes) = tokio::join!(load, swaps);
    daemon.quiet().await;

    assert!(sent.iter().all(|&sent| sent > 100), "there was no load: {sent:?}");
    assert!(
        daemon
            .sql("SELECT state_key FROM state WHERE state_key LIKE '%/disorder'")
            .await
            .is_empty()
    );
    let counted = daemon
        .sql("SELECT value FROM state WHERE state_key LIKE '%/next/%' ORDER BY state_key")
        .await;
    assert_eq!(
        counted,
        [&sent[..], &sent[..]].concat().iter().map(u32::to_string).collect::<Vec<_>>()
    );
    println!("resident memory: {} KiB after swap 100, {} KiB after swap 500", sizes[0], sizes[1]);
    assert!(sizes[1] * 100 < sizes[0] * 105);
    assert!(daemon.sql("SELECT DISTINCT digest FROM components").await.len() <= variants.len());
}

#[tokio::test]
async fn a_deploy_is_recorded_outlasts_a_restart_and_can_be_rolled_back() {
    let probe = Probe::new();
    let mut daemon = probe.start().await;
    assert_has(&daemon.refused("stage rollback first").await, "no earlier version");
    for name in ["one", "two"] {
        assert_has(&daemon.deploy(name, "").await, "on probation, 0 of 100 passed");
        assert_eq!(
            (daemon.served_by("p").await, daemon.serving("first").await),
            (name.into(), digest(&variant(name)))
        );
        fs::remove_file(daemon.path(&format!("{name}.wasm"))).unwrap();
    }
    daemon.kill();
    daemon.run().await;
    assert_eq!(daemon.served_by("p").await, "two");
    daemon.ok("stage rollback first --reason slow").await;
    assert_eq!(daemon.served_by("p").await, "one");
    daemon.ok("stage rollback probe/first").await;
    daemon.kill();
    daemon.run().await;
    assert_eq!(daemon.served_by("p").await, "");

    let shown: Value = daemon.ok("stage show first --json").await.parse().unwrap();
    let history = shown["history"].as_array().unwrap();
    let story: Vec<_> = history
        .iter()
        .take(4)
        .map(|entry| format!("{} {}", entry["action"], entry["reason"]))
        .collect();
    assert_eq!(
        story,
        [
            r#""rollback" """#,
            r#""rollback" "slow""#,
            r#""deploy" "two.wasm""#,
            r#""deploy" "one.wasm""#
        ]
    );
    assert!(history[0]["actor"].as_str().unwrap().contains('@') && history[0]["at_ms"] != "0");
    assert_has(&daemon.ok("stage show first").await, "handled: 1");
}

#[tokio::test]
async fn a_delivery_in_flight_finishes_on_its_own_version() {
    let probe = Probe::new();
    let daemon = Daemon::with_slow_remote(&probe).await;
    daemon.deploy("new", "").await;
    assert_eq!(daemon.served_by("other").await, "new");
    fs::write(daemon.path("open"), "").unwrap();
    daemon.handled("first", 2).await;
    assert_eq!(daemon.journal("first").await[1]["variant"], "");
}

#[tokio::test]
async fn what_does_not_fit_is_refused_whole_and_the_old_version_serves_on() {
    let probe = Probe::new();
    let daemon = Daemon::start(&(probe.config() + FAKE)).await;
    daemon.save("good");
    fs::write(daemon.path("half.wasm"), &variant("good")[..100_000]).unwrap();
    fs::write(daemon.path("text.wasm"), "(component)").unwrap();
    let [chain, fetcher, saboteur] =
        ["chain", "fetcher", "saboteur"].map(|name| fixture(name).display().to_string());
    let start = format!("{}/stage_start.wasm", env!("STAGEHOST_GUESTS"));
    daemon.ok(&format!("stage deploy conclude {saboteur}")).await;
    for (others, cause) in [
        ("second half.wasm", "is it fully written"),
        ("second text.wasm", "no usable component"),
        ("second absent.wasm", "cannot read absent.wasm"),
        (&format!("second {chain}"), "no payload case for `work.next`"),
        (&format!("second {fetcher}"), "it uses `http`"),
        (&format!("cancel {start}"), "the component `stage-start` does not consume"),
        (&format!("start {saboteur}"), "is the component of `conclude`, not of `start`"),
        ("secnod good.wasm", "did you mean `second`?"),
        ("first good.wasm", "named twice"),
    ] {
        assert_has(&daemon.refused(&format!("stage deploy first good.wasm {others}")).await, cause);
        assert_eq!(daemon.served_by("p").await, "");
    }
}

#[tokio::test]
async fn state_goes_from_version_1_to_2_and_back_with_work_in_flight() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    let stored = async || {
        daemon.quiet().await;
        daemon.sql("SELECT value FROM state WHERE state_key = 'first/tally/n'").await[0]
            .parse::<Value>()
            .unwrap()
    };
    let sent = Cell::new(0);
    let under_load = async |change: &str| {
        let is_over = Cell::new(false);
        let load = async {
            let mut was_over = false;
            // The last one comes after the change.
            while !std::mem::replace(&mut was_over, is_over.get()) {
                daemon.publish("probe work p", json!({ "tally": {} })).await;
                sent.update(|sent| sent + 1);
            }
        };
        tokio::join!(load, async { (daemon.ok(change).await, is_over.set(true)) });
    };
    ["ready", "v2"].into_iter().for_each(|name| daemon.save(name));
    assert_has(
        &daemon.refused("stage deploy first v2.wasm --canary-percent 5").await,
        "first deploy a version that reads both",
    );

    under_load("stage deploy first ready.wasm").await;
    assert_eq!(stored().await, json!({ "$v": 1, "count": sent.get() }));
    under_load("stage deploy first v2.wasm").await;
    assert_eq!(stored().await, json!({ "$v": 2, "total": sent.get() }));
    daemon.save("unready");
    assert_has(
        &daemon.refused("stage deploy first unready.wasm").await,
        "cannot read: version 2 under \"first/tally/\"",
    );
    under_load("stage rollback first").await;
    assert_eq!(stored().await, json!({ "$v": 1, "count": sent.get() }));

    // Nothing of version 2 is left, so it may go further back; but not past version 2 in one step.
    under_load("stage rollback first").await;
    under_load("stage deploy first v2.wasm").await;
    assert_eq!(stored().await, json!({ "$v": 2, "total": sent.get() }));
    assert_has(&daemon.refused("stage rollback first").await, "cannot read: version 2");
}

#[tokio::test]
async fn a_new_binary_upgrades_only_the_stages_that_were_not_replaced() {
    let mut daemon = Daemon::start(FAKE).await;
    let bundled = daemon.serving("log").await;
    for stage in ["log", "start"] {
        let wasm = fs::read(format!("{}/stage_{stage}.wasm", env!("STAGEHOST_GUESTS"))).unwrap();
        fs::write(daemon.path("other.wasm"), [&wasm[..], b"\0\x04\x03old"].concat()).unwrap();
        daemon.ok(&format!("stage deploy {stage} other.wasm")).await;
    }
    let own = daemon.serving("start").await;
    daemon.kill();
    // As an older binary would have left it: with other bundled files, of which `log` still serves.
    let older = "'$.file', iif(stage = 'log', versions ->> '$.serving.digest', 'older')";
    daemon.sql(&format!("UPDATE stages SET versions = json_set(versions, {older}) WHERE stage IN ('log', 'start')")).await;
    daemon.run().await;
    assert_eq!(
        (daemon.serving("log").await, daemon.serving("start").await),
        (bundled, own.clone())
    );
    assert!(daemon.stage("log").await.probation.is_some());
    daemon.ok("stage deploy start bundled").await;
    assert_ne!(daemon.serving("start").await, own);
    daemon.lands(&daemon.land("a").await).await;
}

#[tokio::test]
async fn a_component_is_pulled_from_a_registry_by_its_digest() {
    let Ok(program) = which::which("docker-registry") else {
        assert!(std::env::var_os("CI").is_none(), "CI must install docker-registry");
        return eprintln!("skipped the OCI test; `apt-get install docker-registry` enables it");
    };
    let probe = Probe::new();
    let daemon = probe.start().await;
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let storage = json!({ "filesystem": { "rootdirectory": daemon.path("registry") } });
    fs::write(
        daemon.path("registry.yml"),
        json!({ "version": 0.1, "storage": storage, "http": { "addr": address } }).to_string(),
    )
    .unwrap();
    let mut registry = tokio::process::Command::new(program);
    registry
        .arg("serve")
        .arg(daemon.path("registry.yml"))
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::null());
    let _registry = registry.kill_on_drop(true).spawn().unwrap();
    until("the registry", async || std::net::TcpStream::connect(address).is_ok()).await;

    use oci_client::client::{ClientConfig, ClientProtocol, Config, ImageLayer};
    let client = oci_client::Client::new(ClientConfig {
        protocol: ClientProtocol::Http,
        ..Default::default()
    });
    let (reference, anonymous) = (
        format!("{address}/stages/probe:v1").parse().unwrap(),
        oci_client::secrets::RegistryAuth::Anonymous,
    );
    let layer = ImageLayer::new(variant("pulled"), "application/wasm".into(), None);
    let config = Config::new(&b"{}"[..], "application/vnd.wasm.config.v0+json".into(), None);
    client.push(&reference, &[layer], config, &anonymous, None).await.unwrap();
    let pinned = client.fetch_manifest_digest(&reference, &anonymous).await.unwrap();

    let deploy = |suffix: &str| format!("stage deploy first oci://{address}/stages/probe{suffix}");
    assert_has(&daemon.refused(&deploy(":v1")).await, "needs a digest");
    assert_has(
        &daemon.refused(&deploy(&format!("@sha256:{}", "0".repeat(64)))).await,
        "cannot pull",
    );
    daemon.ok(&deploy(&format!("@{pinned}"))).await;
    assert_eq!(daemon.served_by("p").await, "pulled");

    // A registry that serves other bytes under that digest is found out.
    let blob = digest(&variant("pulled"));
    fs::write(
        daemon
            .path(&format!("registry/docker/registry/v2/blobs/sha256/{}/{blob}/data", &blob[..2])),
        variant("forged"),
    )
    .unwrap();
    assert_has(&daemon.refused(&deploy(&format!("@{pinned}"))).await.to_lowercase(), "digest");
}

#[tokio::test]
async fn a_rollback_leaves_a_stage_that_the_deploy_did_not_change() {
    let probe = Probe::new();
    let daemon = probe.start().await;
    let first = daemon.serving("first").await;
    daemon.save("fine");
    daemon.ok("stage deploy second fine.wasm").await;
    daemon.deploy("error", "second fine.wasm").await;
    for _ in 0..3 {
        daemon.served_by("p").await;
    }
    until("the rollback", async || daemon.serving("first").await == first).await;
    assert_eq!(daemon.serving("second").await, digest(&variant("fine")));
}
