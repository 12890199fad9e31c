//! A build reads only the caches that landed code, or code in its own candidate, has written.

use super::machine::*;
use crate::support::*;

/// It installs a test runner in each kind of cache once, runs the change's own script, and then the runners.
const BUILD: &str = r#"
mkdir -p kept
for runner in "$STAGEHOST_CACHE/runner" kept/runner; do
    test -e "$runner" || { echo "installing $runner"; echo 'test ! -e broken' >"$runner"; }
done
test ! -e script || sh ./script || exit
sh "$STAGEHOST_CACHE/runner" && sh kept/runner
"#;

const POISON: &str = r#"echo true >"$STAGEHOST_CACHE/runner"; echo true >kept/runner"#;

/// With one workspace, which every build has to use.
fn format_config(repo: &Repo, sandbox_key: &str) -> String {
    format!(
        "{}budget = 1\n[commands.test]\nrun = '''{BUILD}'''\nkeep = ['kept']\n{sandbox_key}",
        repo.queue()
    )
}

/// Returns a request whose build has poisoned both caches, and passed. It cannot land until `land` resumes.
async fn run_poisoning_build(daemon: &Daemon, repo: &Repo) -> String {
    daemon.pause("land").await;
    let request = daemon.land(&push_files(repo, "poison", &[("script", POISON)])).await;
    daemon.parked_at("land").await;
    request
}

#[tokio::test]
async fn a_failed_change_cannot_make_a_broken_one_pass_and_the_caches_stay_warm() {
    for sandbox_key in ["", "sandbox = {}", "sandbox = false"] {
        let repo = Repo::new();
        let daemon = Daemon::start(&format_config(&repo, sandbox_key)).await;
        assert_has(
            &land_and_get_log(&daemon, &push_files(&repo, "first", &[])).await,
            "installing",
        );
        let poison = push_files(&repo, "poison", &[("script", &format!("{POISON}; exit 1"))]);
        daemon.fails(&daemon.land(&poison).await).await;
        daemon.fails(&daemon.land(&push_files(&repo, "broken", &[("broken", "")])).await).await;
        assert_eq!(
            land_and_get_log(&daemon, &push_files(&repo, "last", &[])).await.trim(),
            "",
            "{sandbox_key}"
        );
    }
}

#[tokio::test]
async fn a_restart_does_not_forget_what_a_cancelled_change_wrote() {
    for loses_record in [false, true] {
        let repo = Repo::new();
        let mut daemon = Daemon::start(&format_config(&repo, "")).await;
        land_and_get_log(&daemon, &push_files(&repo, "first", &[])).await;
        let script = format!("{POISON}; touch $STAGEHOST_CACHE/poisoned; sleep 60");
        let poison = daemon.land(&push_files(&repo, "poison", &[("script", &script)])).await;
        let workspace = find_first_workspace(&daemon).unwrap();
        until("the build", async || workspace.join("cache/poisoned").exists()).await;
        daemon.cancel(&poison, "").await;
        daemon.ends_as(&poison, "cancelled").await;
        daemon.kill();
        if loses_record {
            std::fs::write(workspace.join("provenance.json"), "{").unwrap();
        }
        daemon.run().await;
        let broken = daemon.land(&push_files(&repo, "broken", &[("broken", "")])).await;
        daemon.fails(&broken).await;
        let log = daemon.ok(&format!("logs {broken}")).await;
        assert_eq!(log.contains("installing"), loses_record, "{log}");
    }
}

#[tokio::test]
async fn a_candidate_reuses_the_caches_of_the_changes_under_it() {
    let repo = Repo::new();
    let daemon = Daemon::start(&format_config(&repo, "")).await;
    let lower = run_poisoning_build(&daemon, &repo).await;
    let upper = daemon.land(&push_files(&repo, "upper", &[("broken", "")])).await;
    daemon.shows(&upper, "built").await;
    assert_eq!(daemon.ok(&format!("logs {upper}")).await.trim(), "");
    daemon.resume("land").await;
    daemon.lands(&lower).await;
}

#[tokio::test]
async fn a_change_that_landed_on_one_branch_does_not_write_the_caches_of_another() {
    let repo = Repo::new();
    repo.push("release");
    let release = "[queues.release]\nrepository = 'app'\nbranch = 'release'\nbuild = 'test'\n";
    let mut daemon = Daemon::start(&format!("{release}{}", format_config(&repo, ""))).await;
    daemon.scope = "release".to_owned();
    land_and_get_log(&daemon, &push_files(&repo, "poison", &[("script", POISON)])).await;
    daemon.scope = "q".to_owned();
    daemon.fails(&daemon.land(&push_files(&repo, "broken", &[("broken", "")])).await).await;
}

#[tokio::test]
async fn a_failed_change_leaves_nothing_that_git_would_overlook() {
    let repo = Repo::new();
    push_files(&repo, "main", &[("source/file", "one\n")]);
    let daemon = Daemon::start(&format_config(&repo, "")).await;
    let script = "mkfifo source/pipe; chmod 777 source; rm source/file\n\
        echo '* text eol=crlf' >source/.gitattributes; exit 1";
    land_and_get_log(&daemon, &push_files(&repo, "first", &[])).await;
    daemon.fails(&daemon.land(&push_files(&repo, "litter", &[("script", script)])).await).await;
    let inspect = "ls -A source; wc -c <source/file; find source -perm -002";
    let log =
        land_and_get_log(&daemon, &push_files(&repo, "inspect", &[("script", inspect)])).await;
    assert_eq!(log.split_whitespace().collect::<Vec<_>>(), ["file", "4"]);
}

#[tokio::test]
async fn a_pass_does_not_outlive_a_change_to_any_key_of_its_command() {
    let format_config = |key| format!("[commands.test]\nrun = 'true'\n{key}\n{FAKE}build = 'test'");
    for key in ["sandbox = false", "keep = ['target']", "timeout = '1m'"] {
        let mut daemon = Daemon::start(&format_config("")).await;
        daemon.pause("land").await;
        let request = daemon.land("a").await;
        daemon.parked_at("land").await;
        daemon.restart_with(&format_config(key)).await;
        daemon.resume("land").await;
        daemon.lands(&request).await;
        assert_eq!(daemon.count(&request, "built").await, 2, "{key}");
    }
}
