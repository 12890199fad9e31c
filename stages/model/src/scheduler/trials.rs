//! The paths that are funded, each with what has become of its candidate.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use super::beliefs::Beliefs;
use super::board::Board;
use super::memory::Failure;
use super::rates::Risks;
use super::worlds::join;
use super::{Memory, Note, Plan, Queue};
use crate::{Batch, BatchState, Candidate, CandidateState, Path, PathSet, Priority};

pub(super) struct Trial<'a> {
    pub head: u64,
    pub path: Cow<'a, Path>,
    pub candidate: Option<&'a Candidate>,
    /// The places of those that have not landed, ending with the head. Empty for a control.
    pub members: Vec<usize>,
    /// How many of the first members have to land by other builds before this one can.
    pub waits: usize,
    /// The same for each trial of the same members.
    pub key: u64,
    /// The landings in its lanes that it lacks. With any, its result decides nothing.
    pub missed: u32,
    is_seen: bool,
    pub is_dropped: bool,
    /// What it gains beyond those before it: by verdicts, and by what it shows.
    pub settles: f64,
    pub shows: f64,
}

pub(super) struct Trials<'a> {
    queue: &'a Queue<'a>,
    /// In the order in which they have the right to land.
    pub all: Vec<Trial<'a>>,
    /// The heads whose path sets have changed, and whether their paths have.
    changed: BTreeMap<u64, bool>,
    funded: u64,
    /// How often each tree has failed, by its key.
    failures: BTreeMap<u64, u32>,
    /// The passes that are news.
    passed: Vec<u64>,
}

impl<'a> Trials<'a> {
    pub fn read(queue: &'a Queue<'a>, board: &Board, landed: &[&Batch]) -> Self {
        let wanted = queue.candidates.iter().filter(|candidate| !candidate.is_unwanted);
        let mut candidates: Vec<_> =
            wanted.map(|own| ((own.id.head, own.path.number), Some(own))).collect();
        candidates.sort_unstable_by_key(|(key, _)| *key);
        let mut trials = Self {
            queue,
            all: Vec::new(),
            changed: BTreeMap::new(),
            funded: 0,
            failures: BTreeMap::new(),
            passed: Vec::new(),
        };
        for (set, path) in
            queue.path_sets.iter().flat_map(|set| set.paths.iter().map(move |path| (set, path)))
        {
            let found = candidates.binary_search_by_key(&(set.head, path.number), |(key, _)| *key);
            let candidate =
                found.ok().and_then(|place| candidates[place].1.take_if(|own| own.path == *path));
            let trial = Trial::read(board, set, path, candidate, landed);
            if trial.missed > 0 && !set.outdated.contains(&(path.number, trial.missed)) {
                trials.changed.entry(set.head).or_default();
            }
            if trial.result() == Some(false) && trial.missed == 0 && !trial.is_dropped {
                *trials.failures.entry(trial.key).or_default() += 1;
            }
            trials.funded = trials.funded.max(path.number);
            trials.all.push(trial);
        }
        trials
            .changed
            .extend(candidates.into_iter().filter_map(|(_, orphan)| Some((orphan?.id.head, true))));
        trials.all.sort_by_cached_key(|trial| {
            let is_hotfix =
                |member: &usize| board.seats[*member].batch.priority == Priority::Hotfix;
            let turn = trial.members.last().copied().filter(|_| !board.may_overtake);
            (trial.missed > 0, turn, !trial.members.iter().any(is_hotfix), trial.path.number)
        });
        trials
    }

    /// Adds the new results to the memory.
    pub fn learn(&mut self, board: &Board, memory: &mut Memory) {
        self.funded = self.funded.max(memory.funded);
        let is_red = board.facts.branch.red.is_some();
        if is_red {
            memory.failures.clear();
        }

        for trial in self.all.iter_mut().filter(|trial| !trial.is_seen && !trial.members.is_empty())
        {
            let (Some(has_passed), Some(candidate)) = (trial.result(), trial.candidate) else {
                continue;
            };
            trial.is_seen = true;
            self.changed.entry(trial.head).or_default();
            self.passed.extend(has_passed.then_some(trial.path.number));
            if !is_red && candidate.state != CandidateState::Empty {
                trial.teach(board, memory, candidate, has_passed);
            }
        }
    }

    pub fn live(&self) -> impl Iterator<Item = &Trial<'a>> {
        self.all.iter().filter(|trial| !trial.is_dropped)
    }

    /// Whether a failed trial is the last word on its head, should all of its base land.
    pub fn convicts(&self, failed: &Trial, beliefs: &Beliefs) -> bool {
        let (head, is_alone) =
            (failed.members[failed.members.len() - 1], failed.members.len() == 1);
        let count = self.failures.get(&failed.key).copied().unwrap_or(1);
        let (alone, on_others) = if is_alone { (count, 0) } else { (0, count) };
        failed.candidate.is_some_and(Candidate::has_failed_for_sure)
            || beliefs.is_convicted(head, alone, on_others)
    }

    pub fn has_changed(&self) -> bool {
        !self.changed.is_empty() || self.all.iter().any(|trial| trial.is_dropped)
    }

    pub fn next_number(&self) -> u64 {
        self.funded + 1
    }

    /// The slots that are free, and those that will be once the builds that nobody wants have stopped.
    pub fn slots(&self) -> (usize, usize) {
        let unfinished =
            self.queue.candidates.iter().filter(|own| own.state.is_unfinished()).count();
        let running = || self.live().filter(|trial| trial.result().is_none());
        let taken = unfinished + running().filter(|trial| trial.candidate.is_none()).count();
        let [free, eventually] = [taken, running().count()]
            .map(|used| self.queue.facts.settings.budget().saturating_sub(used));
        (free, eventually - free)
    }

    /// With no members, it is a control.
    pub fn fund(&mut self, board: &Board, head: usize, members: Vec<usize>, size: usize) {
        self.funded += 1;
        let base = &members[..members.len().saturating_sub(1)];
        let left_out = board.seats[head]
            .ahead
            .ones()
            .filter(|ahead| !members.is_empty() && !base.contains(ahead));
        let path = Path {
            number: self.funded,
            tip: board.facts.branch.tip.clone(),
            base: base.iter().map(|&member| board.number(member)).collect(),
            without: left_out.map(|ahead| board.number(ahead)).collect(),
            size,
            is_control: members.is_empty(),
            ..Path::default()
        };
        let (head, key) = (board.number(head), key(board, &members));
        self.changed.insert(head, true);
        self.all.push(Trial {
            head,
            path: Cow::Owned(path),
            candidate: None,
            members,
            waits: 0,
            key,
            missed: 0,
            is_seen: false,
            is_dropped: false,
            shows: 0.0,
            settles: 0.0,
        });
    }

    pub fn store(mut self, board: &Board, memory: &mut Memory, plan: &mut Plan) {
        memory.funded = self.funded;
        let stands =
            |trial: &&Trial| trial.result() == Some(true) && trial.missed == 0 && !trial.is_dropped;
        let has_a_pass: BTreeSet<u64> =
            self.all.iter().filter(stands).map(|trial| trial.head).collect();
        for trial in &mut self.all {
            let is_waiting = board
                .place_of(trial.head)
                .is_some_and(|head| board.seats[head].batch.state == BatchState::Queued);
            let is_landing = trial.candidate.is_some_and(|own| plan.lands.contains(&own.id));
            trial.is_dropped |= trial.missed > 0 && trial.result().is_some();
            if trial.is_dropped {
                self.changed.insert(trial.head, true);
            } else if trial.candidate.is_none() {
                trial
                    .members
                    .iter()
                    .for_each(|&member| memory.known[board.seats[member].index].is_started = true);
            }
            let (is_pass, is_news) = (
                trial.result() == Some(true) && is_waiting && !trial.path.is_control,
                self.passed.contains(&trial.path.number),
            );
            if is_pass && trial.is_dropped && !has_a_pass.contains(&trial.head) {
                plan.notes.push((trial.head, Note::Invalidated(trial.path.clone().into_owned())));
            } else if is_pass && is_news && !trial.is_dropped && !is_landing {
                plan.notes.push((trial.head, Note::Waiting(trial.path.clone().into_owned())));
            }
        }
        let mut sets: BTreeMap<_, _> = self
            .changed
            .keys()
            .map(|&head| (head, PathSet { head, ..PathSet::default() }))
            .collect();
        for trial in self.all.into_iter().filter(|trial| !trial.is_dropped) {
            let Some(set) = sets.get_mut(&trial.head) else { continue };
            set.seen.extend(trial.is_seen.then_some(trial.path.number));
            set.outdated.extend((trial.missed > 0).then_some((trial.path.number, trial.missed)));
            set.paths.push(trial.path.into_owned());
        }
        plan.changed = sets.into_values().collect();
        plan.builds = self
            .changed
            .into_iter()
            .filter_map(|(head, has_new_paths)| has_new_paths.then_some(head))
            .collect();
    }
}

pub(super) fn key(board: &Board, members: &[usize]) -> u64 {
    members.iter().fold(0, |key, &member| join(key, board.number(member)))
}

impl<'a> Trial<'a> {
    fn read(
        board: &Board,
        set: &PathSet,
        path: &'a Path,
        candidate: Option<&'a Candidate>,
        landed: &[&Batch],
    ) -> Self {
        let facts = board.facts;
        let has_landed = |batch: &u64| {
            facts.batches.get(batch).is_some_and(|own| own.state == BatchState::Succeeded)
        };
        let places =
            path.base.iter().chain([&set.head]).filter_map(|batch| match board.place_of(*batch) {
                None if *batch != set.head && has_landed(batch) => None,
                place => Some(place),
            });
        let members: Option<Vec<usize>> = places.collect();
        let is_whole =
            members.is_some() && candidate.is_none_or(|own| own.state != CandidateState::Stale);
        let members = members.filter(|_| is_whole && !path.is_control).unwrap_or_default();
        let is_missed = |other: &&&Batch| {
            !path.base.contains(&other.number)
                && members
                    .iter()
                    .any(|&member| board.seats[member].batch.lanes.overlaps(&other.lanes))
        };
        let before = set
            .outdated
            .iter()
            .find(|(number, _)| *number == path.number)
            .map_or(0, |(_, missed)| *missed);
        let missed = before + landed.iter().filter(is_missed).count() as u32;
        let is_of_use = match (path.is_control, missed) {
            // Its result is in the branch's record.
            (true, _) => {
                candidate.is_none_or(|own| own.state.is_unfinished())
                    && facts.unlanded_base(path, candidate).is_some()
            }
            (false, 0) => facts.unlanded_base(path, candidate).is_some(),
            (false, _) => board.may_overtake,
        };
        let waits = match candidate {
            // Its base was never built.
            Some(own) if own.state == CandidateState::Empty => members.len().saturating_sub(1),
            // Another lane has gone first, so its commits are of no use until the rest have caught up.
            _ if members.len() > path.base.len() => 0,
            _ => path
                .base
                .iter()
                .rev()
                .skip_while(|batch| !has_landed(batch))
                .filter(|batch| !has_landed(batch))
                .count()
                .min(members.len()),
        };
        let (head, key, is_seen) =
            (set.head, key(board, &members), set.seen.contains(&path.number));
        Self {
            head,
            path: Cow::Borrowed(path),
            candidate,
            members,
            waits,
            key,
            missed,
            is_seen,
            is_dropped: !is_whole || !is_of_use,
            shows: 0.0,
            settles: 0.0,
        }
    }

    /// Whether it passed, once that is known.
    pub fn result(&self) -> Option<bool> {
        match self.candidate?.state {
            CandidateState::Passed | CandidateState::Empty => Some(true),
            CandidateState::Failed => Some(false),
            _ => None,
        }
    }

    pub fn spent_ms(&self, now_ms: i64) -> i64 {
        self.candidate
            .filter(|own| own.started_at_ms > 0)
            .map_or(0, |own| now_ms - own.started_at_ms)
    }

    fn teach(&self, board: &Board, memory: &mut Memory, candidate: &Candidate, has_passed: bool) {
        // A conflict says nothing of those after it.
        let unapplied = (candidate.path.base.len()).saturating_sub(candidate.commits.len());
        let members = &self.members[..self.members.len().saturating_sub(unapplied)];
        let mut batches: Vec<_> = members.iter().map(|&member| board.number(member)).collect();
        batches.sort_unstable();
        if let Some(build_ms) = candidate.build_ms() {
            // A second look at the same fault would count it twice.
            let has_suspect = memory
                .failures
                .iter()
                .flat_map(|failure| &failure.members)
                .any(|own| batches.binary_search(own).is_ok());
            if !has_suspect {
                let risks = self.risks(board, memory);
                memory.rates.learn(risks, !has_passed);
            }
            if has_passed {
                memory.rates.learn_time(self.path.size.max(1), build_ms);
            }
        }
        for &member in members {
            let known = &mut memory.known[board.seats[member].index];
            if has_passed {
                (known.has_passed, known.drift) =
                    (true, known.drift.map(|count| count.min(self.missed)));
            } else {
                known.has_failed = true;
            }
        }
        if has_passed {
            memory.pass(batches, self.missed == 0);
        } else if !self.is_dropped {
            memory.fail(Failure {
                members: batches,
                builds: u32::from(!candidate.has_failed_for_sure()),
            });
        }
    }

    fn risks(&self, board: &Board, memory: &Memory) -> Risks {
        let mut risks = Risks::default();
        for (count, &member) in self.members.iter().enumerate() {
            let (seat, known) = (&board.seats[member], &memory.known[board.seats[member].index]);
            let passes: Vec<_> = memory
                .passes
                .iter()
                .filter(|pass| pass.binary_search(&known.batch).is_ok())
                .collect();
            let is_new = |other: &&usize| {
                seat.overlaps[**other]
                    && passes.iter().all(|pass| pass.binary_search(&board.number(**other)).is_err())
            };
            risks.untried += u32::from(!known.has_passed);
            (0..2).for_each(|kind| {
                risks.pairs[kind] += known.drift[kind].saturating_sub(self.missed)
            });
            self.members[..count]
                .iter()
                .filter(is_new)
                .for_each(|&other| risks.pairs[usize::from(board.are_close(member, other))] += 1);
        }
        risks
    }
}
