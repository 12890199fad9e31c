//! What a build is worth for what it shows, whether or not it can land.
//!
//! A failure has causes: a change that is bad, or a pair that fails together. A result is worth its
//! entropy, as far as it bears on causes that are near the front and that no other build is testing.

use std::cell::OnceCell;

use fixedbitset::FixedBitSet;

use super::beliefs::Beliefs;
use super::board::Board;
use super::worlds::{Worlds, share};

/// Against a landing.
const WORTH_OF_A_BIT: f64 = 0.7;

/// A build that is larger or less likely to pass than this says too little of any one cause.
const MOST_TESTED: usize = 9;
const LEAST_TESTING_CHANCE: f64 = 0.33;

/// A probe takes on another request while it is this likely to pass, and this share of the doubt that
/// the request brings is untested.
const SURE_ENOUGH: f64 = 0.85;
const LEAST_UNTESTED: f64 = 0.4;

pub(super) struct Probes<'a> {
    board: &'a Board<'a>,
    beliefs: &'a Beliefs<'a>,
    /// For each request, those that a build tests it with, and itself if any tests it.
    tested: Vec<FixedBitSet>,
    /// How soon knowing of each request will be of use, from 0 to 1.
    urgency: Vec<f64>,
    /// [`Self::promise`], until another build tests the request.
    promises: Vec<OnceCell<f64>>,
}

/// How uncertain some causes are: all of them, and those that no build tests.
#[derive(Clone, Copy, Default)]
struct Doubt {
    all: f64,
    untested: f64,
}

impl<'a> Probes<'a> {
    pub fn new(board: &'a Board<'a>, beliefs: &'a Beliefs<'a>) -> Self {
        // About as many as the next few rounds of builds can settle.
        let reach = 3.0 + 2.2 * (board.facts.settings.budget() as f64).sqrt();
        let urgency = |seat: &super::board::Seat| {
            let depth = seat.ahead.difference(&beliefs.suspects).count() as f64;
            if board.may_overtake {
                WORTH_OF_A_BIT * seat.weight / (1.0 + (depth / reach).powi(4))
            } else {
                0.0
            }
        };
        Self {
            board,
            beliefs,
            tested: vec![board.nobody(); board.seats.len()],
            urgency: board.seats.iter().map(urgency).collect(),
            promises: vec![OnceCell::new(); board.seats.len()],
        }
    }

    /// The doubt that a request brings to a tree of others.
    fn doubt(&self, request: usize, others: &FixedBitSet) -> Doubt {
        let (beliefs, tested, mut doubt) = (self.beliefs, &self.tested[request], Doubt::default());
        let mut add = |own: f64, is_tested: bool| {
            doubt.all += own;
            doubt.untested += if is_tested { 0.0 } else { own };
        };
        let uncertain = |worlds: Worlds| share(worlds).min(share(!worlds));
        add(uncertain(beliefs.bad[request]), tested[request]);
        for other in others.intersection(&beliefs.untried[request]) {
            add(beliefs.pair_chance(request, other), tested[other]);
        }
        for &(foe, worlds) in beliefs.foes[request].iter().filter(|(foe, _)| others[*foe]) {
            add(uncertain(worlds), tested[foe]);
        }
        doubt
    }

    pub fn worth(&self, members: &[usize], passes: Worlds) -> f64 {
        let bits = entropy(share(passes)) - entropy(self.beliefs.flake_chance()) * share(passes);
        if bits <= 0.0 || !self.board.may_overtake {
            return 0.0;
        }
        let (mut others, mut all, mut wanted) = (self.board.nobody(), 1e-9, 0.0);
        for &member in members {
            let doubt = self.doubt(member, &others);
            (all, wanted) = (all + doubt.all, wanted + doubt.untested * self.urgency[member]);
            others.insert(member);
        }
        bits * wanted / all
    }

    pub fn add(&mut self, members: &[usize], passes: Worlds) {
        if self.board.may_overtake
            && (members.len() == 1
                || (share(passes) > LEAST_TESTING_CHANCE && members.len() <= MOST_TESTED))
        {
            let set = self.board.set_of(members);
            for &member in members {
                self.tested[member].union_with(&set);
                self.promises[member].take();
            }
        }
    }

    /// About the most that a probe for this request is worth.
    pub fn promise(&self, request: usize) -> f64 {
        if self.urgency[request] < 0.02 {
            return 0.0;
        }
        *self.promises[request].get_or_init(|| {
            let mut ahead = self.board.seats[request].ahead.clone();
            ahead.difference_with(&self.beliefs.suspects);
            let untested =
                self.doubt(request, &ahead).untested * share(!self.beliefs.bad[request]).sqrt();
            self.urgency[request] * entropy(untested.min(0.5))
        })
    }

    /// The request on the bare tip, with as many others as make its result uncertain.
    pub fn propose(
        &self,
        request: usize,
        most: usize,
        mut strangers: usize,
        is_open: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        let (mut members, mut set) = (vec![request], self.board.set_of(&[request]));
        let mut sound = !self.beliefs.bad[request];
        for next in (0..self.board.seats.len()).filter(|&next| {
            next != request && self.urgency[next] > 0.3 * self.urgency[request].min(WORTH_OF_A_BIT)
        }) {
            let is_near = self.board.seats[request].overlaps[next];
            if members.len() >= most || share(sound) < SURE_ENOUGH {
                break;
            } else if !(is_near || strangers > 0) || self.beliefs.suspects[next] || !is_open(next) {
                continue;
            }
            let Doubt { all, untested } = self.doubt(next, &set);
            if untested <= LEAST_UNTESTED * all {
                continue;
            }
            let with = sound & !self.beliefs.bad[next] & !self.beliefs.clashes(&members, next);
            if share(with) > 0.35 {
                (sound, strangers) = (with, strangers - usize::from(!is_near));
                members.push(next);
                set.insert(next);
            }
        }
        members.sort_unstable();
        members
    }
}

fn entropy(chance: f64) -> f64 {
    let part = |chance: f64| if chance > 0.0 { -chance * chance.log2() } else { 0.0 };
    part(chance) + part(1.0 - chance)
}
