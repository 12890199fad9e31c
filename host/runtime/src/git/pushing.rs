//! Moves the remote's refs.

use gix_object::bstr::ByteSlice;

use super::listing::LIST_TIMEOUT;
use super::names::{checked_id, checked_ref, decode_text};
use super::program::Finished;
use super::{GitError, Mirror, Program, Pushed, Result};

impl Mirror {
    pub async fn push(
        &self,
        name: &str,
        expected: &str,
        commit: &str,
        rewrite: &bool,
    ) -> Result<Pushed> {
        checked_ref(name)?;
        for id in [expected, commit].into_iter().filter(|id| !(*rewrite && id.is_empty())) {
            checked_id(id)?;
        }
        if !rewrite
            && self.merge_base(commit, &[expected.into()]).await?.as_deref() != Some(expected)
        {
            return Ok(Pushed::Refused(format!("{commit} does not descend from {expected}")));
        }
        // A plain push is no compare-and-swap: it would also succeed on a branch that was rewound.
        let lease = format!("--force-with-lease={name}:{expected}");
        let refspec = format!("{commit}:{name}");
        self.listing.lock().outdate();
        let finished = self.run_transport(|git, url| push(git, url, &lease, &[&refspec])).await;
        self.listing.lock().outdate();

        let pushed = match finished.and_then(parse_push_result) {
            // A remote that can be read but refuses every push before it starts has changed nothing.
            Err(error @ (GitError::Failed { .. } | GitError::TokenRefused)) => {
                match (self.check_push_access().await, self.refs(&[name.to_owned()]).await) {
                    (Err(refusal), Ok(_)) => Pushed::Refused(refusal.to_string()),
                    _ => return Err(error),
                }
            }
            result => result?,
        };
        match &pushed {
            Pushed::Done if !rewrite => self.mark_pushed(name, commit).await,
            // A remote also refuses the truncated pack that a corrupt mirror sends.
            Pushed::Refused(_) => self.schedule_integrity_check(),
            _ => {}
        }
        Ok(pushed)
    }

    /// Authenticates for a push and sends nothing: a dry run of deleting a ref that does not exist.
    pub(super) async fn check_push_access(&self) -> Result<()> {
        let refspecs = [":refs/heads/stagehost/access-check"];
        let dry_run = |git, url: &str| push(git, url, "--dry-run", &refspecs).timeout(LIST_TIMEOUT);
        let finished = self.run_transport(dry_run).await?;
        let has_ref_status = finished.stdout.contains_str("\t");
        if finished.code == Some(0) || has_ref_status { Ok(()) } else { Err(finished.into_error()) }
    }
}

pub(super) fn push(git: Program, url: &str, option: &str, refspecs: &[&str]) -> Program {
    git.args(["push", "--porcelain", "--no-follow-tags", "--no-signed", "--recurse-submodules=no"])
        .args([option, "--", url])
        .args(refspecs)
}

/// Reads the status line of `git push --porcelain`. After an error the outcome is unknown.
fn parse_push_result(finished: Finished) -> Result<Pushed> {
    let stdout = decode_text(&finished.stdout);
    let status = stdout.lines().find_map(|line| {
        let mut columns = line.split('\t');
        Some((columns.next()?, columns.nth(1)?))
    });
    let Some((flag, summary)) = status else { return Err(finished.into_error()) };
    let remote_lines = finished.stderr.lines().filter(|line| line.starts_with("remote:"));
    let message = remote_lines.map(str::trim_end).chain([summary]).collect::<Vec<_>>().join("\n");
    match flag {
        "!" if summary.starts_with("[rejected]") => Ok(Pushed::Moved),
        "!" if summary.starts_with("[remote rejected]") => Ok(Pushed::Refused(message)),
        "!" => Err(GitError::PushUnconfirmed { message }),
        _ => Ok(Pushed::Done),
    }
}
