//! Signed commits. Git does the signing, so any key that it can use will do.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gix_object::CommitRef;

use super::names::decode_text;
use super::writing::is_valid_date;
use super::{GitError, Mirror, Person, Result};

/// Where the signing programs find their keys and agents.
const VARIABLES: [&str; 3] = ["HOME", "GNUPGHOME", "SSH_AUTH_SOCK"];

const EMPTY_TREE: &str = "4b825dc642cb6eb9a060e54bf8d69288fbee4904";

#[derive(Clone, PartialEq)]
pub enum Signing {
    /// A key file.
    Ssh(PathBuf),
    /// The id of a key in the user's keyring.
    Gpg(String),
}

impl Mirror {
    pub(super) async fn write_signed(
        &self,
        signing: &Signing,
        commit: &CommitRef<'_>,
    ) -> Result<String> {
        let (format, key) = match signing {
            Signing::Ssh(file) => ("gpg.format=ssh", file.to_string_lossy()),
            Signing::Gpg(id) => ("gpg.format=openpgp", id.into()),
        };
        let mut git = self.git(["-c", format]);
        if let Some(encoding) = commit.encoding {
            git = git.args(["-c", &format!("i18n.commitEncoding={encoding}")]);
        }
        git = git.args(["commit-tree", &format!("--gpg-sign={key}"), &commit.tree.to_string()]);
        for parent in &commit.parents {
            git = git.args(["-p", &parent.to_string()]);
        }

        let committer = commit.committer().unwrap_or_default();
        let mut author = commit.author().unwrap_or_default();
        // `commit-tree` refuses a name that is empty or all punctuation.
        if !decode_text(author.name).contains(char::is_alphanumeric) {
            author.name = committer.name;
        }
        for (role, person) in [("AUTHOR", author), ("COMMITTER", committer)] {
            git = git.env(&format!("GIT_{role}_NAME"), OsStr::from_bytes(person.name));
            git = git.env(&format!("GIT_{role}_EMAIL"), OsStr::from_bytes(person.email));
            if is_valid_date(person.time) {
                git = git.env(&format!("GIT_{role}_DATE"), format!("@{}", person.time));
            }
        }
        for name in VARIABLES {
            if let Some(value) = std::env::var_os(name) {
                git = git.env(name, value);
            }
        }
        match git.input(commit.message.to_vec()).read_output_text().await {
            Ok(id) => Ok(id.trim().to_owned()),
            Err(error) => Err(GitError::Signing { key: key.into_owned(), source: error.into() }),
        }
    }

    pub(super) async fn try_signing(&self) -> Result<()> {
        let host = Person::host();
        self.write(EMPTY_TREE, &[], &host, &host, "trial").await.map(drop)
    }
}
