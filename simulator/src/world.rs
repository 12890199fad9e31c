//! Virtual time, the workers and the branch. A policy acts on these, and is judged by what it does.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use crate::{BatchTime, ChangeId, Workload};

/// A cancelled build holds its worker this long, unless it ends sooner.
const CANCEL_MS: i64 = 60_000;

const TIME_PER_LANE: f64 = 0.1;

pub type BuildId = usize;

pub trait Policy {
    /// Called when changes have arrived or builds have stopped.
    fn react(&mut self, world: &mut World);
}

pub struct World<'a> {
    workload: &'a Workload,
    pub now_ms: i64,
    pub workers: usize,
    /// How many changes have arrived.
    pub arrived: usize,
    builds: Vec<Build>,
    /// When each running build stops. A cancel adds an entry, and the first to come counts.
    stops: BinaryHeap<Reverse<(i64, BuildId)>>,
    running: usize,
    /// How often each set of changes has been built.
    attempts: HashMap<u64, u64>,
    pub(crate) endings: Vec<Option<Ending>>,
    pub(crate) worker_ms: i64,
    pub(crate) red_tips: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Ending {
    pub at_ms: i64,
    pub has_landed: bool,
    /// Nothing on the branch stood in its way.
    pub was_good: bool,
}

struct Build {
    started_ms: i64,
    passes: bool,
    has_stopped: bool,
}

impl<'a> World<'a> {
    pub fn run(workload: &'a Workload, workers: usize, policy: &mut dyn Policy) -> Self {
        let mut world = Self {
            workload,
            now_ms: i64::MIN / 2,
            workers,
            arrived: 0,
            builds: Vec::new(),
            stops: BinaryHeap::new(),
            running: 0,
            attempts: HashMap::new(),
            endings: vec![None; workload.changes.len()],
            worker_ms: 0,
            red_tips: 0,
        };
        while world.advance() {
            policy.react(&mut world);
        }
        world
    }

    /// Goes to the next time that the policy is called. Returns false at the end of the run.
    fn advance(&mut self) -> bool {
        let Workload { changes, tick_ms, end_ms, .. } = self.workload;
        let arrival = changes.get(self.arrived).map(|change| change.arrival_ms);
        let stop = self.stops.peek().map(|Reverse((at_ms, _))| *at_ms);
        let next_ms = arrival.into_iter().chain(stop).min().unwrap_or(*end_ms);
        self.now_ms = next_ms.max(self.now_ms + tick_ms).min(*end_ms);
        self.arrived = changes.partition_point(|change| change.arrival_ms <= self.now_ms);
        let is_over = self.now_ms == *end_ms;
        while let Some(&Reverse((at_ms, id))) = self.stops.peek()
            && (at_ms <= self.now_ms || is_over)
        {
            self.stops.pop();
            let build = &mut self.builds[id];
            if !std::mem::replace(&mut build.has_stopped, true) {
                self.running -= 1;
                self.worker_ms += at_ms.min(*end_ms) - build.started_ms;
            }
        }
        !is_over
    }

    pub fn free_workers(&self) -> usize {
        self.workers - self.running
    }

    pub fn lanes(&self, change: ChangeId) -> &'a [u32] {
        &self.workload.changes[change].lanes
    }

    pub fn lane_count(&self) -> usize {
        self.workload.lane_count()
    }

    pub fn has_landed(&self, change: ChangeId) -> bool {
        self.endings[change].is_some_and(|ending| ending.has_landed)
    }

    pub fn has_ended(&self, change: ChangeId) -> bool {
        self.endings[change].is_some()
    }

    /// Builds the branch with these changes, none of which has ended.
    pub fn start(&mut self, members: &[ChangeId]) -> BuildId {
        assert!(self.free_workers() > 0, "a policy started a build with no worker free");
        let Workload { flaky, seed, .. } = self.workload;
        let mix = |number: u64| fastrand::Rng::with_seed(number).u64(..);
        let set =
            members.iter().fold(mix(*seed), |set, &member| set.wrapping_add(mix(member as u64)));
        let attempt = self.attempts.entry(set).and_modify(|count| *count += 1).or_default();
        let is_flake = fastrand::Rng::with_seed(set ^ mix(!*attempt)).f64() < *flaky;
        let passes = !is_flake && members.iter().all(|&member| self.is_good(member, members));
        self.stops.push(Reverse((self.now_ms + self.build_ms(members), self.builds.len())));
        self.builds.push(Build { started_ms: self.now_ms, passes, has_stopped: false });
        self.running += 1;
        self.builds.len() - 1
    }

    fn build_ms(&self, members: &[ChangeId]) -> i64 {
        let changes = members.iter().map(|&member| &self.workload.changes[member]);
        let Some(slowest) = changes.clone().map(|change| change.build_ms).max() else {
            return self.workload.mean_build_ms();
        };
        if self.workload.batch_time == BatchTime::Slowest {
            return slowest;
        }
        let mut lanes: Vec<_> = changes.clone().flat_map(|change| &change.lanes).collect();
        lanes.sort_unstable();
        lanes.dedup();
        // A change's own build time already allows for its own lanes.
        let own = changes.map(|change| change.lanes.len()).max().unwrap_or(1);
        (slowest as f64 * (1.0 + TIME_PER_LANE * (lanes.len() - own) as f64)) as i64
    }

    fn is_good(&self, change: ChangeId, beside: &[ChangeId]) -> bool {
        let own = &self.workload.changes[change];
        !own.is_bad && own.foes.iter().all(|foe| !self.has_landed(*foe) && !beside.contains(foe))
    }

    /// Whether it passed, once it has stopped. A cancelled build's answer must not be used.
    pub fn result(&self, build: BuildId) -> Option<bool> {
        let build = &self.builds[build];
        build.has_stopped.then_some(build.passes)
    }

    pub fn cancel(&mut self, build: BuildId) {
        if !self.builds[build].has_stopped {
            self.stops.push(Reverse((self.now_ms + CANCEL_MS, build)));
        }
    }

    pub fn land(&mut self, change: ChangeId) {
        self.red_tips += u32::from(!self.is_good(change, &[]));
        self.end(change, true);
    }

    pub fn reject(&mut self, change: ChangeId) {
        self.end(change, false);
    }

    fn end(&mut self, change: ChangeId, has_landed: bool) {
        let ending = Ending { at_ms: self.now_ms, has_landed, was_good: self.is_good(change, &[]) };
        assert!(self.endings[change].replace(ending).is_none(), "a policy ended a change twice");
    }
}
