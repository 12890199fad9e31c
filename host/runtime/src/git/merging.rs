//! Three-way merges, by `git merge-tree`.
//!
//! `git merge` takes two inputs from the work tree: `.gitattributes` files, and the repositories of
//! submodules. A mirror has no work tree. So if a first merge shows that either could matter, the merge
//! runs again in a temporary work tree that holds only those, taken from the target branch. No
//! configuration is read, so an attribute can select only one of git's built-in drivers.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use gix_object::bstr::ByteSlice;

use super::names::{checked_id, decode_text};
use super::{Git, GitError, Merged, Mirror, Result};

/// Keeps a result within a guest's memory.
const MAX_CONFLICT_COUNT: usize = 1000;

const GITLINK_MODE: &str = "160000";

struct MergeOutput {
    tree: String,
    is_clean: bool,
    /// For each conflicting path, its entries in the base, ours and theirs, as far as they exist.
    conflicts: BTreeMap<PathBuf, Vec<TreeEntry>>,
    /// The files that both sides changed.
    content_merges: Vec<PathBuf>,
}

struct TreeEntry {
    mode: String,
    id: String,
}

/// The content of each file of a temporary work tree, by relative path.
type WorkTreeFiles = Vec<(PathBuf, Vec<u8>)>;

impl Git {
    pub(super) async fn merge(
        &self,
        mirror: &Mirror,
        ours: &str,
        theirs: &str,
        contained: &[String],
        target: &str,
    ) -> Result<Merged> {
        let ours = match contained {
            [] => checked_id(ours)?.to_owned(),
            _ => mirror.write_graft(ours, checked_id(theirs)?, contained).await?,
        };
        let mut output = mirror.run_merge_tree(&ours, checked_id(theirs)?, None).await?;

        let mut files = mirror.read_merge_attributes(checked_id(target)?, &output).await?;
        files.extend(self.link_conflicting_submodules(mirror, target, &output).await?);
        if !files.is_empty() {
            let work_tree = write_work_tree(&mirror.tmp_dir(), files)
                .map_err(GitError::from_write(&mirror.tmp_dir()))?;
            output = mirror.run_merge_tree(&ours, theirs, Some(work_tree.path())).await?;
        }
        if output.is_clean {
            return Ok(Merged::Clean(output.tree));
        }
        let paths = output.conflicts.keys().take(MAX_CONFLICT_COUNT);
        Ok(Merged::Conflict(paths.map(|path| decode_text(path.as_os_str().as_bytes())).collect()))
    }

    /// Returns a `.git` file for each submodule that both sides moved. It points to a mirror that has
    /// the commits, so git can select the descendant.
    async fn link_conflicting_submodules(
        &self,
        mirror: &Mirror,
        target: &str,
        output: &MergeOutput,
    ) -> Result<WorkTreeFiles> {
        let mut links = Vec::new();
        for (path, entries) in &output.conflicts {
            if entries.len() < 3 || entries.iter().any(|entry| entry.mode != GITLINK_MODE) {
                continue;
            }
            let Some(url) = mirror.submodule_urls(target).await?.remove(path) else { continue };
            let submodule = match self.named_at(&url) {
                Some(named) => named,
                None => self.unnamed_at(&url, &mirror.remote).await,
            };
            for entry in entries {
                // Git reports a conflict if the submodule lacks one.
                submodule.fetch_submodule(&entry.id).await?;
            }
            let link = [b"gitdir: ", submodule.path.as_os_str().as_bytes()].concat();
            links.push((path.join(".git"), link));
        }
        Ok(links)
    }
}

impl Mirror {
    async fn run_merge_tree(
        &self,
        ours: &str,
        theirs: &str,
        work_tree: Option<&Path>,
    ) -> Result<MergeOutput> {
        let mut git = self.git(["merge-tree", "--write-tree", "-z", "--messages"]);
        git = git.args(["--allow-unrelated-histories", ours, theirs]);
        if let Some(work_tree) = work_tree {
            git = git.work_tree(work_tree);
        }
        let finished = git.finish().await?;
        // Before 2.45, git reports an unreadable tree and then merges as if it were empty.
        let has_error = finished.stderr.lines().any(|line| line.starts_with("error:"));
        let output = match finished.code {
            Some(code @ (0 | 1)) if !has_error => parse_merge_output(&finished.stdout, code == 0),
            _ => None,
        };
        output.ok_or_else(|| finished.into_error())
    }

    /// Returns the `.gitattributes` files of `target` that could select a driver for this merge.
    async fn read_merge_attributes(
        &self,
        target: &str,
        output: &MergeOutput,
    ) -> Result<WorkTreeFiles> {
        let directories = output.content_merges.iter().flat_map(|path| path.ancestors().skip(1));
        let paths: BTreeSet<_> = directories.map(|path| path.join(".gitattributes")).collect();
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let name_object =
            |path: &PathBuf| [target.as_bytes(), b":", path.as_os_str().as_bytes()].concat();
        let names: Vec<_> = paths.iter().map(name_object).collect();
        let input = [names.join(&0), vec![0]].concat();
        let batch = self.git(["cat-file", "--batch", "-z"]).input(input).output().await?;
        let blobs = parse_blobs(&batch, &names)
            .ok_or(GitError::UnexpectedOutput { subcommand: "cat-file" })?;
        // `binary` is a built-in macro that unsets `merge`.
        let selects_driver =
            |blob: &&[u8]| blob.contains_str("merge") || blob.contains_str("binary");
        if !blobs.iter().flatten().any(selects_driver) {
            return Ok(Vec::new());
        }
        let files = paths.into_iter().zip(blobs);
        Ok(files.filter_map(|(path, blob)| Some((path, blob?.to_vec()))).collect())
    }
}

fn write_work_tree(parent: &Path, files: WorkTreeFiles) -> std::io::Result<tempfile::TempDir> {
    let work_tree = tempfile::tempdir_in(parent)?;
    for (relative_path, content) in files {
        // A crafted tree can have an entry named `..`.
        if !relative_path.components().all(|part| matches!(part, Component::Normal(_))) {
            continue;
        }
        let path = work_tree.path().join(relative_path);
        std::fs::create_dir_all(path.parent().unwrap_or(work_tree.path()))?;
        std::fs::write(path, content)?;
    }
    Ok(work_tree)
}

/// The output is the tree, the conflicting entries, an empty field, and then messages.
fn parse_merge_output(stdout: &[u8], is_clean: bool) -> Option<MergeOutput> {
    let to_path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
    let mut fields = stdout.split_str(b"\0");
    let tree = checked_id(fields.next()?.to_str().ok()?).ok()?.to_owned();

    let mut conflicts: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for field in fields.by_ref().take_while(|field| !field.is_empty()) {
        let (description, path) = field.split_once_str("\t")?;
        let mut columns = description.to_str().ok()?.split(' ').map(str::to_owned);
        let entry = TreeEntry { mode: columns.next()?, id: columns.next()? };
        conflicts.entry(to_path(path)).or_default().push(entry);
    }

    // A message is a count of paths, the paths, a stable type, and a text.
    let mut content_merges = Vec::new();
    while let Some(path_count) = fields.next().and_then(|field| field.to_str().ok()?.parse().ok()) {
        let paths: Vec<_> = fields.by_ref().take(path_count).map(to_path).collect();
        if fields.next()? == b"Auto-merging" {
            content_merges.extend(paths);
        }
        fields.next()?;
    }
    Some(MergeOutput { tree, is_clean, conflicts, content_merges })
}

/// Parses the output of `cat-file --batch` for `names`. An object that is missing or no blob is `None`.
fn parse_blobs<'a>(mut batch: &'a [u8], names: &[Vec<u8>]) -> Option<Vec<Option<&'a [u8]>>> {
    let mut blobs = Vec::new();
    for name in names {
        if let Some(rest) = batch.strip_prefix(&name[..]) {
            // The name is echoed only with a status, such as `missing`.
            batch = rest.split_once_str("\n")?.1;
            blobs.push(None);
            continue;
        }
        let (header, rest) = batch.split_once_str("\n")?;
        let mut columns = header.to_str().ok()?.split(' ').skip(1);
        let is_blob = columns.next()? == "blob";
        let size = columns.next().map_or(Some(0), |size| size.parse().ok())?;
        let (content, rest) = rest.split_at_checked(size)?;
        blobs.push(is_blob.then_some(content));
        batch = rest.strip_prefix(b"\n").unwrap_or(rest);
    }
    Some(blobs)
}
