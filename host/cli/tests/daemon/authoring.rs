//! The authors' kit, in folders outside this checkout, and the steps of the tutorial.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::*;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// Projects share their compiled dependencies, and the daemons' compile cache.
const SHARED: [(&str, &str); 2] = [
    ("CARGO_TARGET_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/projects")),
    ("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR")),
];

async fn plugin(folder: &Path, line: &str) -> String {
    let args: Vec<_> = ["plugin"].into_iter().chain(line.split(' ')).collect();
    let output = stagehost(folder, &args, &SHARED).await;
    assert_eq!(output.code, 0, "{line}: {}{}", output.stdout, output.stderr);
    output.stdout
}

/// Whether a language's own tools are here. CI must have them.
fn has(program: &str) -> bool {
    let is_found = which::which(program).is_ok();
    assert!(is_found || std::env::var_os("CI").is_none(), "CI must install {program}");
    if !is_found {
        eprintln!("skipped a test of the authors' kit; install {program} to enable it");
    }
    is_found
}

/// Makes the project `orders`, tests it, and adds its pipeline to a running daemon.
async fn own_pipeline(language: &str) -> (Daemon, PathBuf) {
    let daemon = Daemon::start("").await;
    let project = daemon.path("orders");
    plugin(&daemon.path(""), &format!("new orders --lang {language}")).await;
    assert_eq!(plugin(&project, "test").await, "2 same, 0 different\n");
    plugin(&project, "check").await;

    daemon.configure("[pipelines.orders]\npath = 'orders'");
    daemon.ok("reload").await;
    for items in [2, 500, 3] {
        daemon
            .ok(&format!(r#"topic publish orders/placed {{"customer":"c1","items":{items}}}"#))
            .await;
    }
    assert_eq!(daemon.dead_letters().await[0]["reason"], "too many items");
    assert_has(&daemon.ok("topic peek orders/counted").await, r#"{"customer":"c1","total":5}"#);
    assert_has(&daemon.ok("stage show orders").await, "orders: 2");
    (daemon, project)
}

/// Makes a stage that stands before `validate`, and lands a change through it.
async fn inserted_stage(daemon: &Daemon, language: &str) {
    let project = daemon.path("gate");
    plugin(&daemon.path(""), &format!("new gate --lang {language} --before validate")).await;
    assert_eq!(plugin(&project, "test").await, "1 same, 0 different\n");
    plugin(&project, "check").await;
    daemon.configure(&format!("{FAKE}[pipelines.merge-queue.stages.gate]\nbefore = 'validate'\ncomponent = 'gate/gate.wasm'"));
    daemon.ok("reload").await;
    daemon.lands(&daemon.land("a").await).await;
}

#[tokio::test]
async fn a_python_project_builds_passes_and_runs() {
    if has("python3") {
        inserted_stage(&own_pipeline("python").await.0, "python").await;
    }
}

#[tokio::test]
async fn a_javascript_project_builds_passes_and_runs() {
    if has("npm") {
        inserted_stage(&own_pipeline("js").await.0, "js").await;
    }
}

#[tokio::test]
async fn a_rust_project_builds_passes_and_is_swapped_on_save() {
    let (daemon, project) = own_pipeline("rust").await;
    let edit = |old: &str, new: &str| {
        let source = project.join("src/lib.rs");
        fs::write(&source, fs::read_to_string(&source).unwrap().replace(old, new)).unwrap();
    };
    let mut dev = tokio::process::Command::from(command(&project));
    dev.args(["plugin", "dev", "--config", "../stagehost.toml"])
        .envs(SHARED)
        .stdout(std::process::Stdio::null());
    let _dev = dev
        .stderr(fs::File::create(daemon.path("dev.log")).unwrap())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let first = daemon.serving("orders").await;
    edit("+ order.items", "+ mistake");
    until("the compiler's words", async || {
        fs::read_to_string(daemon.path("dev.log")).unwrap().contains("cargo failed")
    })
    .await;
    fs::write(project.join("src/block.rs"), "pub const TIMES: u32 = 2;").unwrap();
    edit("mod contract {", "mod block;\nmod contract {");
    edit("+ mistake", "+ block::TIMES * order.items");
    until("the swap", async || daemon.serving("orders").await != first).await;
    let first = daemon.serving("orders").await;
    fs::write(project.join("src/block.rs"), "pub const TIMES: u32 = 10;").unwrap();
    until("the swap", async || daemon.serving("orders").await != first).await;
    daemon.ok(r#"topic publish orders/placed {"customer":"c1","items":1}"#).await;
    daemon.quiet().await;
    assert_eq!(daemon.payloads("orders", "counted").await.pop().unwrap()["total"], 15);

    let publishes = json!([{ "payload": { "total": 0 } }]);
    let outcome = json!({ "decision": "ack", "publishes": publishes, "writes": {} });
    let case = json!({ "topic": "placed", "payload": { "customer": "c1" }, "outcome": outcome });
    fs::write(project.join("tests/adds-to-the-total.json"), case.to_string()).unwrap();
    edit("(Some(5), 2)", "(Some(50), 2)");
    let failed = stagehost(&project, &["plugin", "test"], &SHARED).await;
    assert_eq!(failed.code, 1);
    assert_has(
        &failed.stdout,
        "decision: \"ack\" -> \"publish\"\n  writes.total/c1: nothing -> 0\n1 same",
    );
}

#[tokio::test]
async fn the_tutorials_policy_keeps_changes_from_a_protected_path() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    let (project, example) = (daemon.path("policy"), Path::new(ROOT).join("examples/policy"));
    plugin(&daemon.path(""), "new policy --lang rust --before batch").await;
    assert_eq!(plugin(&project, "test").await, "1 same, 0 different\n");
    for file in ["plugin.toml", "src/lib.rs", "tests/refuses.json"] {
        fs::write(project.join(file), fs::read(example.join(file)).unwrap()).unwrap();
    }
    assert_eq!(plugin(&project, "test").await, "2 same, 0 different\n");
    plugin(&project, "check").await;

    let bundled = daemon.serving("batch").await;
    daemon.configure(
        &(repo.tested_queue() + &fs::read_to_string(example.join("stagehost.toml")).unwrap()),
    );
    daemon.ok("reload").await;
    repo.branch("leak", &["secrets/key=1"]);
    repo.branch("docs", &["README=1"]);
    assert_has(&daemon.refused("land leak --wait").await, "secrets/key is protected");
    daemon.ok("land docs --wait").await;
    assert_eq!(
        (repo.log("%s"), daemon.serving("batch").await),
        (vec!["README=1".to_owned()], bundled)
    );
}

#[test]
fn the_tutorial_shows_the_files_that_are_tested() {
    let read = |path: &str| fs::read_to_string(Path::new(ROOT).join(path)).unwrap();
    let policy = ["plugin.toml", "src/lib.rs", "tests/refuses.json", "stagehost.toml"]
        .map(|file| read(&format!("examples/policy/{file}")));
    let own = ["pipeline/proto/orders.proto", "pipeline/pipeline.toml", "rust/src/lib.rs"];
    for file in policy
        .into_iter()
        .chain(own.map(|file| read(&format!("examples/{file}")).replace("example", "orders")))
    {
        assert_has(&read("docs/tutorial.md"), &file);
    }
}

#[test]
fn the_sdk_can_be_packaged() {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    let packaged = cargo
        .args(["package", "--allow-dirty", "--package", "stagehost-sdk"])
        .current_dir(ROOT)
        .envs(SHARED)
        .output()
        .unwrap();
    assert!(packaged.status.success(), "{}", String::from_utf8_lossy(&packaged.stderr));
}

#[tokio::test]
async fn a_name_that_cannot_work_is_refused_and_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    for (name, cause) in [
        ("type", "keyword"),
        ("merge-queue", "clashes"),
        ("land --before batch", "clashes"),
        ("../up", "lower-case"),
    ] {
        let line = format!("plugin new --lang rust {name}");
        let output = stagehost(folder.path(), &line.split(' ').collect::<Vec<_>>(), &[]).await;
        assert_has(&output.stderr, cause);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
