//! Other people's text stays text.

use crate::support::*;

/// A branch's name may hold all of these.
pub const BRANCH: &str =
    "--upload-pack=x;$(touch${IFS}pwned)`id`<img/src=x/onerror=alert(1)>'\"\u{202e}";
/// It sets a terminal's title, clears its screen, forges a line of the log and opens a script.
pub const OUTPUT: &str =
    r"printf '\033]0;title\007\033[2J\302\2332J<script>document.title=1</script>\rINFO forged\n'";

#[tokio::test]
async fn branch_names_reasons_and_build_output_reach_no_shell_and_no_terminal() {
    let repo = Repo::new();
    repo.branch("plain", &["a.txt=1"]);
    repo.git(&["update-ref", &format!("refs/heads/{BRANCH}"), "refs/heads/plain"]);
    let run = toml::Value::from(format!("echo $SQ_HEAD_URIS; {OUTPUT}; test ! -e a.txt"));
    let daemon = Daemon::start(&format!("[commands.test]\nrun = {run}\n{}", repo.queue())).await;
    let mut printed = daemon.cli(&["land", "--wait", "--", BRANCH]).await;
    assert_has(&printed.stderr, "<script>document.title=1</script>");
    daemon.cli(&["queue", "pause", "--reason", "\x1b[31mred\u{9b}\nINFO forged"]).await;
    daemon.cli(&["land", "--", BRANCH]).await;

    for line in [
        "status",
        "status q/1",
        "list",
        "history q/1",
        "logs q/1",
        "audit",
        "topic peek merge-queue/log",
        "state scan merge-queue",
        "state get merge-queue branch",
    ] {
        printed.stdout += &(daemon.ok(line).await + &daemon.ok(&format!("{line} --json")).await);
    }
    let all = printed.stdout + &printed.stderr + &daemon.log();
    assert_has(&all, "$(touch${IFS}pwned)");
    assert_eq!(all.chars().find(|c| (c.is_control() && *c != '\n') || *c == '\u{202e}'), None);
    assert!(!daemon.log().contains("\nINFO forged"));
    let files = walkdir::WalkDir::new(daemon.path(""))
        .into_iter()
        .chain(walkdir::WalkDir::new(repo.path()));
    assert!(files.flatten().all(|file| file.file_name() != "pwned"));
}
