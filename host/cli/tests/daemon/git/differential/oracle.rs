//! Judges one landing by what plain git makes of the same commits.

use super::work_tree::WorkTree;

/// How a landing relates to git's result. Each case after the first two is a difference that the
/// manual lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    SameCommits,
    BothRefuse,
    LandedHeadIsExcluded,
    RevertedCommitIsReapplied,
    DuplicateIsNotMerged,
    RefusedForMergeChanges,
    RefusedForEmptyDiff,
    RefusedAsUndone,
    RefusedAsAmbiguous,
}

pub struct Landing<'a> {
    pub git: &'a WorkTree,
    pub strategy: &'a str,
    pub tip: &'a str,
    pub head: &'a str,
    /// The heads that the queue has rewritten into `tip`, and that `head` reaches.
    pub landed_heads: Vec<&'a str>,
    /// The branch's new commit, or the reason for the refusal.
    pub result: &'a Result<String, String>,
}

impl Landing<'_> {
    /// Returns `None` if the landing differs from git's in a way that the manual does not list.
    pub fn judge(&self) -> Option<Verdict> {
        if let Some(verdict) = self.judge_on(self.tip) {
            return Some(verdict);
        }
        // Git is told of a landed head by a commit that has the tip's tree and that head as a parent.
        let tree = format!("{}^{{tree}}", self.tip);
        self.landed_heads.iter().find_map(|head| {
            let graft =
                self.git.run(&["commit-tree", &tree, "-p", self.tip, "-p", head, "-m", "-"]);
            self.judge_on(&graft).map(|_| Verdict::LandedHeadIsExcluded)
        })
    }

    fn judge_on(&self, base: &str) -> Option<Verdict> {
        let expected = self.run_strategy(base, &[]);
        match (self.result, &expected) {
            (Err(_), None) => Some(Verdict::BothRefuse),
            (Err(reason), Some(expected)) => self.judge_refusal(base, expected, reason),
            (Ok(actual), Some(expected)) if self.is_same(base, actual, expected) => {
                Some(Verdict::SameCommits)
            }
            (Ok(actual), _) if self.strategy == "REBASE" => {
                let reapplied = self.run_strategy(base, &["--reapply-cherry-picks"])?;
                let is_explained = self.is_same(base, actual, &reapplied)
                    && self.merge_net_diff(base)? == self.get_tree(actual)
                    && expected.as_deref() == Some(base);
                is_explained.then_some(Verdict::RevertedCommitIsReapplied)
            }
            (Ok(actual), Some(expected)) => {
                let is_explained = self.strategy == "MERGE"
                    && actual == self.tip
                    && self.get_tree(expected) == self.get_tree(base)
                    && !self.has_empty_diff(base);
                is_explained.then_some(Verdict::DuplicateIsNotMerged)
            }
            (Ok(_), None) => None,
        }
    }

    /// Git succeeded with `expected`. The queue's reason must be true.
    fn judge_refusal(&self, base: &str, expected: &str, reason: &str) -> Option<Verdict> {
        let adds_nothing = expected == base;
        let loses_something = self.merge_net_diff(base) != Some(self.get_tree(expected));
        let range = format!("{base}..{}", self.head);
        let (verdict, is_true) = if reason.contains("merge commit with changes of its own") {
            let args = ["log", "--merges", "--remerge-diff", "--format=", &range];
            (Verdict::RefusedForMergeChanges, loses_something && !self.git.run(&args).is_empty())
        } else if reason.contains("changes no file") {
            (Verdict::RefusedForEmptyDiff, adds_nothing && self.has_empty_diff(base))
        } else if reason.contains("has changed their lines since") {
            (Verdict::RefusedAsUndone, adds_nothing && loses_something)
        } else if reason.contains("has undone its changes") {
            (Verdict::RefusedAsUndone, adds_nothing && !self.has_merged_content(base))
        } else if reason.contains("and has reverted it") {
            let skips_commits = self.git.run(&["cherry", base, self.head]).contains("- ");
            (Verdict::RefusedAsAmbiguous, skips_commits && loses_something)
        } else {
            // Git's own two readings disagree: the net diff, and the commits after the named one.
            let commit = reason.split_once("up to commit ")?.1.get(..12)?;
            let tree = format!("{base}^{{tree}}");
            let graft = self.git.run(&["commit-tree", &tree, "-p", base, "-p", commit, "-m", "-"]);
            let has_content = self.merge_commit(base, commit) == Some(self.get_tree(base));
            let is_ambiguous = self.merge_net_diff(&graft) != self.merge_net_diff(base);
            (Verdict::RefusedAsAmbiguous, has_content && is_ambiguous)
        };
        is_true.then_some(verdict)
    }

    /// Returns the commit that git makes, or `None` if it fails.
    fn run_strategy(&self, base: &str, rebase_options: &[&str]) -> Option<String> {
        let git = self.git;
        git.check_out(base);
        let is_success = match self.strategy {
            "REBASE" => {
                let args = [&["rebase", "--no-ff"], rebase_options, &[base, self.head]].concat();
                let is_success = git.succeeds(&args);
                if !is_success {
                    git.succeeds(&["rebase", "--quit"]);
                }
                is_success
            }
            "SQUASH_REBASE" => {
                let is_success = git.succeeds(&["merge", "--squash", self.head]);
                // It fails if there is nothing to commit.
                git.succeeds(&["commit", "--message=squash"]);
                is_success
            }
            "MERGE" => git.succeeds(&["merge", "--no-ff", "--no-edit", self.head]),
            _ => git.succeeds(&["merge", "--ff-only", self.head]),
        };
        is_success.then(|| git.resolve("HEAD"))
    }

    /// Compares trees, ancestry, authors and messages.
    fn is_same(&self, base: &str, actual: &str, expected: &str) -> bool {
        let log = |format: &str, from: &str, to: &str| {
            self.git.run(&["log", "--first-parent", "--date=raw", format, &format!("{from}..{to}")])
        };
        let format = match self.strategy {
            "REBASE" => "--format=%T %an <%ae> %ad%n%B",
            "PROMOTE" => "--format=%H",
            _ => "--format=%T",
        };
        if !self.git.is_ancestor(self.tip, actual)
            || log(format, self.tip, actual) != log(format, base, expected)
        {
            return false;
        }
        let parents = || log("--format=%P", self.tip, actual);
        match self.strategy {
            _ if actual == self.tip => true,
            "REBASE" => !parents().contains(' '),
            "MERGE" => parents() == format!("{} {}", self.tip, self.head),
            "SQUASH_REBASE" => parents() == self.tip && self.keeps_metadata(base, actual),
            _ => true,
        }
    }

    /// A squash has the first commit's author, and every line of every commit's message.
    fn keeps_metadata(&self, base: &str, squash: &str) -> bool {
        let range = format!("{base}..{}", self.head);
        let log_change = |format: &str| {
            self.git.run(&["log", "--no-merges", "--topo-order", "--reverse", format, &range])
        };
        let log_squash = |format: &str| self.git.run(&["log", "-1", format, squash]);
        let author = log_squash("--format=%an <%ae>");
        let message = log_squash("--format=%B");
        log_change("--format=%an <%ae>").lines().next().is_none_or(|first| first == author)
            && log_change("--format=%B").lines().all(|line| message.contains(line))
    }

    fn merge_net_diff(&self, base: &str) -> Option<String> {
        self.merge_commit(base, self.head)
    }

    fn merge_commit(&self, base: &str, commit: &str) -> Option<String> {
        self.git.check_out(base);
        self.git.succeeds(&["merge", "--squash", commit]).then(|| self.git.run(&["write-tree"]))
    }

    fn has_empty_diff(&self, base: &str) -> bool {
        let merge_base = self.git.run(&["merge-base", base, self.head]);
        self.get_tree(&merge_base) == self.get_tree(self.head)
    }

    /// For a head in the branch's history: whether applying its net diff again would change nothing.
    fn has_merged_content(&self, base: &str) -> bool {
        let merges = self.git.list_revisions(&["--merges", "--parents", "--reverse", base]);
        let merge = merges.iter().find(|line| line.ends_with(self.head));
        let start = match merge.and_then(|line| line.split(' ').nth(1)) {
            Some(first_parent) => self.git.run(&["merge-base", first_parent, self.head]),
            None => format!("{}^", self.head),
        };
        let net =
            self.git.run(&["commit-tree", &self.get_tree(self.head), "-p", &start, "-m", "-"]);
        self.git.check_out(base);
        self.git.succeeds(&["cherry-pick", "--no-commit", &net])
            && self.git.run(&["write-tree"]) == self.get_tree(base)
    }

    fn get_tree(&self, commit: &str) -> String {
        self.git.resolve(&format!("{commit}^{{tree}}"))
    }
}
