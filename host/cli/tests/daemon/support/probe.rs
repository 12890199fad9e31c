//! The pipeline of `stages/fixtures/probe`, in a folder where a test can change it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use super::{Daemon, eventually, fixture, until, write_script};

pub struct Probe(TempDir);

/// The probe's component as another version. `variant.rs` beside it says what the names do.
pub fn variant(name: &str) -> Vec<u8> {
    let mut wasm = fs::read(fixture("probe")).unwrap();
    let place = wasm.windows(16).position(|bytes| bytes == b"variant:        ").unwrap();
    wasm[place + 8..][..name.len()].copy_from_slice(name.as_bytes());
    wasm
}

impl Probe {
    pub fn new() -> Self {
        let probe = Self(TempDir::new().unwrap());
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../stages/fixtures/probe");
        for file in ["pipeline.toml", "probe.proto"] {
            fs::copy(source.join(file), probe.path(file)).unwrap();
        }
        for stage in ["first", "second", "third"] {
            fs::copy(fixture("probe"), probe.path(&format!("{stage}.wasm"))).unwrap();
        }
        probe
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn edit(self, file: &str, old: &str, new: &str) -> Self {
        let text = fs::read_to_string(self.path(file)).unwrap();
        assert!(text.contains(old));
        fs::write(self.path(file), text.replacen(old, new, 1)).unwrap();
        self
    }

    /// Adds top-level keys or tables to its `pipeline.toml`.
    pub fn with(self, toml: &str) -> Self {
        self.edit("pipeline.toml", "[topics]", &format!("{toml}\n[topics]"))
    }

    pub fn config(&self) -> String {
        format!("[pipelines.probe]\npath = {:?}\ngrant = ['git']\n", self.0.path())
    }

    /// A daemon that is ready to run only this pipeline.
    pub fn daemon(&self, more_config: &str) -> Daemon {
        let mut daemon = Daemon::stopped();
        daemon.configure(&(self.config() + more_config));
        daemon.args = vec!["--pipeline", "probe"];
        daemon
    }

    pub async fn start(&self) -> Daemon {
        let mut daemon = self.daemon("");
        daemon.run().await;
        daemon
    }
}

impl Daemon {
    /// Writes a variant of the probe as `<name>.wasm` in the daemon's folder, and deploys it as `first`.
    pub async fn deploy(&self, name: &str, flags: &str) -> String {
        self.save(name);
        self.ok(format!("stage deploy first {name}.wasm {flags}").trim()).await
    }

    pub fn save(&self, name: &str) {
        fs::write(self.path(&format!("{name}.wasm")), variant(name)).unwrap();
    }

    /// Publishes a task, and returns the variant of `first` that committed it.
    pub async fn served_by(&self, partition: &str) -> String {
        let before = self.journal("first").await.len();
        self.publish(&format!("probe work {partition}"), serde_json::json!({ "name": "task" }))
            .await;
        self.handled("first", before + 1).await;
        let entry = self.journal("first").await.remove(before);
        assert_eq!(entry["attempt"], 1);
        entry["variant"].as_str().unwrap().to_owned()
    }

    /// Gives the daemon a repository `slow`, which answers only while the file `open` exists and
    /// counts its calls, and starts a delivery that waits for it.
    pub async fn with_slow_remote(probe: &Probe) -> Self {
        let mut daemon = probe.daemon("[repositories.slow]\nurl = 'localhost:slow.git'");
        let script = "cd \"$(dirname \"$0\")\"; echo >>calls; until [ -e open ] || [ ! -e ssh ]; do sleep 0.02; done; printf 0000; cat >/dev/null";
        write_script(&daemon.path("ssh"), script);
        daemon.env = vec![
            ("GIT_SSH_COMMAND", daemon.path("ssh").into()),
            ("GIT_SSH_VARIANT", "simple".into()),
        ];
        daemon.run().await;
        daemon
            .publish("probe work waits", serde_json::json!({ "name": "asker", "ask": "slow" }))
            .await;
        until("the call", async || daemon.path("calls").exists()).await;
        daemon
    }

    /// The deliveries that a probe stage has committed in the daemon's scope.
    pub async fn journal(&self, stage: &str) -> Vec<Value> {
        let within = format!("scope = '{}' AND state_key LIKE '{stage}/journal/%'", self.scope);
        let entries =
            self.sql(&format!("SELECT value FROM state WHERE {within} ORDER BY state_key")).await;
        entries.iter().map(|entry| entry.parse().unwrap()).collect()
    }

    /// Waits for at least `count` of them, and returns the names of all.
    pub async fn handled(&self, stage: &str, count: usize) -> Vec<String> {
        let enough =
            async || Some(self.journal(stage).await).filter(|journal| journal.len() >= count);
        let journal = eventually(&format!("{count} deliveries to {stage}"), enough).await;
        journal.iter().map(|entry| entry["name"].as_str().unwrap().to_owned()).collect()
    }
}
