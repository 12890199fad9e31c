//! Cases in which a strategy must agree with git, or must differ from it.

use std::fs;

use stagehost_api::Strategy;

use crate::runway::{merge, with_repo};
use crate::support::*;

const CONTENT_STRATEGIES: [&str; 3] = ["REBASE", "SQUASH_REBASE", "MERGE"];

fn read_file(repo: &Repo, path: &str) -> String {
    repo.git(&["show", &format!("main:{path}")])
}

/// Runs git commands on a new branch, cut from `base`, and returns its URI.
fn script_branch(repo: &Repo, base: &str, name: &str, commands: &[&[&str]]) -> String {
    repo.branch_from(base, name, &[]);
    for command in commands {
        repo.work(command);
    }
    repo.push(name)
}

/// Appends a line to a file of the clone, and commits it.
fn append_line(repo: &Repo, path: &str, line: &str) {
    let path = repo.beside("clone").join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + line + "\n").unwrap();
    repo.work(&["add", "--all"]);
    repo.work(&["commit", "--message", line]);
}

#[tokio::test]
async fn squash_does_not_revert_a_landed_fix_that_the_change_cherry_picked() {
    for (fix_strategy, picks_first) in
        [("REBASE", false), ("SQUASH_REBASE", false), ("REBASE", true), ("SQUASH_REBASE", true)]
    {
        let (daemon, repo) = with_repo("").await;
        let fix = repo.branch("fix", &["shared=fixed"]);
        repo.branch("feature", if picks_first { &[] } else { &["before=1"] });
        repo.work(&["cherry-pick", "-x", "fix"]);
        repo.work(&["revert", "--no-edit", "HEAD"]);
        repo.commit("after=1");
        let feature = repo.push("feature");
        merge(&daemon, fix_strategy, &[&fix]).await.unwrap();
        merge(&daemon, "SQUASH_REBASE", &[&feature]).await.unwrap();
        assert_eq!(read_file(&repo, "shared"), "fixed");
        assert_eq!(read_file(&repo, "after"), "1");
    }
}

#[tokio::test]
async fn revert_on_a_branch_that_the_queue_squashed_lands() {
    for strategy in CONTENT_STRATEGIES {
        let (daemon, repo) = with_repo("").await;
        let lower = repo.branch("lower", &["shared=lower", "kept=1"]);
        let upper = repo.branch_from("lower", "upper", &["shared=one added=1"]);
        merge(&daemon, "SQUASH_REBASE", &[&lower]).await.unwrap();
        merge(&daemon, strategy, &[&upper]).await.unwrap();
        assert_eq!(repo.rev("main^{tree}"), repo.rev("upper^{tree}"), "{strategy}");
    }
}

#[tokio::test]
async fn revert_on_a_branch_that_was_squashed_by_hand_is_refused_as_ambiguous() {
    let (daemon, repo) = with_repo("").await;
    repo.branch("lower", &["shared=lower", "kept=1"]);
    let upper = repo.branch_from("lower", "upper", &["shared=one added=1"]);
    repo.branch("main", &["shared=lower kept=1"]);
    for strategy in ["SQUASH_REBASE", "MERGE"] {
        let reason = merge(&daemon, strategy, &[&upper]).await.unwrap_err();
        assert_has(&reason, "unclear whether the branch should keep that; rebase it");
    }
    let rebased = script_branch(&repo, "upper", "upper", &[&["rebase", "--onto", "main", "lower"]]);
    merge(&daemon, "SQUASH_REBASE", &[&rebased]).await.unwrap();
    assert_eq!(read_file(&repo, "shared"), "one");
}

#[tokio::test]
async fn change_that_brings_only_history_reaches_the_branch_or_is_refused() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    let land =
        async |strategy, uri: &str| daemon.ended(&daemon.land_as(strategy, &[uri]).await).await;
    repo.branch("release", &["version=1"]);
    let ours = script_branch(&repo, "main", "ours", &[&["merge", "--no-ff", "-sours", "release"]]);
    for strategy in [Strategy::Rebase, Strategy::SquashRebase] {
        assert_has(&land(strategy, &ours).await.last_error, "land it with MERGE");
    }
    assert_eq!(land(Strategy::Merge, &ours).await.status, "landed");
    repo.git(&["merge-base", "--is-ancestor", "release", "main"]);
    assert_eq!(repo.files(), ["shared"]);

    for strategy in [Strategy::Rebase, Strategy::Merge, Strategy::SquashRebase] {
        let name = strategy.as_str_name();
        let empty = script_branch(&repo, "main", name, &[&["commit", "--allow-empty", "-m", name]]);
        let summary = land(strategy, &empty).await;
        let is_on_branch =
            repo.git(&["log", "--format=%s", "main"]).lines().any(|line| line == name);
        assert_eq!(is_on_branch, strategy != Strategy::SquashRebase, "{name}");
        assert_eq!(summary.status == "landed", is_on_branch, "{summary:?}");
    }
}

#[tokio::test]
async fn change_whose_content_the_branch_no_longer_has_is_not_reported_as_landed() {
    let (daemon, repo) = with_repo("").await;
    let merged = repo.branch("merged", &["shared=merged"]);
    merge(&daemon, "MERGE", &[&merged]).await.unwrap();
    repo.branch("main", &["shared=one"]);
    for strategy in CONTENT_STRATEGIES {
        assert_has(
            &merge(&daemon, strategy, &[&merged]).await.unwrap_err(),
            "has undone its changes",
        );
    }
    let rebased = repo.branch("rebased", &["shared=rebased"]);
    merge(&daemon, "REBASE", &[&rebased]).await.unwrap();
    repo.branch("main", &["shared=edited"]);
    assert_has(
        &merge(&daemon, "REBASE", &[&rebased]).await.unwrap_err(),
        "changed their lines since",
    );
}

/// Lands `lower`, which edits `shared`, adds `first` and then edits that.
async fn land_lower(strategy: &str) -> (Daemon, Repo) {
    let (daemon, repo) = with_repo("").await;
    let lower = repo.branch("lower", &["shared=lower first=1", "first=2 second=1"]);
    merge(&daemon, strategy, &[&lower]).await.unwrap();
    (daemon, repo)
}

/// Reverts all of `lower` with one commit.
fn revert_lower(repo: &Repo) {
    let restore = ["read-tree", "--reset", "-u", "lower~2"];
    script_branch(repo, "main", "main", &[&restore, &["commit", "--message", "Revert"]]);
}

#[tokio::test]
async fn reverted_change_with_a_fix_lands_whole_or_is_refused() {
    for strategy in ["SQUASH_REBASE", "MERGE", "REBASE"] {
        let (daemon, repo) = land_lower("REBASE").await;
        revert_lower(&repo);
        let mut fixed = repo.branch_from("lower", "fixed", &["fix=1"]);
        if strategy == "REBASE" {
            let reason = merge(&daemon, strategy, &[&fixed]).await.unwrap_err();
            assert_has(&reason, "`git rebase --reapply-cherry-picks` to keep them");
            let advice = ["rebase", "--reapply-cherry-picks", "main"];
            fixed = script_branch(&repo, "fixed", "fixed", &[&advice]);
        }
        merge(&daemon, strategy, &[&fixed]).await.unwrap();
        assert_eq!(repo.files(), ["first", "fix", "second", "shared"], "{strategy}");
    }
}

#[tokio::test]
async fn revert_is_noticed_after_its_lines_have_changed_again() {
    for first_strategy in ["REBASE", "SQUASH_REBASE"] {
        let (daemon, repo) = land_lower(first_strategy).await;
        revert_lower(&repo);
        let tip = repo.branch("main", &["shared=edited"]);
        let fixed = repo.branch_from("lower", "fixed", &["fix=1"]);
        for strategy in CONTENT_STRATEGIES {
            merge(&daemon, strategy, &[&fixed]).await.unwrap_err();
        }
        assert!(tip.ends_with(&repo.rev("main")));
    }
}

#[tokio::test]
async fn reverted_change_that_no_longer_applies_is_refused_with_that_cause() {
    let (daemon, repo) = land_lower("REBASE").await;
    revert_lower(&repo);
    repo.branch("main", &["shared=edited"]);
    let lower = repo.branch_from("lower", "lower", &[]);
    assert_has(
        &merge(&daemon, "REBASE", &[&lower]).await.unwrap_err(),
        "changed their lines since",
    );
}

#[tokio::test]
async fn merged_change_that_was_reverted_is_not_reported_as_landed() {
    let (daemon, repo) = land_lower("MERGE").await;
    revert_lower(&repo);
    let lower = repo.branch_from("lower", "lower", &[]);
    for strategy in CONTENT_STRATEGIES {
        assert_has(
            &merge(&daemon, strategy, &[&lower]).await.unwrap_err(),
            "has undone its changes",
        );
    }
}

#[tokio::test]
async fn stacked_change_does_not_restore_a_file_that_the_branch_removed_or_renamed() {
    for (strategy, command, expected) in [
        ("REBASE", &["rm", "second"][..], &["first", "shared", "upper"][..]),
        ("REBASE", &["mv", "second", "third"], &["first", "shared", "third", "upper"]),
        ("SQUASH_REBASE", &["mv", "second", "third"], &["first", "shared", "third", "upper"]),
    ] {
        let (daemon, repo) = land_lower(strategy).await;
        script_branch(&repo, "main", "main", &[command, &["commit", "--message", "Clean up"]]);
        let upper = repo.branch_from("lower", "upper", &["upper=1"]);
        merge(&daemon, strategy, &[&upper]).await.unwrap();
        assert_eq!(repo.files(), expected, "{strategy}");
    }
}

#[tokio::test]
async fn stacked_change_that_merged_the_branch_lands() {
    for strategy in CONTENT_STRATEGIES {
        let (daemon, repo) = with_repo("").await;
        let lower = repo.branch("lower", &["shared=1"]);
        repo.branch_from("lower", "upper", &["shared=2"]);
        repo.branch("main", &["other=1"]);
        let upper = script_branch(&repo, "upper", "upper", &[&["merge", "--no-edit", "main"]]);
        merge(&daemon, "REBASE", &[&lower]).await.unwrap();
        merge(&daemon, strategy, &[&upper]).await.unwrap();
        assert_eq!(repo.rev("main^{tree}"), repo.rev("upper^{tree}"), "{strategy}");
    }
}

#[tokio::test]
async fn merge_drivers_come_from_the_target_branch_only() {
    for strategy in CONTENT_STRATEGIES {
        let (daemon, repo) = with_repo("").await;
        repo.branch("main", &["docs/CHANGELOG.md=0 NEWS=0"]);
        append_line(&repo, "docs/.gitattributes", "CHANGELOG.md merge=union");
        repo.push("main");
        let [first, second, selfish] = ["first", "second", "selfish"].map(|name| {
            repo.branch(name, &[]);
            if name == "selfish" {
                append_line(&repo, ".gitattributes", "NEWS merge=union");
            }
            if name != "second" {
                append_line(&repo, "NEWS", name);
            }
            append_line(&repo, "docs/CHANGELOG.md", name);
            repo.push(name)
        });
        merge(&daemon, strategy, &[&first]).await.unwrap();
        merge(&daemon, strategy, &[&second]).await.unwrap();
        assert_eq!(read_file(&repo, "docs/CHANGELOG.md"), "0\nfirst\nsecond");
        assert_has(&merge(&daemon, strategy, &[&selfish]).await.unwrap_err(), "conflict in NEWS:");
    }
}

#[tokio::test]
async fn external_merge_driver_does_not_run() {
    let repo = Repo::new();
    let marker = repo.beside("driver-ran");
    let config = format!("[merge \"custom\"]\ndriver = touch {}\n", marker.display());
    fs::write(repo.beside(".gitconfig"), config).unwrap();
    let mut daemon = Daemon::stopped();
    daemon.configure(&repo.tested_queue());
    daemon.env = vec![("GIT_CONFIG_GLOBAL", repo.beside(".gitconfig").into())];
    daemon.run().await;
    append_line(&repo, ".gitattributes", "shared merge=custom");
    repo.push("main");
    let change = repo.branch("a", &["shared=a"]);
    repo.branch("main", &["shared=main"]);
    assert_has(&daemon.fails(&daemon.land(&change).await).await, "conflict in shared");
    assert!(!marker.exists());
}

#[tokio::test]
async fn rewritten_commit_keeps_its_author_and_message_byte_for_byte() {
    let (daemon, repo) = with_repo("").await;
    let long_message = "words ".repeat(12_000);
    let cases: [(&[u8], &[u8]); 4] = [
        (b"No Email <> 1700000000 +0130", b"\nplain\n"),
        (b"Andr\xe9 <a@example.invalid> 1700000000 -0800", b"\ncaf\xe9\n"),
        (b"Andr\xe9 <a@example.invalid> 1700000000 +0000", b"encoding ISO-8859-1\n\ncaf\xe9"),
        (b"Wordy <w@example.invalid> 1700000000 +0000", &[b"\n", long_message.as_bytes()].concat()),
    ];
    for strategy in ["REBASE", "SQUASH_REBASE"] {
        for (index, (author, rest)) in cases.into_iter().enumerate() {
            repo.branch("a", &[&format!("{strategy}={index}")]);
            let headers = repo.work(&["log", "-1", "--format=tree %T%nparent %P"]);
            let committer = b"\ncommitter c <c@example.invalid> 1700000000 +0000\n";
            let object = [headers.as_bytes(), b"\nauthor ", author, committer, rest].concat();
            fs::write(repo.beside("object"), object).unwrap();
            let id = repo.work(&["hash-object", "-t", "commit", "-w", "../object"]);
            repo.work(&["reset", &id]);
            merge(&daemon, strategy, &[&repo.push("a")]).await.unwrap();

            let mut cat_file = std::process::Command::new("git");
            cat_file.args(["cat-file", "commit", "main"]).current_dir(repo.path());
            let landed = cat_file.output().unwrap().stdout;
            let mut lines = landed.splitn(5, |byte| *byte == b'\n').skip(2);
            assert_eq!(lines.next().unwrap(), [b"author ", author].concat());
            assert_eq!(lines.nth(1).unwrap(), rest);
        }
    }
}

#[tokio::test]
async fn squash_keeps_the_messages_trailers_and_author() {
    let (daemon, repo) = with_repo("").await;
    repo.branch("a", &[]);
    let commit = |name: &str, message: &str| {
        repo.commit(&format!("{name}=1"));
        let author = format!("--author={name} <{name}@example.invalid>");
        repo.work(&["commit", "--amend", &author, "--message", message]);
    };
    let sign_off = "Signed-off-by: owner <owner@example.invalid>";
    commit("owner", &format!("Add a parser\n\nWhy it is needed.\n\nFixes: #7\n{sign_off}"));
    commit("helper", &format!("Fix a typo\n\n{sign_off}\n(cherry picked from commit 1234567)"));
    repo.push("a");
    repo.branch("main", &["other=1"]);
    let updated = script_branch(&repo, "a", "a", &[&["merge", "--no-edit", "main"]]);
    merge(&daemon, "SQUASH_REBASE", &[&updated]).await.unwrap();
    let expected = format!(
        "owner\nAdd a parser\n\nWhy it is needed.\n\nFix a typo\n\n(cherry picked from commit 1234567)\n\n\
         Fixes: #7\n{sign_off}\nCo-authored-by: helper <helper@example.invalid>"
    );
    assert_eq!(repo.git(&["log", "-1", "--format=%an%n%B", "main"]), expected);

    repo.branch("wordy", &["wordy=1", "wordy=2"]);
    repo.work(&["commit", "--amend", "--message", &"words ".repeat(12_000)]);
    let reason = merge(&daemon, "SQUASH_REBASE", &[&repo.push("wordy")]).await.unwrap_err();
    assert_has(&reason, "64 KiB or more");
}

#[tokio::test]
async fn two_bumps_of_a_submodule_merge_to_the_descendant() {
    let submodule = Repo::new();
    for (base, name) in [("main", "child"), ("child", "grandchild"), ("main", "diverged")] {
        submodule.branch_from(base, name, &[&format!("{name}=1")]);
    }
    for strategy in CONTENT_STRATEGIES {
        let (daemon, repo) = with_repo("").await;
        let bump = |name: &str| {
            let entry = format!("160000,{},lib/module", submodule.rev(name));
            let update = ["update-index", "--add", "--cacheinfo", &entry];
            script_branch(&repo, "main", name, &[&update, &["commit", "--message", name]])
        };
        let url = submodule.path().display().to_string();
        let modules = format!("[submodule \"m\"]\npath = lib/module\nurl = {url}");
        append_line(&repo, ".gitmodules", &modules);
        repo.push("main");
        bump("main");
        let [child, grandchild, diverged] = ["child", "grandchild", "diverged"].map(bump);
        merge(&daemon, strategy, &[&child]).await.unwrap();
        merge(&daemon, strategy, &[&grandchild]).await.unwrap();
        assert_eq!(repo.rev("main:lib/module"), submodule.rev("grandchild"));
        assert_has(
            &merge(&daemon, strategy, &[&diverged]).await.unwrap_err(),
            "conflict in lib/module",
        );
    }
}

/// A daemon whose `git` logs each invocation, and then runs `hook`.
async fn start_with_git_wrapper(repo: &Repo, hook: &str) -> Daemon {
    let bin_directory = repo.beside("bin");
    fs::create_dir(&bin_directory).unwrap();
    let directory = repo.beside("").display().to_string();
    let git = which::which("git").unwrap();
    let script = format!("d={directory}\necho \"$*\" >>$d/calls\n{hook}\nexec {git:?} \"$@\"");
    write_script(&bin_directory.join("git"), &script);
    let mut daemon = Daemon::stopped();
    daemon.configure(&repo.tested_queue());
    let path = format!("{}:{}", bin_directory.display(), std::env::var("PATH").unwrap());
    daemon.env = vec![("PATH", path.into())];
    daemon.run().await;
    daemon
}

fn count_git_calls(repo: &Repo, text: &str) -> usize {
    let calls = fs::read_to_string(repo.beside("calls")).unwrap_or_default();
    calls.lines().filter(|call| call.contains(text)).count()
}

#[tokio::test]
async fn commits_that_were_cherry_picked_and_edited_cost_no_process_each() {
    const COMMIT_COUNT: usize = 60;
    let repo = Repo::new();
    let edits: Vec<_> = (0..COMMIT_COUNT).map(|index| format!("file-{index}=1")).collect();
    repo.branch("a", &edits.iter().map(String::as_str).collect::<Vec<_>>());
    let change = repo.branch_from("a", "a", &["new=1"]);
    repo.branch("main", &["other=1"]);
    repo.work(&["cherry-pick", "main..a~"]);
    repo.commit(&edits.join(" ").replace("=1", "=2"));
    repo.push("main");
    let daemon = start_with_git_wrapper(&repo, "").await;
    daemon.lands(&daemon.land(&change).await).await;
    assert_eq!(repo.log("%s").last().unwrap(), "new=1");
    assert!(count_git_calls(&repo, "") < COMMIT_COUNT, "{} processes", count_git_calls(&repo, ""));
}

#[tokio::test]
async fn cancel_interrupts_a_long_rebase() {
    let repo = Repo::new();
    let edits: Vec<_> = (0..30).map(|index| format!("file-{index}=1")).collect();
    let long = repo.branch("long", &edits.iter().map(String::as_str).collect::<Vec<_>>());
    repo.branch("main", &["other=1"]);
    let gate = r#"case "$*" in *merge-tree*) until [ -e $d/open ] || [ ! -d $d ]; do sleep 0.02; done; esac"#;
    let daemon = start_with_git_wrapper(&repo, gate).await;
    let request = daemon.land(&long).await;
    until("the first merge", async || count_git_calls(&repo, "merge-tree") == 1).await;
    daemon.cancel(&request, "").await;
    daemon.ends_as(&request, "cancelled").await;
    until("Runway to record the cancel", async || !daemon.state("cancelled/").await.is_empty())
        .await;
    fs::write(repo.beside("open"), "").unwrap();
    daemon.lands(&daemon.land(&repo.branch("next", &["next=1"])).await).await;
    assert_eq!(count_git_calls(&repo, "merge-tree"), 1);
}
