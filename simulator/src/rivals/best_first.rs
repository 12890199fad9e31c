//! uber/submitqueue: best-first over pass and fail paths, with lanes and landing ahead. It has no
//! batches or retries, and never preempts.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BinaryHeap};
use std::fmt;

use crate::{BuildId, ChangeId, Policy, World};

/// A bit for each of a head's dependencies, set if it is assumed to land.
type Assumed = u128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The chance that it gives each change.
    pub score: f64,
    /// A result of a change's all-pass path multiplies or divides its odds by this.
    pub evidence: f64,
}

pub struct BestFirst {
    settings: Settings,
    heads: BTreeMap<ChangeId, Head>,
    /// Those with more dependencies than a path has bits. No such path is likely enough to be built.
    distant: Vec<ChangeId>,
    seen: usize,
    waiting_in_lane: Vec<Vec<ChangeId>>,
}

struct Head {
    dependencies: Vec<ChangeId>,
    paths: BTreeMap<Assumed, BuildId>,
}

/// A head's likeliest path with some assumptions flipped. It leads to two more, neither likelier.
struct Flips {
    score: f64,
    head: usize,
    assumed: Assumed,
    count: u32,
    /// The last flip's place among the head's dependencies, from the cheapest to flip.
    last: Option<usize>,
}

impl Policy for BestFirst {
    fn react(&mut self, world: &mut World) {
        if self.seen == 0 {
            self.waiting_in_lane = vec![Vec::new(); world.lane_count()];
        }
        for change in std::mem::replace(&mut self.seen, world.arrived)..world.arrived {
            world
                .lanes(change)
                .iter()
                .for_each(|&lane| self.waiting_in_lane[lane as usize].push(change));
            self.distant.push(change);
        }
        while let Some((change, lands)) =
            self.heads.iter().find_map(|(&id, head)| Some((id, head.verdict(world)?)))
        {
            self.settle(world, change, lands);
        }
        self.admit(world);
        if world.free_workers() > 0 {
            self.fund(world);
        }
    }
}

impl BestFirst {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            heads: BTreeMap::new(),
            distant: Vec::new(),
            seen: 0,
            waiting_in_lane: Vec::new(),
        }
    }

    fn admit(&mut self, world: &World) {
        let most = Assumed::BITS as usize - 1;
        self.distant.retain(|&change| {
            let lanes =
                || world.lanes(change).iter().map(|&lane| &self.waiting_in_lane[lane as usize]);
            if lanes().any(|lane| lane.get(most).is_some_and(|&last| last < change)) {
                return true;
            }
            let mut dependencies: Vec<_> = lanes()
                .flat_map(|lane| lane.iter().copied().take_while(|&other| other < change))
                .collect();
            dependencies.sort_unstable();
            dependencies.dedup();
            dependencies.len() > most
                || self
                    .heads
                    .insert(change, Head { dependencies, paths: BTreeMap::new() })
                    .is_some()
        });
    }

    fn settle(&mut self, world: &mut World, change: ChangeId, lands: bool) {
        if lands {
            world.land(change)
        } else {
            world.reject(change)
        }
        for &lane in world.lanes(change) {
            self.waiting_in_lane[lane as usize].retain(|&other| other != change);
        }
        let own = self.heads.remove(&change).map(|head| head.paths).unwrap_or_default();
        own.into_values().for_each(|build| world.cancel(build));
        for head in self.heads.values_mut() {
            let Ok(bit) = head.dependencies.binary_search(&change) else { continue };
            head.dependencies.remove(bit);
            for (assumed, build) in std::mem::take(&mut head.paths) {
                if (assumed >> bit & 1 == 1) == lands {
                    head.paths.insert(assumed >> bit >> 1 << bit | assumed & ones(bit), build);
                } else {
                    world.cancel(build);
                }
            }
        }
    }

    fn fund(&mut self, world: &mut World) {
        let Settings { score, evidence } = self.settings;
        let odds = |head: &Head| {
            let result = head
                .paths
                .get(&ones(head.dependencies.len()))
                .and_then(|&build| world.result(build));
            score / (1.0 - score)
                * result.map_or(1.0, |passed| if passed { evidence } else { 1.0 / evidence })
        };
        // For each change: whether it is likelier to land, and the logarithms of that chance and of a flip's cost.
        let guess = |odds: f64| (odds >= 1.0, (odds.max(1.0) / (1.0 + odds)).ln(), odds.ln().abs());
        let (usual, mut heap, mut by_cost) =
            (guess(score / (1.0 - score)), BinaryHeap::new(), Vec::new());
        let first =
            self.waiting_in_lane.iter().filter_map(|lane| lane.first()).min().copied().unwrap_or(0);
        let mut guesses = vec![usual; self.seen - first.min(self.seen)];
        self.heads.iter().for_each(|(id, head)| guesses[id - first] = guess(odds(head)));
        let mut heads: Vec<_> = self.heads.iter_mut().collect();
        for (place, (_, head)) in heads.iter().enumerate() {
            let own = head.dependencies.iter().map(|id| guesses[id - first]);
            let assumed = own
                .clone()
                .rev()
                .fold(0, |assumed, (lands, ..)| assumed << 1 | Assumed::from(lands));
            heap.push(Flips {
                score: own.map(|(_, likely, _)| likely).sum(),
                head: place,
                assumed,
                count: 0,
                last: None,
            });
            by_cost.push(Vec::new());
        }
        while let Some(path) = heap.pop().filter(|_| world.free_workers() > 0) {
            let ((id, head), by_cost) = (&mut heads[path.head], &mut by_cost[path.head]);
            if path.last.is_none() {
                by_cost
                    .extend(head.dependencies.iter().map(|id| guesses[id - first].2).enumerate());
                by_cost.sort_by(|a, b| a.1.total_cmp(&b.1));
            }
            let next = path.last.map_or(0, |last| last + 1);
            if let Some(&(bit, cost)) = by_cost.get(next) {
                let added = Flips {
                    score: path.score - cost,
                    assumed: path.assumed ^ 1 << bit,
                    count: path.count + 1,
                    last: Some(next),
                    ..path
                };
                if let Some((bit, cost)) = path.last.map(|last| by_cost[last]) {
                    heap.push(Flips {
                        score: added.score + cost,
                        assumed: added.assumed ^ 1 << bit,
                        count: path.count,
                        ..added
                    });
                }
                heap.push(added);
            }
            head.paths.entry(path.assumed).or_insert_with(|| {
                let base = head
                    .dependencies
                    .iter()
                    .enumerate()
                    .filter(|(bit, _)| path.assumed >> bit & 1 == 1);
                world.start(&base.map(|(_, &id)| id).chain([**id]).collect::<Vec<_>>())
            });
        }
    }
}

impl Head {
    /// Whether it lands, once that is known.
    fn verdict(&self, world: &World) -> Option<bool> {
        let is_covered = self.paths.len() as Assumed == 1 << self.dependencies.len();
        let all = |result| {
            is_covered && self.paths.values().all(|&build| world.result(build) == Some(result))
        };
        if all(true) {
            Some(true)
        } else {
            (self.dependencies.is_empty() && all(false)).then_some(false)
        }
    }
}

fn ones(count: usize) -> Assumed {
    (1 << count) - 1
}

impl Ord for Flips {
    /// Higher score, then fewer flips, then the head that is further ahead.
    fn cmp(&self, other: &Self) -> Ordering {
        self.score
            .total_cmp(&other.score)
            .then((other.count, other.head).cmp(&(self.count, self.head)))
    }
}

impl PartialOrd for Flips {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Flips {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Flips {}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "score {}, evidence {}", self.score, self.evidence)
    }
}
