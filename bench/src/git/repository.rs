//! Generates a repository with changes to land.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use stagehost_testbed::scratch;
use tempfile::TempDir;

pub struct Repository {
    /// Of the changes, each of which edits a file of its own.
    pub uris: Vec<String>,
    folder: TempDir,
}

pub struct Size {
    pub files: u32,
    pub commits: u32,
    pub changes: u32,
}

impl Repository {
    /// The changes branch off a hundredth of the history back, and no later commit touches their files.
    pub fn generate(Size { files, commits, changes }: Size) -> Result<Self> {
        let (mut stream, mut random) = (String::new(), fastrand::Rng::with_seed(1));
        let mut commit =
            |branch: &str, mark: u32, from: Option<u32>, edited: &mut dyn Iterator<Item = u32>| {
                let time = 1_600_000_000 + mark;
                writeln!(stream, "commit refs/heads/{branch}\nmark :{mark}")?;
                writeln!(
                    stream,
                    "committer Bench <bench@example.com> {time} +0000\ndata <<.\nEdit {mark}\n."
                )?;
                from.into_iter().try_for_each(|from| writeln!(stream, "from :{from}"))?;
                for file in edited {
                    let path = format!("{}/{}/{file}.txt", file % 100, file / 100 % 100);
                    writeln!(stream, "M 644 inline {path}\ndata <<.\n{file} as of {mark}\n.")?;
                }
                std::fmt::Result::Ok(())
            };
        commit("main", 1, None, &mut (0..files))?;
        for mark in 2..=commits {
            commit("main", mark, None, &mut std::iter::once(random.u32(changes..files)))?;
        }
        for number in 0..changes {
            let (branch, base) = (format!("change-{number:04}"), commits - commits / 100);
            commit(&branch, commits + 1 + number, Some(base), &mut std::iter::once(number))?;
        }
        let mut own = Self { uris: Vec::new(), folder: scratch()? };
        std::fs::write(own.folder.path().join("stream"), stream)?;
        let heads = own.run(
            "git init --quiet --bare --initial-branch=main app && cd app && git fast-import --quiet <../stream && \
             git pack-refs --all && git for-each-ref --format='%(refname:short)/%(objectname)' 'refs/heads/change-*'",
        )?;
        own.uris = heads
            .lines()
            .map(|head| format!("git://localhost/app/refs%2Fheads%2F{head}"))
            .collect();
        Ok(own)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn commits_on_main(&self) -> Result<u32> {
        Ok(self.run("git -C app rev-list --count main")?.trim().parse()?)
    }

    fn run(&self, script: &str) -> Result<String> {
        let output = Command::new("sh").args(["-c", script]).current_dir(&self.folder).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }
}
