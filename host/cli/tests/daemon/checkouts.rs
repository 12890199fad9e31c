//! What a local build finds around it: submodules, a sandbox, signed commits.

use std::fs;
use std::process::Command;

use crate::support::*;

fn queue(repo: &Repo, script: &str, more: &str) -> String {
    format!("{}[commands.test]\nrun = '''set -ex\n{script}'''\n{more}", repo.queue())
}

/// Pushes a commit as a code host keeps a fork's, on no branch.
#[cfg(target_os = "linux")]
fn from_fork(repo: &Repo, number: u32, edits: &str) -> String {
    let uri = repo.branch("fork", &[edits]);
    repo.work(&["push", "origin", &format!("HEAD:refs/pull/{number}/head"), ":fork"]);
    uri.replace("heads%2Ffork", &format!("pull%2F{number}%2Fhead"))
}

pub fn add_submodule(repo: &Repo, path: &str, url: &str, commit: &str) {
    for (key, value) in [("path", path), ("url", url)] {
        repo.work(&["config", "--file=.gitmodules", &format!("submodule.{path}.{key}"), value]);
    }
    fs::create_dir_all(repo.beside("clone").join(path)).unwrap();
    repo.work(&["update-index", "--add", "--cacheinfo", &format!("160000,{commit},{path}")]);
    repo.commit(&format!("uses={commit}"));
}

#[tokio::test]
async fn submodules_are_in_the_build_and_land_intact() {
    let (repo, outer, inner) = (Repo::new(), Repo::new(), Repo::new());
    add_submodule(&outer, "inner", inner.path().to_str().unwrap(), &inner.rev("main"));
    outer.push("main");
    std::os::unix::fs::symlink(outer.path(), repo.beside("outer.git")).unwrap();
    let script = "test -e lib/outer/inner/shared -a ! -e lib/outer/left; git -C lib/outer log -1; touch lib/outer/left";
    let names_inner = format!("[repositories.inner]\nurl = {:?}\n", inner.path());
    let mut daemon = Daemon::start(&queue(&repo, script, &names_inner)).await;
    let propose = |name: &str, url: &str, commit: &str| {
        repo.branch(name, &[]);
        add_submodule(&repo, "lib/outer", url, commit);
        repo.push(name)
    };
    daemon.lands(&daemon.land(&propose("add", "../outer.git", &outer.rev("main"))).await).await;
    daemon.lands(&daemon.land(&repo.branch("again", &["a=1"])).await).await;
    assert_eq!(repo.rev("main:lib/outer"), outer.rev("main"));
    assert_has(
        &daemon.fails(&daemon.land(&propose("lost", "../outer.git", &"1".repeat(40))).await).await,
        "has no commit 1111",
    );
    assert_has(
        &daemon.fails(&daemon.land(&propose("typo", "../otuer.git", &"2".repeat(40))).await).await,
        "cannot be fetched",
    );

    let local = propose("local", outer.path().to_str().unwrap(), &outer.rev("main"));
    assert_has(&daemon.fails(&daemon.land(&local).await).await, "is a path on the queue's host");

    for (name, update) in [("broken", "checkout"), ("optional", "none")] {
        outer.work(&["config", "--file=.gitmodules", "submodule.private.update", update]);
        add_submodule(&outer, "private", "/no/such/repository", &"3".repeat(40));
        outer.push("main");
        let ended = daemon
            .ended(&daemon.land(&propose(name, "../outer.git", &outer.rev("main"))).await)
            .await;
        assert_eq!(ended.status == "landed", update == "none", "{ended:?}");
    }

    if cfg!(target_os = "linux") {
        daemon.restart_with(&queue(&repo, script, "sandbox = {}\n")).await;
        let sqid = daemon.land(&repo.branch("confined", &["b=1"])).await;
        let words = "is not among the [repositories], as it has to be for a sandbox";
        until(words, async || daemon.ok("status").await.contains(words)).await;
        let named = format!(
            "sandbox = {{}}\n[repositories.outer]\nurl = 'file://{}'\n",
            inner.path().display()
        );
        fs::remove_file(repo.beside("outer.git")).unwrap();
        fs::rename(outer.path(), repo.beside("outer.git")).unwrap();
        let named = format!("{named}[repositories.other]\nurl = {:?}\n", repo.beside("outer.git"));
        daemon.restart_with(&queue(&repo, script, &named)).await;
        daemon.lands(&sqid).await;

        repo.branch("fork", &[]);
        add_submodule(&repo, "secrets", inner.path().to_str().unwrap(), &inner.rev("main"));
        repo.work(&["push", "origin", "HEAD:refs/pull/1/head"]);
        let uri =
            format!("git://localhost/app/refs%2Fpull%2F1%2Fhead/{}", repo.rev("refs/pull/1/head"));
        assert_has(&daemon.fails(&daemon.land(&uri).await).await, "a fork may not add one");
    }
}

#[tokio::test]
async fn a_checkout_has_the_tags_the_target_branch_and_an_origin_without_credentials() {
    let (repo, mut daemon) = (Repo::new(), Daemon::stopped());
    let server = GitHttp::serve(&repo);
    repo.git(&["tag", "--annotate", "--message=first", "v1.0", "main"]);
    repo.branch("unmerged", &["elsewhere=1"]);
    repo.git(&["tag", "side", "unmerged"]);
    let script = "echo \"described: $(git describe --tags --abbrev=0) of $(git tag | xargs)\"\n\
        echo \"changed: $(git diff --name-only origin/main...HEAD)\"\n\
        echo \"url: $(git remote get-url origin)\"\n\
        test $(git rev-parse main main@{upstream} origin/HEAD | uniq) = $SQ_TIP\n\
        git fsck --no-dangling; cat .git/config";
    let repository = format!("url = '{}'\ntoken_env = 'GIT_TOKEN'", server.url);
    daemon.configure(&format!(
        "{}[commands.test]\nrun = '''set -e\n{script}'''",
        Repo::queue_at(&repository)
    ));
    daemon.env = vec![("GIT_TOKEN", GitHttp::TOKEN.into())];
    daemon.run().await;
    let get_build_log = async |name: &str| {
        let request = daemon.land(&repo.branch(name, &[&format!("{name}=1")])).await;
        daemon.lands(&request).await;
        daemon.ok(&format!("logs {request}")).await
    };

    let log = get_build_log("a").await;
    assert_has(&log, &format!("described: v1.0 of side v1.0\nchanged: a\nurl: {}\n", server.url));
    assert!(!log.contains(GitHttp::TOKEN) && !log.contains(GitHttp::BASIC), "{log}");

    repo.git(&["tag", "--delete", "side"]);
    repo.work(&["tag", "--delete", "side"]);
    repo.git(&["tag", "side/v2.0", "main"]);
    assert_has(&get_build_log("b").await, "described: side/v2.0 of side/v2.0 v1.0\nchanged: b\n");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_change_whose_paths_are_not_utf8_lands() {
    use std::os::unix::ffi::OsStrExt;
    let repo = Repo::new();
    let daemon = Daemon::start(&queue(&repo, "test -f caf*/men*/file", "")).await;
    repo.branch("latin1", &[]);
    let directory = repo.beside("clone").join(std::ffi::OsStr::from_bytes(b"caf\xe9/men\xfc"));
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory.join("file"), "").unwrap();
    repo.commit("a=1");
    daemon.lands(&daemon.land(&repo.push("latin1")).await).await;
    daemon.lands(&daemon.land(&repo.branch("next", &["b=1"])).await).await;
    assert_has(&repo.files().join(" "), r"caf\351/men\374/file");
}

#[tokio::test]
async fn a_build_finds_what_a_fresh_checkout_would_give_whatever_the_last_one_did() {
    let repo = Repo::new();
    repo.branch("main", &["src/file=1"]);
    let script =
        "test -f src/file -a ! -L src -a ! -e src/.git; test $(wc -c <src/file) = 2; sh ./after";
    let daemon = Daemon::start(&queue(&repo, script, "")).await;
    for (name, after) in [
        ("a", "mv${IFS}src${IFS}old;ln${IFS}-s${IFS}old${IFS}src"),
        ("b", "git${IFS}init${IFS}src"),
        ("c", ":"),
    ] {
        daemon.lands(&daemon.land(&repo.branch(name, &[&format!("after={after}")])).await).await;
    }
    for (name, attributes, passes) in
        [("crlf", "file text eol=crlf", false), ("comment", "# filter=lfs", true)]
    {
        repo.branch(name, &[]);
        fs::write(repo.beside("clone/src/.gitattributes"), attributes).unwrap();
        repo.commit(&format!("{name}=1"));
        assert_eq!(
            daemon.ended(&daemon.land(&repo.push(name)).await).await.status == "landed",
            passes
        );
    }
}

#[tokio::test]
async fn a_large_file_that_cannot_be_had_fails_its_change_and_a_look_alike_does_not() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    let pointer = format!(
        "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 1\n",
        "a".repeat(64)
    );
    let propose = |name: &str, file: &str| {
        repo.branch(name, &[]);
        fs::write(repo.beside("clone/.gitattributes"), "*.bin filter=lfs -text\n").unwrap();
        fs::write(repo.beside("clone").join(file), &pointer).unwrap();
        repo.commit(&format!("{name}=1"));
        repo.push(name)
    };
    assert_has(
        &daemon.fails(&daemon.land(&propose("lost", "lost.bin")).await).await,
        "a Git LFS file cannot be fetched",
    );
    daemon.lands(&daemon.land(&propose("alike", "fixture.txt")).await).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_forks_code_runs_only_in_a_sandbox_that_hides_the_daemon_and_shares_nothing() {
    let repo = Repo::new();
    let mut daemon = Daemon::start(&queue(&repo, "true", "")).await;
    assert_has(
        &daemon.fails(&daemon.land(&from_fork(&repo, 1, "a=1")).await).await,
        "a fork's code is built only in a sandbox",
    );

    let home = daemon.path("");
    fs::write(home.join("toolchain"), "").unwrap();
    let (at, remote) = (home.display(), repo.path());
    let script = format!(
        "test -e {at}/toolchain -a ! -s {at}/stagehost.toml -a -z \"$(ls -A {at}/.stagehost/token {at}/.stagehost/*.db 2>/dev/null)\"\n\
         test ! -e {remote:?} -a ! -e /etc/shadow -a -z \"$(cat /proc/*/environ | grep -a hush)\"\n\
         if touch {at}/toolchain || grep 0100007F /proc/net/tcp; then exit 1; fi\n\
         git log -1; test ! -e $STAGEHOST_CACHE/poison -a ! -e kept\n\
         if test -e poisons -a ! -e cured; then touch $STAGEHOST_CACHE/poison kept; fi"
    );
    daemon.env = vec![("DEPLOY_KEY", "hush".into())];
    let config =
        queue(&repo, &script, &format!("keep = ['kept']\nsandbox = {{ read = ['{at}'] }}\n"));
    daemon.restart_with(&config).await;
    for uri in [
        from_fork(&repo, 2, "poisons=1"),
        from_fork(&repo, 3, "cured=1"),
        repo.branch("own", &["b=1"]),
    ] {
        daemon.lands(&daemon.land(&uri).await).await;
    }
    assert_has(&daemon.ok("doctor").await, "ok    the sandbox of [commands.test]");
}

#[tokio::test]
async fn commits_are_signed_and_keep_their_authors() {
    let repo = Repo::new();
    let (key, signers) = (repo.beside("key"), repo.beside("signers"));
    let daemon = Daemon::start(
        &repo.tested_queue().replace("[queues.q]", &format!("sign_with_ssh = {key:?}\n[queues.q]")),
    )
    .await;
    assert_has(&daemon.cli(&["doctor"]).await.stdout, "cannot sign with");
    assert!(
        Command::new("ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f"])
            .arg(&key)
            .status()
            .unwrap()
            .success()
    );
    fs::write(&signers, format!("* {}", fs::read_to_string(key.with_extension("pub")).unwrap()))
        .unwrap();
    repo.git(&["config", "gpg.ssh.allowedSignersFile", signers.to_str().unwrap()]);

    for (name, strategy) in
        [("a", stagehost_api::Strategy::Rebase), ("b", stagehost_api::Strategy::Merge)]
    {
        daemon
            .lands(&daemon.land_as(strategy, &[&repo.branch(name, &[&format!("{name}=1")])]).await)
            .await;
    }
    assert_eq!(repo.log("%G? %an %cn"), ["G a SubmitQueue Runway", "G b SubmitQueue Runway"]);
    assert_eq!(repo.log("%ad")[0], repo.git(&["log", "-1", "--format=%ad", "a"]));
}
