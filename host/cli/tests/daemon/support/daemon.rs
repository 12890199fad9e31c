//! The daemon as a child process, and its admin service.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use stagehost_api::Client;
use stagehost_api::admin::*;
use stagehost_testbed::Session;
use tempfile::TempDir;

use super::{eventually, until};

pub const BINARY: &str = env!("CARGO_BIN_EXE_stagehost");

pub struct Daemon {
    pub client: Client,
    /// The scope that the helpers address.
    pub scope: String,
    /// For the next start.
    pub env: Vec<(&'static str, OsString)>,
    pub args: Vec<&'static str>,
    pub binary: PathBuf,
    /// The id of the user and of the group to run as. It needs a test that runs as root.
    pub user: Option<u32>,
    process: Option<Child>,
    folder: TempDir,
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn command(folder: &Path) -> Command {
    command_of(BINARY.as_ref(), folder)
}

fn command_of(binary: &Path, folder: &Path) -> Command {
    let mut command = Command::new(binary);
    command
        .current_dir(folder)
        .env_remove("SQ_TOKEN")
        .env_remove("RUST_LOG")
        .env_remove("CLICOLOR_FORCE");
    command
}

/// Runs a command to its end.
pub async fn stagehost(folder: &Path, args: &[&str], env: &[(&str, &str)]) -> Output {
    let mut command = tokio::process::Command::from(command(folder));
    let output = command.args(args).envs(env.iter().copied()).kill_on_drop(true).output();
    let output =
        tokio::time::timeout(super::PATIENCE, output).await.expect("the command hangs").unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        code: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

impl Daemon {
    pub async fn start(config: &str) -> Self {
        let mut daemon = Self::stopped();
        daemon.configure(config);
        daemon.run().await;
        daemon
    }

    pub fn stopped() -> Self {
        let client = Client::new("127.0.0.1:0", "").unwrap();
        Self {
            client,
            scope: "q".into(),
            env: Vec::new(),
            args: Vec::new(),
            binary: BINARY.into(),
            user: None,
            process: None,
            folder: TempDir::new().unwrap(),
        }
    }

    /// Takes effect at the next start. All tests share one compile cache.
    pub fn configure(&self, config: &str) {
        let head = format!(
            "work = 'work'\ncompile_cache = '{}/stagehost/compiled'\n",
            env!("CARGO_TARGET_TMPDIR")
        );
        let listen = if config.contains("listen = ") { "" } else { "listen = '127.0.0.1:0'\n" };
        fs::write(self.path("stagehost.toml"), head + listen + config).unwrap();
    }

    pub async fn run(&mut self) {
        self.spawn();
        self.listening().await;
    }

    pub fn spawn(&mut self) {
        fs::remove_file(self.path(".stagehost/address")).ok();
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = command_of(&self.binary, self.folder.path());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        self.process = Some(
            command.arg("run").args(&self.args).envs(self.env.clone()).stderr(log).spawn().unwrap(),
        );
    }

    pub async fn listening(&mut self) {
        until("the daemon to listen", async || {
            assert_eq!(
                self.process.as_mut().unwrap().try_wait().unwrap(),
                None,
                "the daemon exited"
            );
            self.path(".stagehost/address").exists()
        })
        .await;
        self.client = Client::new(&self.address(), &self.token()).unwrap();
    }

    /// What it says when it refuses to start with this configuration.
    pub async fn refusal(config: &str) -> String {
        let daemon = Self::stopped();
        daemon.configure(config);
        let output = daemon.cli(&["run"]).await;
        assert_eq!(output.code, 1);
        output.stderr
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    pub fn send_sigterm(&self) {
        self.signal(Signal::TERM);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.process.as_ref().unwrap())
    }

    pub async fn is_ready(&self) -> bool {
        reqwest::get(format!("http://{}/readyz", self.address())).await.unwrap().status() == 200
    }

    pub async fn exited(&mut self) -> ExitStatus {
        let status = eventually("the daemon to exit", async || {
            self.process.as_mut().unwrap().try_wait().unwrap()
        })
        .await;
        self.process = None;
        status
    }

    pub async fn restart_with(&mut self, config: &str) {
        self.send_sigterm();
        assert!(self.exited().await.success());
        self.configure(config);
        self.run().await;
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub fn address(&self) -> String {
        fs::read_to_string(self.path(".stagehost/address")).unwrap()
    }

    pub fn token(&self) -> String {
        fs::read_to_string(self.path(".stagehost/token")).unwrap().trim().to_owned()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    pub async fn cli(&self, args: &[&str]) -> Output {
        stagehost(self.folder.path(), args, &[]).await
    }

    /// Runs a command that must succeed, and returns what it printed.
    pub async fn ok(&self, line: &str) -> String {
        let output = self.cli(&line.split(' ').collect::<Vec<_>>()).await;
        assert_eq!(output.code, 0, "{line}: {}", output.stderr);
        output.stdout
    }

    /// Runs a command that must fail, and returns why it did.
    pub async fn refused(&self, line: &str) -> String {
        self.exits_with(1, line).await
    }

    pub async fn exits_with(&self, code: i32, line: &str) -> String {
        let output = self.cli(&line.split(' ').collect::<Vec<_>>()).await;
        assert_eq!(output.code, code, "{line}: {}{}", output.stdout, output.stderr);
        output.stderr
    }

    /// Runs a command that must succeed, with `--json`.
    pub async fn json(&self, line: &str) -> Value {
        self.ok(&format!("{line} --json")).await.parse().unwrap()
    }

    /// Takes the arguments of `stagehost token create`.
    pub async fn new_token(&self, arguments: &str) -> String {
        self.ok(&format!("token create {arguments}")).await.trim().to_owned()
    }

    pub async fn cli_as(&self, token: &str, line: &str) -> Output {
        stagehost(self.folder.path(), &line.split(' ').collect::<Vec<_>>(), &[("SQ_TOKEN", token)])
            .await
    }

    /// The digest of the version that a stage serves.
    pub async fn serving(&self, stage: &str) -> String {
        self.stage(stage).await.serving.unwrap().digest
    }

    pub fn resident_kib(&self) -> u64 {
        let ps = Command::new("ps")
            .args(["-o", "rss=", "-p", &self.process.as_ref().unwrap().id().to_string()])
            .output();
        String::from_utf8(ps.unwrap().stdout).unwrap().trim().parse().unwrap()
    }

    /// Runs a statement on the database, and returns the first column of its rows.
    pub async fn sql(&self, statement: &str) -> Vec<String> {
        let config: toml::Table =
            fs::read_to_string(self.path("stagehost.toml")).unwrap().parse().unwrap_or_default();
        let own = format!("sqlite:{}", self.path(".stagehost/stagehost.db").display());
        let url = config.get("database").and_then(toml::Value::as_str).unwrap_or(&own);
        Session::once(url, statement).await.unwrap()
    }

    /// The state under a prefix, each as `key=value`.
    pub async fn state(&self, prefix: &str) -> Vec<String> {
        let (pair, within) = ("state_key || '=' || value", format!("state_key LIKE '{prefix}%'"));
        self.sql(&format!("SELECT {pair} FROM state WHERE {within} ORDER BY state_key")).await
    }

    pub async fn stages(&self) -> Vec<Stage> {
        self.client
            .admin()
            .list_stages(ListStagesRequest::default())
            .await
            .unwrap()
            .into_inner()
            .stages
    }

    pub async fn stage(&self, name: &str) -> Stage {
        self.stages().await.into_iter().find(|stage| stage.name == name).unwrap()
    }

    /// Waits until every message is settled, held or behind a pause.
    pub async fn quiet(&self) {
        let is_still = |stage: &Stage| stage.pending == stage.held || !stage.pauses.is_empty();
        until("the stages to go quiet", async || self.stages().await.iter().all(is_still)).await;
    }

    /// Waits until a message waits for a paused stage.
    pub async fn parked_at(&self, stage: &str) {
        until(&format!("a message for {stage}"), async || self.stage(stage).await.pending > 0)
            .await;
    }

    /// Waits until a delivery has failed, and returns why.
    pub async fn retrying(&self, stage: &str) -> String {
        let reason = async || Some(self.stage(stage).await).filter(|stage| stage.retrying > 0);
        eventually(&format!("{stage} to fail"), reason).await.waiting_for
    }

    pub async fn pause(&self, stage: &str) {
        self.pause_in(stage, "", "").await;
    }

    pub async fn pause_in(&self, stage: &str, scope: &str, partition: &str) {
        let request = PauseStageRequest {
            stage: stage.into(),
            scope: scope.into(),
            partition: partition.into(),
            reason: String::new(),
        };
        self.client.admin().pause_stage(request).await.unwrap();
    }

    pub async fn resume(&self, stage: &str) {
        let request = ResumeStageRequest { stage: stage.into(), ..Default::default() };
        assert!(self.client.admin().resume_stage(request).await.unwrap().into_inner().lifted > 0);
    }

    /// `route` is the pipeline, the topic, the partition and perhaps an id, with spaces between.
    pub fn message(&self, route: &str, payload: &Value) -> PublishRequest {
        let mut parts = route.split(' ').map(str::to_owned);
        let [pipeline, topic, partition, id] =
            std::array::from_fn(|_| parts.next().unwrap_or_default());
        PublishRequest {
            pipeline,
            scope: self.scope.clone(),
            topic,
            partition,
            id,
            payload: payload.to_string(),
            delay_ms: 0,
        }
    }

    pub async fn publish(&self, route: &str, payload: Value) {
        self.client.admin().publish(self.message(route, &payload)).await.unwrap();
    }

    /// Stores a message as some other writer might, without the checks of `Publish`. `payload` is SQL.
    pub async fn inject(&mut self, route: &str, payload: &str) {
        let PublishRequest { pipeline, scope, topic, partition, .. } =
            self.message(route, &Value::Null);
        self.kill();
        let columns =
            "seq, pipeline, scope, topic, partition_key, payload, published_at_ms, due_at_ms";
        let values =
            format!("1, '{pipeline}', '{scope}', '{topic}', '{partition}', {payload}, 0, 0");
        self.sql(&format!("INSERT INTO inbox ({columns}) VALUES ({values})")).await;
        self.run().await;
    }

    pub async fn messages(&self, pipeline: &str, topic: &str) -> Vec<Message> {
        let selection =
            Selection { pipeline: pipeline.into(), topic: topic.into(), ..Default::default() };
        let request =
            ListMessagesRequest { selection: Some(selection), limit: 1000, ..Default::default() };
        self.client.admin().list_messages(request).await.unwrap().into_inner().messages
    }

    pub async fn payloads(&self, pipeline: &str, topic: &str) -> Vec<Value> {
        self.messages(pipeline, topic)
            .await
            .iter()
            .map(|message| message.payload.parse().unwrap())
            .collect()
    }

    /// The failure records of all dead letters.
    pub async fn dead_letters(&self) -> Vec<Value> {
        self.quiet().await;
        let records =
            self.sql("SELECT failure FROM messages WHERE failure IS NOT NULL ORDER BY seq").await;
        records.iter().map(|record| record.parse().unwrap()).collect()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- the daemon's log ---\n{}", self.log());
        }
    }
}
