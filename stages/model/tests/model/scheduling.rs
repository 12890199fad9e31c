//! Runs the scheduler and the verdict rules against a small world in which things finish in random
//! order, people cancel and push, and some changes fail alone or in pairs.

use std::collections::{BTreeMap, BTreeSet};

use merge_queue_model::scheduler::{Memory, Plan, Queue, Reading, plan};
use merge_queue_model::verdict::Facts;
use merge_queue_model::*;
use serde_json::json;

const REQUESTS: u64 = 12;

/// A commit is the list of what has been applied, which also makes it its own tree.
fn contents(commit: &str) -> Vec<u64> {
    commit.split_whitespace().map(|number| number.parse().unwrap()).collect()
}

struct World {
    random: fastrand::Rng,
    settings: Settings,
    branch: Branch,
    batches: BTreeMap<u64, Batch>,
    memory: Memory,
    now_ms: i64,
    path_sets: BTreeMap<u64, PathSet>,
    candidates: Vec<Candidate>,
    /// The members of each landing under way, the tip that it assumes, and its candidate.
    landings: Vec<(Vec<u64>, String, Candidate)>,
    /// A tree fails if it holds both of any pair. A change that is bad alone is paired with itself.
    failing: Vec<(u64, u64)>,
    passed: BTreeSet<String>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let settings = json!({
            "lanes": random.choice(["all", "file"]),
            "budget": random.u32(1..8),
            "window": random.u32(1..16),
            "max_batch": random.choice([1, 3]),
            "retries": random.u32(..3),
            "scorer": { "type": "heuristic", "buckets": [{ "score": random.choice([0.0, 0.5, 0.9, 1.0]) }] },
        });
        let mut batch = |number| {
            let lanes = (0..random.u8(1..3)).map(|_| random.u32(..6)).collect();
            let priority = [Priority::High, Priority::Hotfix]
                .get(random.usize(..12))
                .copied()
                .unwrap_or_default();
            (number, Batch { number, lanes, priority, lines: Some(1), ..Batch::default() })
        };
        let batches: BTreeMap<_, _> = (1..=REQUESTS).map(&mut batch).collect();
        let mut number = || random.u64(1..=REQUESTS);
        let mut failing: Vec<_> = (0..4).map(|_| (number(), number())).collect();
        failing.extend([number(), number()].map(|bad| (bad, bad)));
        // Lanes are the operator's word that changes in different ones cannot break each other.
        failing.retain(|(a, b)| batches[a].lanes.overlaps(&batches[b].lanes));
        Self {
            random,
            settings: serde_json::from_value(settings).unwrap(),
            branch: Branch::at("0"),
            memory: Memory::default(),
            now_ms: 1,
            batches,
            path_sets: BTreeMap::new(),
            candidates: Vec::new(),
            landings: Vec::new(),
            failing,
            passed: BTreeSet::new(),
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

    fn fails(&self, commit: &str) -> bool {
        let held = contents(commit);
        self.failing.iter().any(|(a, b)| held.contains(a) && held.contains(b))
    }

    fn set(&mut self, number: u64, state: BatchState) {
        self.batches.get_mut(&number).unwrap().state = state;
    }

    fn enqueue(&mut self, number: u64, priority: Priority) {
        let (state, queued_at_ms) = (BatchState::Queued, self.now_ms);
        self.batches
            .insert(number, Batch { number, priority, state, queued_at_ms, ..Batch::default() });
        self.speculate();
    }

    fn plan(&mut self) -> Plan {
        let Reading { batches: known, count, from } =
            self.memory.reading(&self.settings, &self.branch);
        let queued = || self.batches.values().filter(|batch| batch.state.is_in_queue());
        let first = queued()
            .filter(|batch| batch.priority == Priority::Normal && batch.number >= from)
            .take(count);
        let window = first
            .chain(queued().filter(|batch| batch.priority != Priority::Normal))
            .map(|batch| batch.number);
        let path_sets: Vec<_> = self.path_sets.values().cloned().collect();
        let bases = path_sets.iter().flat_map(|set| &set.paths).flat_map(|path| path.base.clone());
        let batches = window
            .chain(known)
            .chain(bases)
            .map(|number| (number, self.batches[&number].clone()))
            .collect();
        let facts = Facts {
            settings: &self.settings,
            branch: &self.branch,
            batches: &batches,
            now_ms: self.now_ms,
        };
        plan(
            &Queue { facts, path_sets: &path_sets, candidates: &self.candidates },
            &mut self.memory,
        )
    }

    fn speculate(&mut self) {
        let plan = self.plan();
        self.path_sets.extend(plan.changed.into_iter().map(|set| (set.head, set)));
        self.path_sets.retain(|_, set| !set.paths.is_empty());
        let candidate = |world: &Self, id| {
            world.candidates.iter().find(|candidate| candidate.id == id).unwrap().clone()
        };
        for candidate in plan.lands.into_iter().map(|id| candidate(self, id)).collect::<Vec<_>>() {
            let proof =
                self.facts().landable(&candidate).expect("`land` agrees with the scheduler");
            assert!(proof.members.len() <= self.settings.max_batch);
            proof.members.iter().for_each(|&member| self.set(member, BatchState::Landing));
            let landing = Landing {
                members: proof.members.clone(),
                candidate: candidate.id,
                unknown: Unknown::new(),
            };
            self.batches.get_mut(&candidate.id.head).unwrap().landing = Some(landing);
            self.landings.push((proof.members, proof.tip.into(), candidate.clone()));
        }
        for id in plan.blames {
            assert!(
                self.facts().blamable(&candidate(self, id)).is_some(),
                "`conclude` agrees with the scheduler"
            );
            assert!(
                self.fails(&format!("{} {}", self.branch.tip, id.head)),
                "an innocent change was blamed"
            );
            self.set(id.head, BatchState::Failed);
        }
        plan.builds.into_iter().for_each(|head| self.follow_paths(head));
        assert!(
            self.candidates.iter().filter(|candidate| candidate.state.is_unfinished()).count()
                <= self.settings.budget()
        );
    }

    fn follow_paths(&mut self, head: u64) {
        let mut paths = self.path_sets.get(&head).map(|set| set.paths.clone()).unwrap_or_default();
        for candidate in self.candidates.iter_mut().filter(|candidate| candidate.id.head == head) {
            candidate.is_unwanted = !paths.contains(&candidate.path);
            paths.retain(|path| *path != candidate.path);
        }
        for path in paths {
            self.candidates.push(Candidate {
                id: CandidateId { head, serial: path.number },
                path,
                ..Candidate::default()
            });
        }
    }

    fn advance_candidate(&mut self, place: usize) {
        let mut candidate = self.candidates.remove(place);
        if candidate.state == CandidateState::Composing && candidate.path.is_control {
            candidate.commits.push(self.branch.tip.clone());
            (candidate.state, candidate.started_at_ms) = (CandidateState::Building, self.now_ms);
        } else if candidate.state == CandidateState::Composing {
            for member in candidate.path.base.iter().chain([&candidate.id.head]) {
                candidate.commits.push(format!(
                    "{} {member}",
                    candidate.commits.last().unwrap_or(&candidate.path.tip)
                ));
            }
            (candidate.state, candidate.started_at_ms) = (CandidateState::Building, self.now_ms);
        } else if self.fails(candidate.commit().unwrap()) {
            candidate.state = CandidateState::Failed;
        } else {
            self.passed.insert(candidate.commit().unwrap().into());
            candidate.state = CandidateState::Passed;
        }
        if !candidate.state.is_unfinished() {
            candidate.ended_at_ms = self.now_ms;
            self.branch.hear(&candidate, self.settings.retries);
        }
        self.candidates.push(candidate);
    }

    fn finish_landing(&mut self) {
        let (members, tip, candidate) = self.landings.remove(0);
        if self.random.u8(..8) == 0 {
            // Refused.
            return members.into_iter().for_each(|member| self.set(member, BatchState::Queued));
        }
        assert!(self.passed.contains(candidate.commit().unwrap()), "an untested tree was landed");
        assert!(
            self.settings.lanes != Lanes::All || tip == self.branch.tip,
            "a landing assumed another tip"
        );
        let mut tip = self.branch.tip.clone();
        for member in members {
            tip += &format!(" {member}");
            self.set(member, BatchState::Succeeded);
        }
        self.branch.land(&candidate, &tip, self.now_ms);
        assert!(!self.fails(&self.branch.tip), "the branch is red");
    }

    /// Returns false when nothing is left that could happen by itself.
    fn step(&mut self) -> bool {
        self.now_ms += 1000;
        let first_in = |state| {
            self.batches.values().find(|batch| batch.state == state).map(|batch| batch.number)
        };
        let (arriving, cancellable) =
            (first_in(BatchState::Creating), first_in(BatchState::Queued));
        let unfinished: Vec<usize> = (0..self.candidates.len())
            .filter(|&i| self.candidates[i].state.is_unfinished())
            .collect();
        let is_busy = arriving.is_some() || !unfinished.is_empty() || !self.landings.is_empty();
        match (self.random.u8(..100), arriving, cancellable, self.random.choice(unfinished)) {
            (..20, Some(number), ..) => self.set(number, BatchState::Queued),
            (20, _, Some(number), _) => self.set(number, BatchState::Cancelled),
            (21, ..) if self.landings.is_empty() => {
                self.branch.move_unproved(&format!("{} 0", self.branch.tip), self.now_ms)
            }
            (22..40, ..) if !self.landings.is_empty() => self.finish_landing(),
            (40.., .., Some(place)) => self.advance_candidate(place),
            _ => {}
        }
        // Wake-ups collapse, so the scheduler does not see every change by itself.
        if !is_busy || self.random.bool() {
            self.speculate();
        }
        is_busy || self.batches.values().any(|batch| batch.state.is_in_queue())
    }
}

#[test]
fn every_request_ends_and_ends_rightly() {
    let mut endings = BTreeMap::new();
    for seed in 0..1000 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        assert!((0..20_000).any(|_| !world.step()), "the queue is stuck");
        for batch in world.batches.values() {
            assert_eq!(
                contents(&world.branch.tip).contains(&batch.number),
                batch.state == BatchState::Succeeded
            );
            *endings.entry(format!("{:?}", batch.state)).or_insert(0) += 1;
        }
    }
    assert_eq!(endings.keys().collect::<Vec<_>>(), ["Cancelled", "Failed", "Succeeded"]);
}

#[test]
fn quick_builds_behind_a_slow_one_do_not_try_every_path() {
    let mut world = World::new(0);
    world.settings = serde_json::from_value(json!({ "budget": 8, "window": 12 })).unwrap();
    world.failing = vec![(2, 2)];
    world.batches.values_mut().for_each(|batch| batch.priority = Priority::Normal);
    (1..=REQUESTS).for_each(|number| world.set(number, BatchState::Queued));
    world.speculate();
    while let Some(place) =
        world.candidates.iter().position(|c| c.state.is_unfinished() && c.id.head != 1)
    {
        world.advance_candidate(place);
        world.speculate();
    }
    assert!((12..=12 + 4 * 8).contains(&world.candidates.len()), "{}", world.candidates.len());
    assert!(world.plan().changed.is_empty(), "planning again changes nothing");
}

#[test]
fn a_stream_of_priorities_starves_nobody() {
    for (priority, hours) in [(Priority::High, 1), (Priority::Hotfix, 24)] {
        let mut world = World::new(0);
        (world.settings, world.failing) =
            (serde_json::from_value(json!({ "budget": 1 })).unwrap(), Vec::new());
        world.batches.clear();
        // They come twice as fast as they land.
        for number in 1.. {
            world.now_ms += 600_000;
            let priority = if number == 2 { Priority::Normal } else { priority };
            world.enqueue(number, priority);
            let unfinished = world.candidates.iter().position(|own| own.state.is_unfinished());
            unfinished.into_iter().for_each(|place| world.advance_candidate(place));
            while !world.landings.is_empty() {
                world.finish_landing();
            }
            if world.batches.get(&2).is_some_and(|normal| normal.state == BatchState::Succeeded) {
                assert!(number > 6 * hours, "{priority:?} gave no head start");
                break;
            }
            assert!(number < 30 * hours, "{priority:?} starves others");
        }
    }
}

#[test]
fn a_hotfix_passes_what_has_waited_in_a_freeze_for_days() {
    let mut world = World::new(0);
    let settings =
        json!({ "max_batch": 8, "freezes": [{ "from": "1970-01-01", "until": "1971-01-01" }] });
    (world.settings, world.failing) = (serde_json::from_value(settings).unwrap(), Vec::new());
    world.batches.clear();
    for (number, priority) in (1..).zip([Priority::Normal, Priority::Hotfix, Priority::Normal]) {
        world.now_ms += 3 * 86_400_000;
        world.enqueue(number, priority);
        while let Some(place) = world.candidates.iter().position(|own| own.state.is_unfinished()) {
            world.advance_candidate(place);
            world.speculate();
        }
    }
    assert_eq!(world.landings.iter().map(|(members, ..)| &members[..]).collect::<Vec<_>>(), [[2]]);
}
