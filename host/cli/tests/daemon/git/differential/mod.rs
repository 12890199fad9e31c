//! Lands generated histories with each strategy, and compares the results with plain git's.
//!
//! `HISTORY_SEEDS=0..2000` selects the seeds.

mod generator;
mod oracle;
mod work_tree;

use std::collections::BTreeMap;
use std::ops::Range;

use self::generator::{Generator, History, SUBMODULE_PATH};
use self::oracle::{Landing, Verdict};
use self::work_tree::WorkTree;
use crate::runway;
use crate::support::*;

const DEFAULT_SEEDS: Range<u64> = 0..25;

/// A new repository keeps the cost of a history constant.
const HISTORIES_PER_DAEMON: usize = 40;

const STRATEGIES: [&str; 4] = ["REBASE", "SQUASH_REBASE", "MERGE", "PROMOTE"];

#[derive(Default)]
struct Report {
    counts: BTreeMap<(&'static str, Verdict), usize>,
    mismatches: Vec<String>,
}

#[tokio::test]
async fn generated_histories_land_as_git_lands_them() {
    let seeds = std::env::var("HISTORY_SEEDS").map_or(DEFAULT_SEEDS, |range| {
        let (start, end) = range.split_once("..").expect("HISTORY_SEEDS is START..END");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let mut report = Report::default();
    for seeds in Vec::from_iter(seeds).chunks(HISTORIES_PER_DAEMON) {
        compare_histories(seeds, &mut report).await;
    }
    for ((strategy, verdict), count) in &report.counts {
        println!("{strategy} {verdict:?} {count}");
    }
    assert!(report.mismatches.is_empty(), "{}", report.mismatches.join("\n"));
    assert!(report.counts.keys().any(|(_, verdict)| *verdict == Verdict::SameCommits));
}

async fn compare_histories(seeds: &[u64], report: &mut Report) {
    let (daemon, repo) = runway::with_repo("").await;
    let git = WorkTree { path: repo.beside("clone") };
    let empty_tree = git.run(&["mktree"]);
    let root = git.run(&["commit-tree", &empty_tree, "-m", "root"]);

    // A line of three commits, and a fourth that diverges from it.
    let submodule = Repo::new();
    let mut submodule_commits = vec![submodule.rev("main")];
    for (base, name) in [("main", "one"), ("one", "two"), ("main", "diverged")] {
        submodule.branch_from(base, name, &[&format!("{name}=1")]);
        submodule_commits.push(submodule.rev(name));
    }
    let submodule_url = submodule.path().display().to_string();
    git.run(&["clone", &submodule_url, SUBMODULE_PATH]);

    for &seed in seeds {
        let history =
            Generator::new(&git, &submodule_url, &submodule_commits, seed).generate(&root);
        let refspecs: Vec<_> = (history.heads.iter().enumerate())
            .map(|(index, head)| format!("+{head}:refs/heads/change-{index}"))
            .chain([format!("+{}:refs/heads/target", history.target)])
            .collect();
        let refspecs = refspecs.iter().map(String::as_str);
        git.run(&["push", "origin"].into_iter().chain(refspecs).collect::<Vec<_>>());
        for strategy in STRATEGIES {
            repo.git(&["update-ref", "refs/heads/main", &history.target]);
            if let Err(mismatch) = land_history(&daemon, &git, &history, strategy, report).await {
                report.mismatches.push(format!("seed {seed}, {strategy}: {mismatch}"));
            }
        }
    }
    assert!(daemon.dead_letters().await.is_empty());
}

async fn land_history(
    daemon: &Daemon,
    git: &WorkTree,
    history: &History,
    strategy: &'static str,
    report: &mut Report,
) -> Result<(), String> {
    let mut tip = history.target.clone();
    let mut rewritten_heads: Vec<&str> = Vec::new();
    for (index, head) in history.heads.iter().enumerate() {
        let uri = format!("git://localhost/app/refs%2Fheads%2Fchange-{index}/{head}");
        let outputs = runway::merge(daemon, strategy, &[&uri]).await;
        git.run(&["fetch", "origin", "main"]);
        let new_tip = git.resolve("FETCH_HEAD");
        assert!(outputs.is_ok() || new_tip == tip, "a refusal moved the branch");
        let result = outputs.map(|_| new_tip.clone());

        let reached = rewritten_heads.iter().copied().filter(|lower| git.is_ancestor(lower, head));
        let landed_heads = reached.collect();
        let landing = Landing { git, strategy, tip: &tip, head, landed_heads, result: &result };
        let Some(verdict) = landing.judge() else {
            let graph = git.run(&["log", "--graph", "--oneline", "--raw", &new_tip, head]);
            return Err(format!(
                "change {index} at {head:.7} on {tip:.7} gave {result:?}\n{graph}"
            ));
        };
        *report.counts.entry((strategy, verdict)).or_default() += 1;
        if new_tip != tip && strategy.ends_with("REBASE") {
            rewritten_heads.push(head);
        }
        tip = new_tip;
    }
    Ok(())
}
