//! Generates a history from a seed: a target branch, and changes that interleave with it.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use fastrand::Rng;

use super::work_tree::WorkTree;

pub const SUBMODULE_PATH: &str = "module";

const LINE_COUNT: usize = 24;
const INITIAL_FILES: [&str; 5] = ["a.txt", "src/b.txt", "src/c.txt", "docs/NEWS", "CHANGELOG"];
const NEW_NAMES: [&[u8]; 7] =
    [b"new", b"src/new", b"lib/deep/new", b"caf\xe9/new", b"two words", b"line\nbreak", b"-rf"];
const ATTRIBUTES: [(&str, &str); 4] = [
    (".gitattributes", "CHANGELOG merge=union\n"),
    (".gitattributes", "a.txt binary\nsrc/* merge=undefined\n"),
    (".gitattributes", "[attr]log merge=union\nCHANGELOG log\nNEWS log\n"),
    ("docs/.gitattributes", "/NEWS merge=union\n"),
];
/// Each is an author, extra headers, and the end of a message.
const METADATA: [(&[u8], &[u8], &[u8]); 6] = [
    (b"first <first@example.invalid>", b"", b"\n"),
    (
        b"second <second@example.invalid>",
        b"",
        b"\n\nBody.\n\nSigned-off-by: second <s@x.invalid>\n",
    ),
    (b"no email <>", b"", b"\n\n# Not a comment.\n"),
    (b"Latin \xe9 <latin@example.invalid>", b"", b" caf\xe9\n"),
    (b"Declared \xe9 <declared@example.invalid>", b"encoding ISO-8859-1\n", b" d\xe9clar\xe9\n"),
    ("名前 <utf8@example.invalid>".as_bytes(), b"", " größe\n".as_bytes()),
];

pub struct History {
    pub target: String,
    /// In the order in which they are queued. One may be queued twice.
    pub heads: Vec<String>,
}

pub struct Generator<'a> {
    git: &'a WorkTree,
    submodule_url: &'a str,
    submodule_commits: &'a [String],
    random: Rng,
    seed: u64,
    /// The commits that may be cherry-picked.
    pickable_commits: Vec<String>,
    commit_count: u64,
}

impl<'a> Generator<'a> {
    pub fn new(
        git: &'a WorkTree,
        submodule_url: &'a str,
        submodule_commits: &'a [String],
        seed: u64,
    ) -> Self {
        let random = Rng::with_seed(seed);
        let pickable_commits = Vec::new();
        Self {
            git,
            submodule_url,
            submodule_commits,
            random,
            seed,
            pickable_commits,
            commit_count: 0,
        }
    }

    /// `root` is a commit with no files.
    pub fn generate(mut self, root: &str) -> History {
        self.git.check_out(root);
        let mut target = self.commit_initial_files();
        let mut heads: Vec<String> = Vec::new();
        for _ in 0..self.random.usize(1..=3) {
            let is_stacked = self.random.u8(..5) < 2;
            let base = heads.last().filter(|_| is_stacked).unwrap_or(&target).clone();
            let mut head = base.clone();
            for _ in 0..self.random.usize(1..=4) {
                if self.random.u8(..3) == 0 {
                    target = self.advance_target(&target);
                }
                head = self.advance_change(&head, &target);
            }
            heads.push(head);
        }
        for _ in 0..self.random.usize(..3) {
            target = self.advance_target(&target);
        }
        if self.random.u8(..8) == 0 {
            heads.push(heads[0].clone());
        }
        History { target, heads }
    }

    fn commit_initial_files(&mut self) -> String {
        for name in INITIAL_FILES {
            let lines: String = (0..LINE_COUNT).map(|line| format!("{name} {line}\n")).collect();
            self.write_file(name.as_bytes(), lines.as_bytes());
        }
        let url = self.submodule_url;
        let modules = format!("[submodule \"m\"]\npath = {SUBMODULE_PATH}\nurl = {url}\n");
        self.write_file(b".gitmodules", modules.as_bytes());
        self.set_submodule(0);
        if self.random.bool() {
            self.write_attributes();
        }
        self.commit_work_tree()
    }

    fn advance_target(&mut self, target: &str) -> String {
        self.git.check_out(target);
        let commit = match self.random.u8(..12) {
            0 => {
                self.write_attributes();
                return self.commit_work_tree();
            }
            1..=3 => self.cherry_pick(),
            4..=5 => self.revert(),
            _ => None,
        };
        commit.unwrap_or_else(|| self.commit_edits(target))
    }

    fn advance_change(&mut self, head: &str, target: &str) -> String {
        self.git.check_out(head);
        let commit = match self.random.u8(..20) {
            0 => Some(self.commit_work_tree()),
            1..=2 => self.cherry_pick(),
            3..=5 => self.revert(),
            6..=9 if !self.git.is_ancestor(target, head) => self.merge(target),
            _ => None,
        };
        commit.unwrap_or_else(|| self.commit_edits(head))
    }

    fn cherry_pick(&mut self) -> Option<String> {
        let commit = self.random.choice(&self.pickable_commits)?;
        // The note gives the copy another id, even on the same parent.
        self.git.succeeds(&["cherry-pick", "-x", commit]).then(|| self.git.resolve("HEAD"))
    }

    /// Reverts one of the last commits, unless it changed attributes.
    fn revert(&mut self) -> Option<String> {
        let commit = format!("HEAD~{}", self.random.usize(..2));
        let paths = self.git.try_run(&["show", "--format=", "--name-only", &commit], b"")?;
        let is_allowed = !String::from_utf8_lossy(&paths).contains(".git");
        let is_reverted = is_allowed && self.git.succeeds(&["revert", "--no-edit", &commit]);
        is_reverted.then(|| self.git.resolve("HEAD"))
    }

    fn merge(&mut self, target: &str) -> Option<String> {
        let options = ["--no-ff", "--no-ff", "--no-ff", "-Xours", "-Xtheirs", "-sours"];
        let option = self.random.choice(options)?;
        let is_merged = self.git.succeeds(&["merge", "--no-ff", "--no-edit", option, target]);
        is_merged.then(|| self.git.resolve("HEAD"))
    }

    fn commit_edits(&mut self, parent: &str) -> String {
        self.git.check_out(parent);
        for _ in 0..self.random.usize(1..=2) {
            self.edit_work_tree();
        }
        let commit = self.commit_work_tree();
        self.pickable_commits.push(commit.clone());
        commit
    }

    fn edit_work_tree(&mut self) {
        let files = self.list_files();
        let new_name = NEW_NAMES[self.random.usize(..NEW_NAMES.len())];
        let value = format!("value {}\n", self.random.u8(..4));
        let Some(file) = self.random.choice(files) else {
            return self.write_file(new_name, value.as_bytes());
        };
        let new_path = self.git.path.join(OsStr::from_bytes(new_name));
        match self.random.u8(..24) {
            0..=8 => {
                let content = fs::read(&file).unwrap();
                let mut lines: Vec<_> = content.split_inclusive(|byte| *byte == b'\n').collect();
                let index = self.random.usize(..4) * 6 % lines.len();
                lines[index] = value.as_bytes();
                fs::write(file, lines.concat()).unwrap();
            }
            9..=12 => {
                let log = ["CHANGELOG", "docs/NEWS"][self.random.usize(..2)];
                let content = fs::read(self.git.path.join(log)).unwrap_or_default();
                self.write_file(log.as_bytes(), &[&content, value.as_bytes()].concat());
            }
            13..=14 => self.write_file(new_name, value.as_bytes()),
            15 => self.write_file(b"image", &[b"\0", value.as_bytes()].concat()),
            16 => fs::remove_file(file).unwrap(),
            17..=18 => {
                fs::create_dir_all(new_path.parent().unwrap()).unwrap();
                fs::rename(file, new_path).unwrap();
            }
            // It fails if the directory has been renamed already.
            19 => drop(fs::rename(self.git.path.join("src"), self.git.path.join("source"))),
            20 => {
                let mode = fs::metadata(&file).unwrap().permissions().mode() ^ 0o111;
                fs::set_permissions(file, PermissionsExt::from_mode(mode)).unwrap();
            }
            21 => {
                let link = self.git.path.join("link");
                fs::remove_file(&link).ok();
                std::os::unix::fs::symlink(value.trim(), link).unwrap();
            }
            _ => {
                let index = self.random.usize(1..self.submodule_commits.len());
                self.set_submodule(index);
            }
        }
    }

    /// The regular files, without git's own and the submodule's.
    fn list_files(&self) -> Vec<PathBuf> {
        let is_content = |entry: &walkdir::DirEntry| {
            let name = entry.file_name();
            !name.as_bytes().starts_with(b".git") && name != SUBMODULE_PATH
        };
        let entries = walkdir::WalkDir::new(&self.git.path).sort_by_file_name().into_iter();
        let entries = entries.filter_entry(is_content).map(Result::unwrap);
        entries.filter(|entry| entry.file_type().is_file()).map(|file| file.into_path()).collect()
    }

    fn write_file(&self, name: &[u8], content: &[u8]) {
        let path = self.git.path.join(OsStr::from_bytes(name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn write_attributes(&mut self) {
        let (name, content) = ATTRIBUTES[self.random.usize(..ATTRIBUTES.len())];
        self.write_file(name.as_bytes(), content.as_bytes());
    }

    fn set_submodule(&self, index: usize) {
        let entry = format!("160000,{},{SUBMODULE_PATH}", self.submodule_commits[index]);
        self.git.run(&["update-index", "--add", "--cacheinfo", &entry]);
    }

    /// Writes the object itself, since `git commit` would normalize its metadata.
    fn commit_work_tree(&mut self) -> String {
        self.git.run(&["add", "--all", "--", ".", &format!(":!{SUBMODULE_PATH}")]);
        self.commit_count += 1;
        let (author, headers, message_end) = METADATA[self.random.usize(..METADATA.len())];
        let tree = self.git.run(&["write-tree"]);
        let parent = self.git.resolve("HEAD");
        let date = format!("{} +0130", 1_700_000_000 + self.commit_count);
        let object = [
            format!("tree {tree}\nparent {parent}\nauthor ").as_bytes(),
            author,
            format!(" {date}\ncommitter tester <tester@example.invalid> {date}\n").as_bytes(),
            headers,
            format!("\nCommit {} of seed {}", self.commit_count, self.seed).as_bytes(),
            message_end,
        ]
        .concat();
        let id = self.git.try_run(&["hash-object", "-t", "commit", "-w", "--stdin"], &object);
        let id = String::from_utf8(id.unwrap()).unwrap();
        self.git.run(&["update-ref", "HEAD", &id]);
        id
    }
}
