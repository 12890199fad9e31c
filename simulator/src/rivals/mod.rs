//! Models of documented algorithms, each at the best fixed settings that a search finds for a workload.

mod best_first;
mod chain;

use std::collections::BTreeMap;

use rayon::prelude::*;

use self::chain::{Chain, Lanes, OnFailure};
use crate::{Policy, Runs, Workload};

/// Settings are searched on this many seeds, and this many of the best then run on all.
const SEARCH_SEEDS: usize = 3;
const FINALISTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rival {
    Serial,
    BorsNg,
    GitHub,
    Zuul,
    /// With lanes, bisected batches and retries, as Mergify, Aviator and Trunk have.
    FullChain,
    BestFirst,
}

/// For each of a rival's settings, which of its values is taken.
type Choice = Vec<usize>;

const DEPTHS: [usize; 7] = [100, 20, 10, 5, 3, 2, 1];
const BATCHES: [usize; 7] = [1, 2, 3, 4, 8, 16, 64];
const PARTS: [usize; 3] = [2, 4, 64];
const ON_FAILURE: [OnFailure; 3] = [OnFailure::Skip, OnFailure::Keep, OnFailure::Await];
const LANES: [Lanes; 3] = [Lanes::Apart, Lanes::Mixed, Lanes::Off];
const SCORES: [f64; 6] = [0.8, 0.4, 0.55, 0.7, 0.9, 0.97];
const EVIDENCE: [f64; 3] = [4.0, 1.0, 30.0];

impl Rival {
    pub const ALL: [Self; 6] =
        [Self::Serial, Self::BorsNg, Self::GitHub, Self::Zuul, Self::FullChain, Self::BestFirst];

    pub fn name(self) -> &'static str {
        match self {
            Self::Serial => "serial",
            Self::BorsNg => "bors-ng",
            Self::GitHub => "GitHub",
            Self::Zuul => "Zuul",
            Self::FullChain => "full chain",
            Self::BestFirst => "best-first",
        }
    }

    /// How many values each setting has.
    fn settings(self) -> Vec<usize> {
        match self {
            Self::Serial | Self::BorsNg | Self::Zuul => Vec::new(),
            Self::GitHub => vec![DEPTHS.len(), ON_FAILURE.len()],
            Self::FullChain => {
                vec![DEPTHS.len(), ON_FAILURE.len(), BATCHES.len(), LANES.len(), 3, PARTS.len()]
            }
            Self::BestFirst => vec![SCORES.len(), EVIDENCE.len()],
        }
    }

    /// With its settings in words.
    fn policy(self, choice: &[usize]) -> (Box<dyn Policy>, String) {
        let serial = chain::Settings {
            depth: 1,
            adapts: false,
            batch: 1,
            parts: 2,
            retries: 0,
            lanes: Lanes::Off,
            on_failure: OnFailure::Skip,
            later_pass_counts: false,
        };
        let chain = || chain::Settings {
            depth: DEPTHS[choice[0]],
            on_failure: ON_FAILURE[choice[1]],
            later_pass_counts: true,
            ..serial
        };
        let settings = match self {
            Self::Serial => serial,
            Self::BorsNg => chain::Settings { batch: usize::MAX, ..serial },
            Self::GitHub => chain(),
            Self::Zuul => chain::Settings { depth: 20, adapts: true, ..serial },
            Self::FullChain => chain::Settings {
                batch: BATCHES[choice[2]],
                lanes: LANES[choice[3]],
                retries: choice[4] as u32,
                parts: PARTS[choice[5]],
                ..chain()
            },
            Self::BestFirst => {
                let settings = best_first::Settings {
                    score: SCORES[choice[0]],
                    evidence: EVIDENCE[choice[1]],
                };
                return (Box::new(best_first::BestFirst::new(settings)), settings.to_string());
            }
        };
        (
            Box::new(Chain::new(settings)),
            if choice.is_empty() { String::new() } else { settings.to_string() },
        )
    }

    /// The one of these that does best, with its runs and its settings in words.
    pub fn best_of(
        rivals: &[Self],
        workloads: &[Workload],
        workers: usize,
    ) -> (Self, Runs, String) {
        let runs = |rival: Self, choice: &[usize], workloads| {
            Runs::of(workloads, workers, |_| rival.policy(choice).0)
        };
        let few = &workloads[..workloads.len().min(SEARCH_SEEDS)];
        let search = |&rival: &Self| {
            let tried = rival.search(|choice| runs(rival, choice, few).rank());
            let mut tried: Vec<_> =
                tried.into_iter().map(|(choice, rank)| (rank, rival, choice)).collect();
            tried.sort_by(|a, b| a.0.total_cmp(&b.0));
            // Settings that make no difference here tie, and would fill the final.
            tried.dedup_by_key(|(rank, ..)| *rank);
            tried.truncate(FINALISTS);
            tried
        };
        let mut tried: Vec<_> = rivals.par_iter().flat_map(search).collect();
        tried.sort_by(|a, b| a.0.total_cmp(&b.0));
        // One more than a single rival can bring, so that the runner-up is always there.
        let finalists = tried.iter().take(FINALISTS + 1);
        let finalists = finalists.map(|(_, rival, choice)| {
            (*rival, runs(*rival, choice, workloads), rival.policy(choice).1)
        });
        finalists.min_by(|a, b| a.1.rank().total_cmp(&b.1.rank())).expect("a rival was given")
    }

    /// Changes one setting at a time until none helps, from the first values and from the middle ones.
    fn search(self, rank: impl Fn(&[usize]) -> f64) -> BTreeMap<Choice, f64> {
        let (counts, mut tried) = (self.settings(), BTreeMap::new());
        for mut best in [vec![0; counts.len()], counts.iter().map(|count| count / 2).collect()] {
            let mut rank =
                |choice: &Choice| *tried.entry(choice.clone()).or_insert_with(|| rank(choice));
            let mut least = f64::INFINITY;
            while rank(&best) < least {
                least = rank(&best);
                for (setting, value) in counts
                    .iter()
                    .enumerate()
                    .flat_map(|(setting, &count)| (0..count).map(move |value| (setting, value)))
                {
                    let mut choice = best.clone();
                    choice[setting] = value;
                    if rank(&choice) < rank(&best) {
                        best = choice;
                    }
                }
            }
        }
        tried
    }
}
