//! Overrides, secrets in files, SIGHUP, and what describes the command line and the configuration.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use super::{ADMIN, each, get_as, post};
use crate::support::*;

#[tokio::test]
async fn variables_override_the_file() {
    let mut daemon = Daemon::stopped();
    daemon.configure("[queues.Release-1]\nfake = true\nbudget = 2\n");
    daemon.env = vec![
        ("STAGEHOST__QUEUES__RELEASE_1__BUDGET", "7".into()),
        ("STAGEHOST__QUEUES__EXTRA__FAKE", "true".into()),
    ];
    daemon.run().await;
    assert_eq!(daemon.json("status --queue Release-1").await["budget"], 7);
    daemon.ok("land --uri a --queue extra --wait").await;
    for (name, value, expected) in [
        ("STAGEHOST__MEMORY_MIB", "plenty", "stagehost.toml with STAGEHOST__MEMORY_MIB"),
        ("STAGEHOST__LISTEM", "127.0.0.1:0", "STAGEHOST__LISTEM has an unknown key `listem`"),
        ("STAGEHOST__WORK__DEEPER", "1", "`work` is no table"),
    ] {
        assert_has(
            &stagehost(&daemon.path(""), &["check"], &[(name, value)]).await.stderr,
            expected,
        );
    }
}

#[tokio::test]
async fn sighup_takes_a_new_file_and_secret_and_a_bad_one_changes_nothing() {
    let mut daemon = Daemon::stopped();
    let proxy =
        "[proxy]\nuser_header = 'x-user'\nsecret_env = 'PROXY'\nusers.'*'.roles = ['read']\n";
    let admits = async |daemon: &Daemon, secret| {
        post(
            daemon,
            &format!("{ADMIN}/WhoAmI"),
            &[("stagehost-proxy-secret", secret), ("x-user", "a")],
            "{}",
        )
        .await
        .0 == 200
    };
    daemon.configure(&format!("{proxy}{FAKE}"));
    fs::write(daemon.path("secret"), "\u{feff}the-first-long-secret\r\n").unwrap();
    daemon.env = vec![("PROXY_FILE", daemon.path("secret").into())];
    daemon.run().await;
    assert!(admits(&daemon, "the-first-long-secret").await);

    fs::write(daemon.path("secret"), "the-second-long-secret").unwrap();
    daemon.configure(&format!("{proxy}{FAKE}budget = 9\nbudgte = 1\n"));
    daemon.signal(Signal::HUP);
    until("the refusal", async || daemon.log().contains("a reload was refused")).await;
    assert_has(&get_as(&daemon, &daemon.token(), "metrics").await.1, "stagehost_reload_refused 1");
    assert!(daemon.explain().await.budget == 4 && admits(&daemon, "the-first-long-secret").await);

    daemon.configure(&format!("{proxy}{FAKE}budget = 9\n"));
    let saved =
        fs::read_to_string(daemon.path("stagehost.toml")).unwrap().replace('\n', "\r\n\r\n");
    fs::write(daemon.path("stagehost.toml"), format!("\u{feff}{saved}")).unwrap();
    daemon.signal(Signal::HUP);
    until("the new secret", async || admits(&daemon, "the-second-long-secret").await).await;
    assert!(daemon.explain().await.budget == 9 && !admits(&daemon, "the-first-long-secret").await);
    let errors = async || each(&daemon.json("audit --actor SIGHUP").await["entries"], "error");
    until("both entries", async || matches!(&errors().await[..], [good, bad] if good.is_empty() && bad.contains("budgte"))).await;
    assert!(!daemon.log().contains("long-secret"));

    daemon.configure(&format!(
        "{proxy}{FAKE}[commands.build]\nrun = 'true'\npass_env = ['PROXY_FILE']\n"
    ));
    assert_has(&daemon.refused("reload").await, "would show PROXY_FILE to untested code");
}

#[tokio::test]
async fn the_schema_has_the_keys_of_the_manual_and_the_commands_describe_themselves() {
    let (daemon, manual) =
        (Daemon::stopped(), include_str!("../../../../../docs/configuration.md"));
    let schema: Value = daemon.ok("schema").await.parse().unwrap();
    let tables =
        ["Settings", "CommandConfig", "Repository", "TlsConfig", "ProxyConfig", "Retention"]
            .map(|name| &schema["$defs"][name]);
    for key in tables
        .into_iter()
        .chain([&schema])
        .flat_map(|table| table["properties"].as_object().unwrap().keys())
    {
        let is_there =
            [format!("`{key}`"), format!("`[{key}")].iter().any(|own| manual.contains(own));
        assert!(is_there || key == "fail_analysis", "docs/configuration.md lacks `{key}`");
    }
    assert_eq!(schema["$defs"]["Settings"]["additionalProperties"], false);

    for shell in ["bash", "zsh", "fish"] {
        assert_has(&daemon.ok(&format!("completions {shell}")).await, "requeue");
    }
    assert_has(&daemon.ok("man").await, "Exit status");
    daemon.ok("man pages").await;
    assert_has(&fs::read_to_string(daemon.path("pages/stagehost-dlq-requeue.1")).unwrap(), "yes");
}
