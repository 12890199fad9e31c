//! Sets of sampled worlds, a bit each, so that one instruction asks a question of them all.
//!
//! Samples follow from keys and not from a generator. So a request stays bad in the same worlds from
//! one run to the next, and plans do not flap.

use std::ops::{BitAnd, BitAndAssign, BitOr, BitOrAssign, Not};

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Worlds([u64; WORDS]);

pub(super) const ALL: Worlds = Worlds([u64::MAX; WORDS]);
pub(super) const NONE: Worlds = Worlds([0; WORDS]);

const WORDS: usize = 4;
const SHUFFLES: usize = 64;

/// For each of some shuffles of a word's bits, the set of the first none, one, two and so on.
static FIRST: [[u64; 65]; SHUFFLES] = shuffles();

/// The worlds in which something with this chance happens.
pub(super) fn sample(chance: f64, key: u64) -> Worlds {
    let (random, count) = (mix(key), (chance.min(1.0) * 64.0 * 256.0) as usize);
    Worlds(std::array::from_fn(|word| {
        // Rounding differs from word to word, so that the total is right.
        let (own, rounding) =
            (random.rotate_left(13 * word as u32), (random as usize + word * 256 / WORDS) % 256);
        FIRST[(own >> 8) as usize % SHUFFLES][(count + rounding) / 256]
            .rotate_left((own >> 14) as u32)
    }))
}

pub(super) fn share(worlds: Worlds) -> f64 {
    f64::from(worlds.count()) / (64 * WORDS) as f64
}

impl Worlds {
    pub fn count(self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// The first alone.
    pub fn one(self) -> Self {
        let first = self.0.iter().position(|&word| word != 0);
        Self(std::array::from_fn(|word| {
            if Some(word) == first { self.0[word] & self.0[word].wrapping_neg() } else { 0 }
        }))
    }
}

impl BitAnd for Worlds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }
}

impl BitOr for Worlds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        !(!self & !other)
    }
}

impl Not for Worlds {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(Not::not))
    }
}

impl BitAndAssign for Worlds {
    fn bitand_assign(&mut self, other: Self) {
        *self = *self & other;
    }
}

impl BitOrAssign for Worlds {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

/// A key for one thing after another.
pub(super) const fn join(key: u64, next: u64) -> u64 {
    mix(key).wrapping_add(next)
}

const fn mix(key: u64) -> u64 {
    let key = (key ^ key >> 31).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let key = (key ^ key >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93);
    key ^ key >> 32
}

const fn shuffles() -> [[u64; 65]; SHUFFLES] {
    let (mut table, mut draws) = ([[0; 65]; SHUFFLES], 0);
    let (mut shuffle, mut count) = (0, 0);
    while shuffle < SHUFFLES {
        let bit = 1 << (mix(draws) % 64);
        draws += 1;
        if table[shuffle][count] & bit == 0 {
            table[shuffle][count + 1] = table[shuffle][count] | bit;
            count += 1;
        }
        if count == 64 {
            (shuffle, count) = (shuffle + 1, 0);
        }
    }
    table
}
