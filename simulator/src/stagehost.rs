//! The product's own scheduler and verdict rules, with this file in the place of the stages around them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use merge_queue_model::scheduler::{Memory, Plan, Queue, Reading, plan};
use merge_queue_model::verdict::Facts;
use merge_queue_model::{
    Batch, BatchState, Branch, Candidate, CandidateId, CandidateState, Lanes, PathSet, Settings,
};

use crate::{BuildId, ChangeId, Policy, Workload, World};

/// Zero means "never" in the records.
const EPOCH_MS: i64 = 1000;

/// A batch's number is its change's id.
pub struct Stagehost {
    settings: Settings,
    now_ms: i64,
    branch: Branch,
    batches: BTreeMap<u64, Batch>,
    /// Those that the scheduler has not read yet, or has set aside.
    unread: BTreeMap<u64, Batch>,
    arrived: usize,
    memory: Memory,
    path_sets: Vec<PathSet>,
    candidates: Vec<Candidate>,
    /// By the candidate's serial.
    builds: HashMap<u64, BuildId>,
    passed: HashSet<String>,
}

impl Policy for Stagehost {
    fn react(&mut self, world: &mut World) {
        self.now_ms = EPOCH_MS + world.now_ms;
        (std::mem::replace(&mut self.arrived, world.arrived)..world.arrived)
            .for_each(|change| self.enqueue(world, change));
        self.take_results(world);
        while self.speculate(world) {}
    }
}

impl Stagehost {
    /// With lanes where the workload has them, and otherwise the default settings.
    pub fn new(workload: &Workload, workers: usize, max_batch: usize, retries: u32) -> Self {
        let mut settings = Settings::default();
        (settings.max_batch, settings.retries) = (max_batch, retries);
        settings.lanes = if workload.lane_count() > 1 { Lanes::Targets } else { Lanes::All };
        Self {
            settings: settings.with_budget(workers),
            now_ms: 0,
            branch: Branch::at("start"),
            batches: BTreeMap::new(),
            unread: BTreeMap::new(),
            arrived: 0,
            memory: Memory::default(),
            path_sets: Vec::new(),
            candidates: Vec::new(),
            builds: HashMap::new(),
            passed: HashSet::new(),
        }
    }

    fn facts(&self) -> Facts<'_> {
        Facts {
            settings: &self.settings,
            branch: &self.branch,
            batches: &self.batches,
            now_ms: self.now_ms,
        }
    }

    fn enqueue(&mut self, world: &World, change: ChangeId) {
        let (number, lanes) = (change as u64, world.lanes(change).iter().copied().collect());
        let batch = Batch {
            number,
            state: BatchState::Queued,
            lanes,
            queued_at_ms: self.now_ms,
            ..Batch::default()
        };
        self.unread.insert(number, batch);
    }

    fn take_results(&mut self, world: &World) {
        for candidate in self.candidates.iter_mut().filter(|own| own.state.is_unfinished()) {
            let Some(has_passed) = world.result(self.builds[&candidate.id.serial]) else {
                continue;
            };
            self.builds.remove(&candidate.id.serial);
            candidate.state =
                if has_passed { CandidateState::Passed } else { CandidateState::Failed };
            candidate.ended_at_ms = self.now_ms;
            if !candidate.is_unwanted {
                self.branch.hear(candidate, self.settings.retries);
            }
            if has_passed && !candidate.is_unwanted && !candidate.path.is_control {
                self.passed.extend(candidate.commit().map(str::to_owned));
            }
        }
        self.candidates.retain(|own| !own.is_unwanted || own.state.is_unfinished());
    }

    /// Returns whether anything happened that wakes the scheduler again.
    fn speculate(&mut self, world: &mut World) -> bool {
        self.read_window();
        let mut memory = std::mem::take(&mut self.memory);
        let queue =
            Queue { facts: self.facts(), path_sets: &self.path_sets, candidates: &self.candidates };
        let Plan { changed, builds, lands, blames, again_at_ms, .. } = plan(&queue, &mut memory);
        self.memory = memory;
        for set in changed {
            match self.path_sets.binary_search_by_key(&set.head, |own| own.head) {
                Ok(place) => self.path_sets[place] = set,
                Err(place) => self.path_sets.insert(place, set),
            }
        }
        self.path_sets.retain(|set| !set.paths.is_empty());
        blames.iter().for_each(|&id| self.blame(world, id));
        lands.iter().for_each(|&id| self.land(world, id));
        let mut has_result = false;
        for head in builds {
            has_result |= self.follow_paths(world, head);
        }
        has_result || !lands.is_empty() || !blames.is_empty() || again_at_ms == Some(self.now_ms)
    }

    /// Leaves in `batches` what the stage would read from the store.
    fn read_window(&mut self) {
        let Reading { batches: mut wanted, count, from } =
            self.memory.reading(&self.settings, &self.branch);
        let is_queued =
            |(number, batch): (&u64, &Batch)| batch.state.is_in_queue().then_some(*number);
        let mut first: Vec<_> = self
            .batches
            .range(from..)
            .filter_map(is_queued)
            .chain(self.unread.range(from..).filter_map(is_queued).take(count))
            .collect();
        first.sort_unstable();
        wanted.extend(first.into_iter().take(count));
        wanted.sort_unstable();
        let is_based_on = |number: &u64| {
            self.path_sets.iter().flat_map(|set| &set.paths).any(|path| path.base.contains(number))
        };
        let is_unwanted = |number: &u64, batch: &mut Batch| {
            wanted.binary_search(number).is_err()
                && (batch.state != BatchState::Succeeded || !is_based_on(number))
        };
        self.unread.extend(
            self.batches.extract_if(.., is_unwanted).filter(|(_, batch)| batch.state.is_in_queue()),
        );
        for number in wanted
            .into_iter()
            .filter(|number| !self.batches.contains_key(number))
            .collect::<Vec<_>>()
        {
            self.batches.extend(self.unread.remove_entry(&number));
        }
    }

    /// Returns whether a tree turned out to have passed before.
    fn follow_paths(&mut self, world: &mut World, head: u64) -> bool {
        let set = self.path_sets.binary_search_by_key(&head, |own| own.head);
        let set = set.ok().filter(|_| !world.has_ended(head as ChangeId));
        let mut paths = set.map(|place| self.path_sets[place].paths.clone()).unwrap_or_default();
        self.release(world, |own| {
            own.id.head == head
                && paths.extract_if(.., |path| path.number == own.path.number).count() == 0
        });
        let mut has_result = false;
        for path in paths {
            let members: Vec<u64> =
                path.base.iter().copied().chain([head]).filter(|_| !path.is_control).collect();
            let commits =
                if path.is_control { vec![path.tip.clone()] } else { commits(&path.tip, &members) };
            let mut candidate = Candidate {
                id: CandidateId { head, serial: path.number },
                path,
                commits,
                ..Candidate::default()
            };
            if !candidate.path.is_control
                && candidate.commit().is_some_and(|commit| self.passed.contains(commit))
            {
                (candidate.state, has_result) = (CandidateState::Passed, true);
            } else {
                let members: Vec<_> = members
                    .into_iter()
                    .map(|member| member as ChangeId)
                    .filter(|&member| !world.has_landed(member))
                    .collect();
                self.builds.insert(candidate.id.serial, world.start(&members));
                (candidate.state, candidate.started_at_ms) =
                    (CandidateState::Building, self.now_ms);
            }
            self.candidates.push(candidate);
        }
        has_result
    }

    fn release(&mut self, world: &mut World, mut is_released: impl FnMut(&Candidate) -> bool) {
        self.candidates.retain_mut(|own| {
            if !own.is_unwanted && is_released(own) {
                own.is_unwanted = true;
                self.builds.get(&own.id.serial).into_iter().for_each(|&build| world.cancel(build));
            }
            !own.is_unwanted || own.state.is_unfinished()
        });
    }

    fn candidate(&self, id: CandidateId) -> Candidate {
        self.candidates
            .iter()
            .find(|own| own.id == id)
            .expect("a verdict names a candidate")
            .clone()
    }

    fn blame(&mut self, world: &mut World, id: CandidateId) {
        self.facts().blamable(&self.candidate(id)).expect("the rules allow the scheduler's blame");
        world.reject(id.head as ChangeId);
        self.leave(world, id.head, BatchState::Failed);
    }

    fn land(&mut self, world: &mut World, id: CandidateId) {
        let candidate = self.candidate(id);
        let members = self
            .facts()
            .landable(&candidate)
            .expect("the rules allow the scheduler's landing")
            .members;
        let tip = commits(&self.branch.tip, &members).pop().unwrap_or_default();
        self.branch.land(&candidate, &tip, self.now_ms);
        for member in members {
            world.land(member as ChangeId);
            self.leave(world, member, BatchState::Succeeded);
        }
    }

    fn leave(&mut self, world: &mut World, batch: u64, state: BatchState) {
        self.batches.entry(batch).and_modify(|own| own.state = state);
        self.release(world, |own| own.id.head == batch);
    }
}

/// The same changes on the same tip give the same commits, as in Runway.
fn commits(tip: &str, members: &[u64]) -> Vec<String> {
    let apply = |below: &mut String, member: &u64| {
        let mut hasher = DefaultHasher::new();
        (&*below, member).hash(&mut hasher);
        *below = format!("{:x}", hasher.finish());
        Some(below.clone())
    };
    members.iter().scan(tip.to_owned(), apply).collect()
}
