//! A bare repository, and a clone in which tests make changes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::write_script;

pub struct Repo(TempDir);

impl Repo {
    /// `main` has one commit, with the file `shared`.
    pub fn new() -> Self {
        let repo = Self(TempDir::new().unwrap());
        git(repo.0.path(), &["init", "--bare", "--initial-branch=main", "app.git"]);
        git(repo.0.path(), &["clone", "app.git", "clone"]);
        repo.git(&["config", "--local", "core.logAllRefUpdates", "true"]);
        repo.work(&["symbolic-ref", "HEAD", "refs/heads/main"]);
        repo.commit("shared=one");
        repo.push("main");
        repo
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("app.git")
    }

    /// A place for a test's own files.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The queue `q`, left open for more settings. It needs a command `test`.
    pub fn queue(&self) -> String {
        Self::queue_at(&format!("url = {:?}", self.path()))
    }

    pub fn queue_at(repository: &str) -> String {
        format!(
            "[repositories.app]\n{repository}\n[queues.q]\nrepository = 'app'\nbuild = 'test'\n"
        )
    }

    /// The same, with a build that fails if there is a file `bad`.
    pub fn tested_queue(&self) -> String {
        format!("[commands.test]\nrun = 'test ! -e bad'\n{}", self.queue())
    }

    /// Runs git in the bare repository.
    pub fn git(&self, args: &[&str]) -> String {
        git(&self.path(), args)
    }

    /// Runs git in the clone.
    pub fn work(&self, args: &[&str]) -> String {
        git(&self.beside("clone"), args)
    }

    /// Commits `path=content` pairs, separated by spaces, where the clone is. That is also the subject.
    pub fn commit(&self, edits: &str) {
        for (path, content) in edits.split(' ').map(|edit| edit.split_once('=').unwrap()) {
            let path = self.beside("clone").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
        self.work(&["add", "--all"]);
        let author = self.work(&["branch", "--show-current"]);
        self.work(&[
            "commit",
            "-m",
            edits,
            &format!("--author={author} <{author}@example.invalid>"),
        ]);
    }

    /// Pushes the clone's commit as a branch, and returns its URI.
    pub fn push(&self, name: &str) -> String {
        self.work(&["push", "--force", "origin", &format!("HEAD:refs/heads/{name}")]);
        format!("git://localhost/app/refs%2Fheads%2F{name}/{}", self.work(&["rev-parse", "HEAD"]))
    }

    /// Makes a branch from the remote's `main`, with a commit for each entry, and returns its URI.
    pub fn branch(&self, name: &str, commits: &[&str]) -> String {
        self.branch_from("main", name, commits)
    }

    pub fn branch_from(&self, base: &str, name: &str, commits: &[&str]) -> String {
        self.work(&["fetch", "origin"]);
        self.work(&["checkout", "-B", name, &format!("origin/{base}")]);
        commits.iter().for_each(|edits| self.commit(edits));
        self.push(name)
    }

    pub fn rev(&self, revision: &str) -> String {
        self.git(&["rev-parse", revision])
    }

    /// A line for each commit that `main` has gained along its first parents, oldest first.
    pub fn log(&self, format: &str) -> Vec<String> {
        let log = self.git(&[
            "log",
            "--first-parent",
            "--reverse",
            &format!("--format={format}"),
            "main",
        ]);
        log.lines().skip(1).map(str::to_owned).collect()
    }

    pub fn files(&self) -> Vec<String> {
        self.git(&["ls-tree", "-r", "--name-only", "main"]).lines().map(str::to_owned).collect()
    }

    /// Every commit that `main` has been at, oldest first.
    pub fn tips(&self) -> Vec<String> {
        self.git(&["reflog", "--format=%H", "main"]).lines().rev().map(str::to_owned).collect()
    }

    pub fn hook(&self, name: &str, script: &str) {
        fs::create_dir_all(self.path().join("hooks")).unwrap();
        write_script(&self.path().join("hooks").join(name), script);
    }
}

fn git(folder: &Path, args: &[&str]) -> String {
    let mut git = Command::new("git");
    git.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("GIT_CONFIG_NOSYSTEM", "1");
    let output = git
        .current_dir(folder)
        .args(["-c", "user.name=tester", "-c", "user.email=tester@example.invalid"])
        .args(args)
        .output()
        .unwrap();
    assert!(output.status.success(), "git {args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}
