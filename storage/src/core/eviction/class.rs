//! Sorts uses into classes that tend to be followed by reuse alike.
//!
//! A match shows a whole prompt, so its keys are classed by the conversation that it continues. A
//! plain get or put shows one key at a time, so each is classed by its own past.

use super::usage::{CLASSES, UsageFields};
use std::ops::Range;
use tensortier_common::cache::Usage;
use tensortier_common::limits::MAX_REQUEST_KEYS;

/// The class of retained values and of entries found on disk at a start. Nothing is learned from it,
/// and it is worth what the average use is.
pub const UNKNOWN: usize = 0;
/// Plain uses of new keys, by the logarithm of their depth.
const NEW: Range<usize> = 1..7;
/// Plain uses of keys that have been used twice, three times, four times, and more often.
const USED_AGAIN: Range<usize> = NEW.end..NEW.end + 4;
/// A class for each [`Part`] of each kind of prompt.
const MATCHED: Range<usize> = USED_AGAIN.end..USED_AGAIN.end + PARTS * (LENGTHS + GROWTHS * PAUSES);
const _: () = assert!(MATCHED.end <= CLASSES);

const PARTS: usize = 4;
/// The first prompt of a conversation is of a kind by its length, in steps of a factor of four.
const LENGTHS: usize = 5;
/// A later prompt is of a kind by how many keys it adds, and by the pause since the previous one.
/// Both are in such steps too.
const GROWTHS: usize = 3;
const PAUSES: usize = 7;
/// A key is established if it has had over this many uses more than the previous turn's last key.
const ESTABLISHED_LEAD: u32 = 2;

/// The class of a key's `count`th use, if that is a plain one.
#[inline]
pub fn plain(count: u32, depth: u32) -> usize {
    match count {
        0 | 1 => (NEW.start + depth.saturating_add(1).ilog2() as usize).min(NEW.end - 1),
        _ => (USED_AGAIN.start + count as usize - 2).min(USED_AGAIN.end - 1),
    }
}

#[inline]
pub fn is_matched(class: usize) -> bool {
    MATCHED.contains(&class)
}

/// Whether the class is of keys that a prompt shares with earlier ones.
#[inline]
pub fn is_known_part(class: usize) -> bool {
    is_matched(class) && (class - MATCHED.start) % PARTS <= Part::Known as usize
}

/// The parts of a prompt, from its head to its tail.
#[derive(Debug, Clone, Copy)]
enum Part {
    /// A system prompt, or the early turns of a long conversation.
    Established,
    /// The other leading keys that have been used before.
    Known,
    New,
    /// The last key, whose block is often incomplete.
    Last,
}

/// What the earlier uses of a prompt's keys say about its conversation.
#[derive(Debug, Clone, Copy)]
pub struct Prompt {
    len: usize,
    /// Where the first two parts end.
    established: usize,
    known: usize,
    /// The class of its first part. A prompt of one key has none, and is classed like a plain use.
    first_class: Option<usize>,
}

/// The logarithm to the base 4 of one more than `number`.
fn steps(number: u64) -> usize {
    number.saturating_add(1).ilog2() as usize / 2
}

impl Prompt {
    /// `before` has the last use of each key. If the keys continue a match, `continues` is the class of
    /// the key before them.
    pub fn new(before: &[Option<Usage>], now: u64, continues: Option<usize>) -> Self {
        let len = before.len();
        let known = before.iter().take_while(|usage| usage.is_some()).count();
        // Nearly all prompts share their first block, which says nothing about a conversation.
        let last_turn = before[..known].last().copied().flatten().filter(|_| known > 1);
        let least_count = last_turn.map_or(0, Usage::count) + ESTABLISHED_LEAD;
        let counts = before[..known].iter().flatten().map(|usage| usage.count());
        let established = counts.take_while(|&count| count > least_count).count();
        if let Some(class) = continues {
            // The run keeps its kind, and no key may be of an earlier part than the one before it.
            let part = (class - MATCHED.start) % PARTS;
            let established = if part == Part::Established as usize { established } else { 0 };
            let known = if part <= Part::Known as usize { known } else { 0 };
            return Self { len, established, known, first_class: Some(class - part) };
        }
        let growth = steps((len - known) as u64);
        // Pauses wrap around, since their range depends on the rate of requests.
        let kind = match last_turn.map(|usage| steps(usage.age(now)) % PAUSES) {
            Some(pause) => LENGTHS + growth.min(GROWTHS - 1) * PAUSES + pause,
            None => growth.min(LENGTHS - 1),
        };
        let first_class = (len > 1).then_some(MATCHED.start + PARTS * kind);
        Self { len, established, known, first_class }
    }

    /// The class of the `count`th use of the key at `position`.
    pub fn class(&self, position: usize, count: u32) -> usize {
        let part = if position < self.established {
            Part::Established
        } else if position + 1 == self.len && self.len < MAX_REQUEST_KEYS {
            Part::Last
        } else if position < self.known {
            Part::Known
        } else {
            Part::New
        };
        self.first_class.map_or(plain(count, 0), |first| first + part as usize)
    }
}

/// Adjusts the densities of one age, so that no block ranks above those before it in its run, without
/// which it is useless.
pub fn rank_heads_higher(density: &mut [f32; CLASSES]) {
    for class in NEW.skip(1) {
        density[class] = density[class].min(density[class - 1]);
    }
    let mut most = density[NEW.start];
    for density in &mut density[USED_AGAIN] {
        most = most.max(*density);
        *density = most;
    }
    for [established, known, new, last] in density[MATCHED].as_chunks_mut::<PARTS>().0 {
        *last = last.min(*new);
        *known = known.max(*new);
        *established = established.max(*known);
    }
}
