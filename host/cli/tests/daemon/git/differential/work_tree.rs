//! Runs plain git in a clone. Arguments and output are bytes, and a failure is a result.

use std::ffi::OsStr;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

pub struct WorkTree {
    pub path: PathBuf,
}

impl WorkTree {
    /// Returns stdout without its final newline, or `None` if git fails.
    pub fn try_run(&self, args: &[impl AsRef<OsStr>], input: &[u8]) -> Option<Vec<u8>> {
        let mut git = Command::new("git");
        git.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        git.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_EDITOR", "true");
        for setting in ["user.name=tester", "user.email=tester@example.invalid", "gc.auto=0"] {
            git.args(["-c", setting]);
        }
        git.args(["-c", "maintenance.auto=false"]).args(args).current_dir(&self.path);
        git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = git.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        let output = child.wait_with_output().unwrap();
        let stdout = output.stdout.strip_suffix(b"\n").unwrap_or(&output.stdout);
        output.status.success().then(|| stdout.to_vec())
    }

    pub fn succeeds(&self, args: &[&str]) -> bool {
        self.try_run(args, b"").is_some()
    }

    /// Returns stdout as text. As in `git commit`, a byte that is not valid UTF-8 is Latin-1.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        let Some(stdout) = self.try_run(args, b"") else { panic!("git {args:?} failed") };
        let mut text = String::new();
        for chunk in stdout.utf8_chunks() {
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().iter().copied().map(char::from));
        }
        text
    }

    pub fn resolve(&self, revision: &str) -> String {
        self.run(&["rev-parse", revision])
    }

    pub fn list_revisions(&self, args: &[&str]) -> Vec<String> {
        self.run(&[&["rev-list"], args].concat()).lines().map(str::to_owned).collect()
    }

    pub fn is_ancestor(&self, ancestor: &str, commit: &str) -> bool {
        self.succeeds(&["merge-base", "--is-ancestor", ancestor, commit])
    }

    /// Discards any merge or conflict, and detaches `HEAD` at `commit`.
    pub fn check_out(&self, commit: &str) {
        self.run(&["checkout", "--force", "--detach", commit]);
    }
}
