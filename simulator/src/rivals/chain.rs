//! One chain that assumes all pass. Serial, bors-ng, GitHub, Zuul and the chain with lanes, batches
//! and retries are all this, with different settings.

use std::fmt;

use fixedbitset::FixedBitSet;

use crate::{BuildId, ChangeId, Policy, World};

const ZUUL_FLOOR: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The most batches in a line.
    pub depth: usize,
    /// The depth gains one for each landing, and halves for each rejection.
    pub adapts: bool,
    pub batch: usize,
    /// A failed batch is split into this many, which are built side by side.
    pub parts: usize,
    pub retries: u32,
    pub lanes: Lanes,
    pub on_failure: OnFailure,
    /// A pass lands all that it stands on.
    pub later_pass_counts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lanes {
    Off,
    /// A batch keeps to lanes that its members share.
    Apart,
    Mixed,
}

/// What those behind a failed batch do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnFailure {
    /// They start again without it at once.
    Skip,
    /// They go on until it leaves the queue.
    Keep,
    /// They go on, and it stays while the next one's build may yet clear it.
    Await,
}

pub struct Chain {
    settings: Settings,
    batches: Vec<Batch>,
    unbatched: Vec<ChangeId>,
    seen: usize,
    lane_count: usize,
}

#[derive(Default)]
struct Batch {
    members: Vec<ChangeId>,
    /// With the changes that it stands on.
    build: Option<(BuildId, Vec<ChangeId>)>,
    retried: u32,
}

/// Which batches each one depends on, directly or not.
struct Lines {
    ahead: Vec<FixedBitSet>,
    last_in_lane: Vec<Option<usize>>,
}

impl Policy for Chain {
    fn react(&mut self, world: &mut World) {
        self.unbatched.extend(self.seen..world.arrived);
        if std::mem::replace(&mut self.seen, world.arrived) == 0 {
            self.lane_count = world.lane_count();
        }
        let mut lines = self.restart_outdated(world);
        while self.decide(world, &lines) {
            self.batches.retain(|batch| !world.has_ended(batch.members[0]));
            lines = self.restart_outdated(world);
        }
        for place in 0..self.batches.len() {
            self.fund(world, place, &lines);
        }
        self.form_batches(world, &mut lines);
    }
}

impl Chain {
    pub fn new(settings: Settings) -> Self {
        Self { settings, batches: Vec::new(), unbatched: Vec::new(), seen: 0, lane_count: 1 }
    }

    fn lanes<'a>(&self, world: &World<'a>, members: &[ChangeId]) -> Vec<usize> {
        match self.settings.lanes {
            Lanes::Off => vec![0],
            _ => members
                .iter()
                .flat_map(|&member| world.lanes(member))
                .map(|&lane| lane as usize)
                .collect(),
        }
    }

    fn restart_outdated(&mut self, world: &mut World) -> Lines {
        let mut lines = Lines { ahead: Vec::new(), last_in_lane: vec![None; self.lane_count] };
        for place in 0..self.batches.len() {
            lines.push(&self.lanes(world, &self.batches[place].members));
            let Some((build, base)) = &self.batches[place].build else { continue };
            let unlanded = base.iter().copied().filter(|&change| !world.has_landed(change));
            if !unlanded.eq(self.base(world, &lines.ahead[place])) {
                world.cancel(*build);
                self.batches[place].build = None;
            }
        }
        lines
    }

    fn base(&self, world: &World, ahead: &FixedBitSet) -> impl Iterator<Item = ChangeId> {
        let counts = |batch: &&Batch| {
            let is_suspect = batch.result(world).map_or(batch.retried > 0, |passed| !passed);
            !is_suspect || self.settings.on_failure != OnFailure::Skip
        };
        ahead
            .ones()
            .map(|place| &self.batches[place])
            .filter(counts)
            .flat_map(|batch| batch.members.iter().copied())
    }

    /// Returns whether anything changed.
    fn decide(&mut self, world: &mut World, lines: &Lines) -> bool {
        let mut has_landed = false;
        for (place, batch) in self.batches.iter().enumerate() {
            let ahead = || lines.ahead[place].ones().map(|ahead| &self.batches[ahead]);
            let is_proved = |base: &[ChangeId], other: &Batch| {
                let first = other.members[0];
                base.contains(&first)
                    && (self.settings.later_pass_counts || world.has_landed(first))
            };
            let Some((_, base)) =
                batch.build.as_ref().filter(|_| batch.result(world) == Some(true))
            else {
                continue;
            };
            if ahead().all(|other| is_proved(base, other)) {
                for landing in ahead().chain([batch]) {
                    if !world.has_ended(landing.members[0]) {
                        landing.build.iter().for_each(|(build, _)| world.cancel(*build));
                        landing.members.iter().for_each(|&member| world.land(member));
                        self.settings.depth += usize::from(self.settings.adapts);
                    }
                }
                has_landed = true;
            }
        }
        let is_awaited = |place: usize| {
            let next = (place..self.batches.len()).find(|&next| lines.ahead[next].contains(place));
            let is_running = |next: usize| {
                self.batches[next].build.is_some() && self.batches[next].result(world).is_none()
            };
            self.settings.on_failure == OnFailure::Await && next.is_some_and(is_running)
        };
        let failed = (0..self.batches.len()).find(|&place| {
            lines.ahead[place].is_clear()
                && self.batches[place].result(world) == Some(false)
                && !is_awaited(place)
        });
        has_landed || failed.map(|place| self.fail(world, place)).is_some()
    }

    fn fail(&mut self, world: &mut World, place: usize) {
        let batch = &mut self.batches[place];
        if batch.members.len() > 1 {
            // The last part on the others is the tree that has failed, so it keeps that result.
            let size = batch.members.len().div_ceil(self.settings.parts);
            let others: Vec<_> = batch.members.drain(..batch.members.len() - size).collect();
            batch.build.iter_mut().for_each(|(_, base)| base.clone_from(&others));
            let parts = others
                .chunks(size)
                .map(|members| Batch { members: members.to_vec(), ..Batch::default() });
            self.batches.splice(place..place, parts);
        } else if batch.retried < self.settings.retries {
            (batch.build, batch.retried) = (None, batch.retried + 1);
        } else {
            world.reject(batch.members[0]);
            if self.settings.adapts {
                self.settings.depth = (self.settings.depth / 2).max(ZUUL_FLOOR);
            }
        }
    }

    fn fund(&mut self, world: &mut World, place: usize, lines: &Lines) {
        let is_in_reach = lines.ahead[place].count_ones(..) < self.settings.depth;
        if self.batches[place].build.is_none() && world.free_workers() > 0 && is_in_reach {
            let base: Vec<_> = self.base(world, &lines.ahead[place]).collect();
            let build = world.start(&[&base[..], &self.batches[place].members].concat());
            self.batches[place].build = Some((build, base));
        }
    }

    fn form_batches(&mut self, world: &mut World, lines: &mut Lines) {
        while world.free_workers() > 0 && !self.unbatched.is_empty() {
            let members = self.next_batch(world, lines);
            if members.is_empty() {
                return;
            }
            self.unbatched.retain(|change| members.binary_search(change).is_err());
            lines.push(&self.lanes(world, &members));
            self.batches.push(Batch { members, ..Batch::default() });
            self.fund(world, self.batches.len() - 1, lines);
        }
    }

    /// A change that has to wait keeps those behind it in its lanes waiting.
    fn next_batch(&self, world: &World, lines: &Lines) -> Vec<ChangeId> {
        let [mut blocked, mut taken] =
            [(); 2].map(|()| FixedBitSet::with_capacity(self.lane_count));
        let (mut members, mut ahead) = (Vec::new(), FixedBitSet::new());
        for &change in &self.unbatched {
            let own = if self.settings.lanes == Lanes::Off { &[0] } else { world.lanes(change) };
            let lanes = || own.iter().map(|&lane| lane as usize);
            let belongs = members.is_empty()
                || self.settings.lanes != Lanes::Apart
                || lanes().any(|lane| taken[lane]);
            let is_free = belongs && !lanes().any(|lane| blocked[lane]);
            let line = is_free.then(|| &lines.ahead_of(lanes()) | &ahead);
            match line.filter(|line| line.count_ones(..) < self.settings.depth) {
                Some(line) => {
                    ahead = line;
                    taken.extend(lanes());
                    members.push(change);
                }
                None => blocked.extend(lanes()),
            }
            if members.len() == self.settings.batch
                || (self.settings.lanes == Lanes::Off && blocked[0])
            {
                break;
            }
        }
        members
    }
}

impl Batch {
    fn result(&self, world: &World) -> Option<bool> {
        world.result(self.build.as_ref()?.0)
    }
}

impl Lines {
    fn ahead_of(&self, lanes: impl Iterator<Item = usize>) -> FixedBitSet {
        let mut ahead = FixedBitSet::with_capacity(self.ahead.len());
        for last in lanes.filter_map(|lane| self.last_in_lane[lane]) {
            ahead.insert(last);
            ahead.union_with(&self.ahead[last]);
        }
        ahead
    }

    fn push(&mut self, lanes: &[usize]) {
        let ahead = self.ahead_of(lanes.iter().copied());
        lanes.iter().for_each(|&lane| self.last_in_lane[lane] = Some(self.ahead.len()));
        self.ahead.push(ahead);
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { depth, batch, parts, retries, lanes, on_failure, .. } = self;
        write!(
            f,
            "depth {depth}, batch {batch} in {parts} parts, retries {retries}, lanes {lanes:?}, on failure {on_failure:?}"
        )
    }
}
