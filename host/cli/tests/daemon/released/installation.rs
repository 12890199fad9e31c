//! Restores the fixture as an installation whose released daemon has been stopped.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::UNIX_EPOCH;

use axum::Router;
use axum::http::HeaderMap;
use axum::routing::post;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use stagehost_testbed::{Database, Kind};

use super::timestamps::TimeShift;
use crate::forges::Server;
use crate::support::Daemon;

/// Longer than the fixture's 10-minute delays, and shorter than the default message retention.
const DOWNTIME_MS: i64 = 15 * 60_000;

const RECEIVER_SECRET: &str = "whsec_YSBrZXkgb2YgdGhpcnR5LXR3byBieXRlcywgdGVzdCE=";

/// Webhook bodies by message id.
type Webhooks = BTreeMap<String, Value>;

pub struct Installation {
    pub daemon: Daemon,
    pub observed: Observed,
    webhooks: Arc<Mutex<Webhooks>>,
    _receiver: Server,
    _database: Database,
}

/// What the released daemon returned and sent while the fixture was recorded.
#[derive(Deserialize)]
pub struct Observed {
    stopped_at_ms: i64,
    /// Relative to the configuration's directory.
    pub mirror_path: String,
    /// Secrets by name.
    pub tokens: BTreeMap<String, String>,
    /// The receiver refused each of these, so each has a reminder.
    pub webhooks: Webhooks,
    pub calls: Vec<RecordedCall>,
}

#[derive(Deserialize)]
pub struct RecordedCall {
    pub method: String,
    pub request: Value,
    pub response: Value,
}

impl Installation {
    /// The daemon is configured, and not started.
    pub async fn restore(kind: Kind) -> Self {
        let observed_json = read_text("observed.json");
        let stopped_at_ms = serde_json::from_str::<Observed>(&observed_json).unwrap().stopped_at_ms;
        let now_ms = i64::try_from(UNIX_EPOCH.elapsed().unwrap().as_millis()).unwrap();
        let shift = TimeShift { from_ms: stopped_at_ms, to_ms: now_ms - DOWNTIME_MS };
        let observed: Observed = serde_json::from_str(&shift.apply(&observed_json)).unwrap();
        let database = restore_database(kind, &shift).await;

        let mut daemon = Daemon::stopped();
        import_repository(&daemon.path("app.git"), "remote.fast-export");
        import_repository(&daemon.path(&observed.mirror_path), "mirror.fast-export");
        fs::create_dir_all(daemon.path("plugin/proto")).unwrap();
        for file in ["plugin/pipeline.toml", "plugin/proto/released.proto", "plugin/worker.wasm"] {
            fs::copy(get_fixture_path(file), daemon.path(file)).unwrap();
        }
        daemon.configure(&format!(
            "database = '{}'\n{}",
            database.url(),
            read_text("stagehost.toml")
        ));

        let webhooks = Arc::default();
        let receiver = start_receiver(Arc::clone(&webhooks));
        daemon.env = vec![
            ("RECEIVER_URL", receiver.url.clone().into()),
            ("RECEIVER_SECRET", RECEIVER_SECRET.into()),
            ("no_proxy", "127.0.0.1".into()),
        ];
        Self { daemon, observed, webhooks, _receiver: receiver, _database: database }
    }

    pub fn webhooks(&self) -> Webhooks {
        self.webhooks.lock().unwrap().clone()
    }

    /// Calls `method` over JSON as the administrator, and asserts that it succeeds.
    pub async fn call(&self, method: &str, request: &Value) -> Value {
        let (status, response) = self.call_with_token(&self.daemon.token(), method, request).await;
        assert_eq!(status, 200, "{method} {request}: {response}");
        response
    }

    /// Returns the HTTP status and the body.
    pub async fn call_with_token(
        &self,
        token: &str,
        method: &str,
        request: &Value,
    ) -> (u16, Value) {
        let url = format!("http://{}/{method}", self.daemon.address());
        let request = reqwest::Client::new().post(url).bearer_auth(token).json(request);
        let response = request.send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// Runs git in the remote repository. `args` are separated by spaces.
    pub fn run_git(&self, args: &str) -> String {
        get_stdout(build_git_command(&self.daemon.path("app.git"), args))
    }
}

/// Returns the SHA-256 of a component, in hex.
pub fn get_component_digest(file: &str) -> String {
    hex::encode(Sha256::digest(read_component(file)))
}

async fn restore_database(kind: Kind, shift: &TimeShift) -> Database {
    let mut rows = shift.apply(&read_text("data.sql"));
    for file in ["batch.wasm.gz", "plugin/worker.wasm"] {
        rows = rows.replace(&format!("{{{file}}}"), &hex::encode(read_component(file)));
    }
    // `data.sql` has standard string and binary literals.
    let rows = match kind {
        Kind::Sqlite => rows,
        Kind::MariaDb | Kind::MySql => {
            format!("SET sql_mode = 'NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES';\n{rows}")
        }
        Kind::Postgres => rows.replace(", X'", r", '\x"),
    };
    let database = Database::start(kind).await.unwrap();
    database.sql(&read_text(&format!("schema.{kind}.sql"))).await.unwrap();
    database.sql(&rows).await.unwrap();
    database
}

fn import_repository(directory: &Path, export_file: &str) {
    fs::create_dir_all(directory).unwrap();
    get_stdout(build_git_command(directory, "init --bare --initial-branch=main"));
    let mut import = build_git_command(directory, "fast-import");
    import.stdin(File::open(get_fixture_path(export_file)).unwrap());
    get_stdout(import);
}

fn build_git_command(directory: &Path, args: &str) -> Command {
    let mut git = Command::new("git");
    git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    git.current_dir(directory).args(args.split(' '));
    git
}

fn get_stdout(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn start_receiver(webhooks: Arc<Mutex<Webhooks>>) -> Server {
    let store_webhook = async move |headers: HeaderMap, body: String| {
        let id = headers["webhook-id"].to_str().unwrap().to_owned();
        webhooks.lock().unwrap().insert(id, body.parse().unwrap());
    };
    Server::start(Router::new().route("/", post(store_webhook)))
}

/// Decompresses `file` if it is compressed.
fn read_component(file: &str) -> Vec<u8> {
    let mut gzip = Command::new("gzip");
    let output = gzip.arg("-dcf").arg(get_fixture_path(file)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn read_text(file: &str) -> String {
    fs::read_to_string(get_fixture_path(file)).unwrap()
}

fn get_fixture_path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/daemon/released/fixture").join(file)
}
