//! The scheduler. It picks which trees to build, and proposes verdicts for others to check.
//!
//! A run starts from stored records, and goes through these steps:
//!
//! 1. [`memory`] takes in who has come and gone, and [`trials`] the new results. [`rates`] learns from them.
//! 2. [`beliefs`] draws [`worlds`]: accounts of which changes are bad that fit every result so far.
//! 3. [`outlook`] plays the running builds out in each world. A build's gain is what it settles that
//!    those before it do not, and what [`probes`] makes of its result.
//! 4. [`verdicts`] proposes to land and to blame.
//! 5. [`funding`] gives each free slot to the best of the [`proposals`], and takes slots from builds
//!    that have come to matter little.
//!
//! Speculation, batching, bisection and retries are not separate modes. Each is what gains most
//! in some state of the queue. The constants were tuned in the simulator, outside its report set.

mod beliefs;
mod board;
mod forecast;
mod funding;
mod memory;
mod outlook;
mod probes;
mod proposals;
mod rates;
mod trials;
mod verdicts;
mod window;
mod worlds;

use std::collections::BTreeSet;

use self::beliefs::Beliefs;
use self::board::Board;
pub use self::forecast::{Forecast, Prospect, Wait, forecast};
pub use self::memory::Memory;
use self::outlook::Outlook;
pub use self::rates::Rates;
use self::trials::Trials;
pub use self::window::Reading;
use crate::verdict::Facts;
use crate::{Candidate, CandidateId, Mode, Path, PathSet};

pub struct Queue<'a> {
    /// With those of the memory's [`Reading`], the first with a priority, and every path's base.
    pub facts: Facts<'a>,
    pub path_sets: &'a [PathSet],
    pub candidates: &'a [Candidate],
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The path sets to store. One with no paths goes.
    pub changed: Vec<PathSet>,
    /// The heads whose candidates no longer match their paths.
    pub builds: BTreeSet<u64>,
    pub lands: Vec<CandidateId>,
    pub blames: Vec<CandidateId>,
    pub notes: Vec<(u64, Note)>,
    /// When to plan again even if nothing happens.
    pub again_at_ms: Option<i64>,
}

/// Something for a request's history.
#[derive(Debug)]
pub enum Note {
    Admitted,
    /// The path passed, but does not decide yet.
    Waiting(Path),
    /// The path had passed, and is now refuted.
    Invalidated(Path),
}

pub fn plan(queue: &Queue, memory: &mut Memory) -> Plan {
    let mut plan = Plan::default();
    let (board, mut trials) = survey(queue, memory, &mut plan);
    let beliefs = Beliefs::new(&board, memory);
    let mut outlook = Outlook::of(&board, &beliefs, &mut trials, &[]);
    if queue.facts.branch.mode != Mode::Paused {
        let decided = verdicts::decide(&board, &beliefs, &trials, &mut plan);
        if !decided.landing.is_empty() {
            outlook = Outlook::of(&board, &beliefs, &mut trials, &decided.landing);
        }
        funding::fund(outlook, &mut trials, decided.accused, &mut plan);
    }
    trials.store(&board, memory, &mut plan);
    plan
}

/// Takes in all that has happened since the last run.
fn survey<'a>(
    queue: &'a Queue<'a>,
    memory: &mut Memory,
    plan: &mut Plan,
) -> (Board<'a>, Trials<'a>) {
    let landed = memory.follow(queue, plan);
    let mut board = Board::new(queue, memory);
    let mut trials = Trials::read(queue, &board, &landed);
    trials.learn(&board, memory);
    board.refresh(memory);
    (board, trials)
}

impl Plan {
    fn wake_at(&mut self, at_ms: i64) {
        self.again_at_ms = Some(self.again_at_ms.map_or(at_ms, |other| other.min(at_ms)));
    }
}
