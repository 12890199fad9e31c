//! Writes commits. Writing a loose object takes a fraction of the time that git takes to start.

use std::time::UNIX_EPOCH;

use gix_hash::Kind::Sha1;
use gix_object::bstr::{BString, ByteSlice};
use gix_object::{CommitRef, Kind, WriteTo};
use miniz_oxide::deflate::compress_to_vec_zlib;

use super::history::truncate_commit;
use super::names::{checked_id, checked_ids, decode_text};
use super::{Commit, GitError, Mirror, Person, Result};

impl Mirror {
    pub async fn write(
        &self,
        tree: &str,
        parents: &[String],
        author: &Person,
        committer: &Person,
        message: &str,
    ) -> Result<String> {
        let author = author.to_header();
        let committer = committer.to_header();
        let message = message.replace('\0', "");
        let commit = new_commit(tree, parents, &author, &committer, message.as_bytes())?;
        self.write_commit(&commit).await
    }

    pub async fn copy_commit(
        &self,
        original: &str,
        tree: &str,
        parents: &[String],
        committer: &Person,
    ) -> Result<String> {
        let object = self.git(["cat-file", "commit", checked_id(original)?]).output().await?;
        let Ok(parsed) = CommitRef::from_bytes(&object, Sha1) else {
            // Its headers are malformed, so the copy gets what `git log` can read of them.
            let Commit { author, message, .. } = self.read_required(original).await?;
            return self.write(tree, parents, &author, committer, &message).await;
        };
        let committer = committer.to_header();
        let commit = new_commit(tree, parents, parsed.author, &committer, parsed.message)?;
        self.write_commit(&CommitRef { encoding: parsed.encoding, ..commit }).await
    }

    /// Writes a temporary commit with the tree of `ours` whose history includes `contained`, so that
    /// git selects the intended merge bases with `theirs`.
    pub(super) async fn write_graft(
        &self,
        ours: &str,
        theirs: &str,
        contained: &[String],
    ) -> Result<String> {
        let tree = self.read_required(ours).await?.tree;
        let mut parents = contained.to_vec();
        // A cherry-pick has no better base than its parent, so git need not walk the history of `ours`.
        if self.read_required(theirs).await?.parents != contained {
            parents.insert(0, ours.to_owned());
        }
        let host = Person::host().to_header();
        self.write_object(&new_commit(&tree, &parents, &host, &host, b"graft\n")?).await
    }

    async fn read_required(&self, commit: &str) -> Result<Commit> {
        self.read_local(commit).await?.ok_or_else(|| GitError::MissingCommit(commit.to_owned()))
    }

    async fn write_commit(&self, commit: &CommitRef<'_>) -> Result<String> {
        if let Some(signing) = &self.remote.signing {
            return self.write_signed(signing, commit).await;
        }
        let id = self.write_object(commit).await?;
        if let Some(decoded) = decode_commit(&id, commit) {
            self.memory.lock().learn(&decoded);
        }
        Ok(id)
    }

    async fn write_object(&self, commit: &CommitRef<'_>) -> Result<String> {
        let mut body = Vec::new();
        commit.write_to(&mut body).map_err(GitError::from_write(&self.path))?;
        let id = gix_object::compute_hash(Sha1, Kind::Commit, &body)
            .map_err(|error| GitError::from_write(&self.path)(std::io::Error::other(error)))?
            .to_string();
        let object = [&commit.loose_header()[..], &body].concat();
        self.write_file(&loose_object_path(&id), compress_to_vec_zlib(&object, 1)).await?;
        Ok(id)
    }
}

fn new_commit<'a>(
    tree: &'a str,
    parents: &'a [String],
    author: &'a [u8],
    committer: &'a [u8],
    message: &'a [u8],
) -> Result<CommitRef<'a>> {
    Ok(CommitRef {
        tree: checked_id(tree)?.into(),
        parents: checked_ids(parents)?.into_iter().map(Into::into).collect(),
        author: author.as_bstr(),
        committer: committer.as_bstr(),
        encoding: None,
        message: message.as_bstr(),
        extra_headers: Vec::new(),
    })
}

/// Returns the commit as `git log` would show it, or `None` if that needs a conversion of its encoding.
fn decode_commit(id: &str, commit: &CommitRef) -> Option<Commit> {
    let author = commit.author().ok().filter(|_| commit.encoding.is_none())?;
    Some(truncate_commit(Commit {
        id: id.to_owned(),
        tree: commit.tree.to_string(),
        parents: commit.parents.iter().map(ToString::to_string).collect(),
        author: Person {
            name: decode_text(author.name.trim_ascii_end()),
            email: decode_text(author.email),
            date: Some(author.time.to_owned()),
        },
        message: decode_text(commit.message),
    }))
}

/// The file of an object that is in no pack, relative to the mirror.
pub(super) fn loose_object_path(id: &str) -> String {
    format!("objects/{}/{}", &id[..2], &id[2..])
}

/// Whether `git fsck` accepts `date`, as in `1790000000 +0100`.
pub(super) fn is_valid_date(date: &str) -> bool {
    date.split_once(' ').is_some_and(|(seconds, zone)| {
        let is_canonical = seconds.parse::<u32>().is_ok_and(|number| number.to_string() == seconds);
        is_canonical
            && zone.len() == 5
            && zone.starts_with(['+', '-'])
            && zone.parse::<i16>().is_ok()
    })
}

impl Person {
    pub(super) fn host() -> Self {
        Self { name: "stagehost".to_owned(), email: String::new(), date: None }
    }

    /// The value of an `author` or `committer` header.
    fn to_header(&self) -> BString {
        let now = || format!("{} +0000", UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let date = self.date.clone().filter(|date| is_valid_date(date)).unwrap_or_else(now);
        let remove_delimiters = |text: &str| text.replace(['<', '>', '\n', '\0'], "");
        let name = remove_delimiters(&self.name);
        let email = remove_delimiters(&self.email);
        format!("{name} <{email}> {date}").into()
    }
}
