//! A mirror's cost, and its repair.

use std::fs;
use std::path::{Path, PathBuf};

use crate::support::*;

fn find_mirror(daemon: &Daemon) -> PathBuf {
    let mut mirrors = fs::read_dir(daemon.path(".stagehost/repositories")).unwrap();
    mirrors.next().unwrap().unwrap().path()
}

fn list_files(directory: &Path) -> Vec<PathBuf> {
    let entries = walkdir::WalkDir::new(directory).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(|file| file.into_path()).collect()
}

fn find_object(daemon: &Daemon, id: &str) -> PathBuf {
    find_mirror(daemon).join("objects").join(&id[..2]).join(&id[2..])
}

async fn land_new_file(daemon: &Daemon, repo: &Repo, name: &str) {
    daemon.lands(&daemon.land(&repo.branch(name, &[&format!("{name}=1")])).await).await;
}

#[tokio::test]
async fn landing_reads_no_ref_of_an_earlier_request() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    land_new_file(&daemon, &repo, "a").await;
    // A fetch, a push or any other command that lists refs fails on this one.
    let old_ref = find_mirror(&daemon).join("refs/stagehost/candidates").join("1".repeat(40));
    fs::write(&old_ref, "1".repeat(40) + "\n").unwrap();
    for index in 0..20 {
        land_new_file(&daemon, &repo, &format!("file-{index}")).await;
    }
    assert!(old_ref.exists(), "the mirror was replaced");
    // Sixteen recent fetches, and the target branch.
    assert!(list_files(&find_mirror(&daemon).join("refs/transport")).len() <= 17);
}

#[tokio::test]
async fn mirror_that_lost_or_garbled_one_object_is_repaired() {
    for (revision, is_garbled) in
        [("main^{tree}", false), ("main", false), ("main:shared", false), ("main:shared", true)]
    {
        let repo = Repo::new();
        let mut daemon = Daemon::start(&repo.tested_queue()).await;
        let change = repo.branch("b", &["b=1"]);
        land_new_file(&daemon, &repo, "a").await;
        daemon.kill();
        let object = find_object(&daemon, &repo.rev(revision));
        let content = fs::read(&object).unwrap();
        fs::remove_file(&object).unwrap();
        if is_garbled {
            fs::write(&object, &content[..content.len() - 6]).unwrap();
        }
        // So that the build has to read every blob.
        fs::remove_dir_all(daemon.path("work")).unwrap();
        daemon.run().await;
        daemon.lands(&daemon.land(&change).await).await;
        assert_eq!(repo.files(), ["a", "b", "shared"], "{revision}");
        repo.git(&["--git-dir", find_mirror(&daemon).to_str().unwrap(), "fsck", "--strict"]);
    }
}

#[tokio::test]
async fn error_text_that_claims_corruption_does_not_delete_the_mirror() {
    let repo = Repo::new();
    let daemon = Daemon::start(&repo.tested_queue()).await;
    land_new_file(&daemon, &repo, "a").await;
    let mirror = find_mirror(&daemon);
    fs::write(mirror.join("marker"), "").unwrap();

    repo.branch("b", &[]);
    let url = format!("{} is empty", mirror.display());
    repo.work(&["config", "--file=.gitmodules", "submodule.m.path", "module"]);
    repo.work(&["config", "--file=.gitmodules", "submodule.m.url", &url]);
    repo.work(&[
        "update-index",
        "--add",
        "--cacheinfo",
        &format!("160000,{},module", "1".repeat(40)),
    ]);
    repo.work(&["add", ".gitmodules"]);
    repo.work(&["commit", "--message", "Add a submodule"]);
    assert_has(&daemon.fails(&daemon.land(&repo.push("b")).await).await, "is empty");
    assert!(mirror.join("marker").exists());
}

#[tokio::test]
async fn start_removes_what_an_interrupted_fetch_left() {
    let repo = Repo::new();
    let mut daemon = Daemon::start(&repo.tested_queue()).await;
    land_new_file(&daemon, &repo, "a").await;
    daemon.kill();
    let leftovers = ["objects/pack/tmp_pack_x", "objects/pack/pack-1.keep", "config.lock", "tmp/x"]
        .map(|name| find_mirror(&daemon).join(name));
    leftovers.iter().for_each(|path| fs::write(path, "partial").unwrap());
    daemon.run().await;
    assert!(leftovers.iter().all(|path| !path.exists()));
    land_new_file(&daemon, &repo, "b").await;
}

#[tokio::test]
async fn mirror_that_cannot_be_written_holds_the_queue_and_not_the_start() {
    let repo = Repo::new();
    let mut daemon = Daemon::stopped();
    daemon.configure(&repo.tested_queue());
    fs::create_dir(daemon.path(".stagehost")).unwrap();
    fs::write(daemon.path(".stagehost/repositories"), "").unwrap();
    daemon.run().await;
    let request = daemon.land(&repo.branch("a", &["a=1"])).await;
    assert_has(&daemon.retrying("validate").await, "cannot write");
    fs::remove_file(daemon.path(".stagehost/repositories")).unwrap();
    daemon.lands(&request).await;
}

#[tokio::test]
async fn failed_fetch_leaves_no_temporary_pack() {
    let repo = Repo::new();
    // Git keeps a pack of more than 100 objects whole.
    let mut random = fastrand::Rng::with_seed(1);
    let edits: Vec<_> = (0..300).map(|index| format!("{index}={}", random.u128(..))).collect();
    let change = repo.branch("a", &[&edits.join(" ")]);
    let truncate_pack = r#"if [ -e truncate ] && [ "$2" = pack-objects ]; then "$@" | head -c 20000; else "$@"; fi"#;
    write_script(&repo.beside("pack-objects"), truncate_pack);
    let config =
        format!("[uploadpack]\npackObjectsHook = {}\n", repo.beside("pack-objects").display());
    fs::write(repo.beside("gitconfig"), config).unwrap();
    fs::write(repo.path().join("truncate"), "").unwrap();

    let mut daemon = Daemon::stopped();
    daemon.configure(&repo.tested_queue());
    daemon.env = vec![("GIT_CONFIG_GLOBAL", repo.beside("gitconfig").into())];
    daemon.run().await;
    let request = daemon.land(&change).await;
    assert_has(&daemon.retrying("validate").await, "index-pack");
    fs::remove_file(repo.path().join("truncate")).unwrap();
    daemon.lands(&request).await;
    let packs = list_files(&find_mirror(&daemon).join("objects/pack"));
    let is_temporary =
        |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with("tmp_");
    assert!(!packs.is_empty() && !packs.iter().any(is_temporary), "{packs:?}");
}
