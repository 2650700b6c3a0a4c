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
/// The head of a prompt that more conversations than its own have used.
const SHARED: usize = USED_AGAIN.end;
/// Two classes for each number of turns and length of pause. The second is for a prompt's last key,
/// whose block is often incomplete.
const MATCHED: Range<usize> = SHARED + 1..SHARED + 1 + 2 * TURNS * PAUSES;
const TURNS: usize = 4;
const PAUSES: usize = 8;
const _: () = assert!(MATCHED.end <= CLASSES);

/// The class of a key's `count`th use, if that is a plain one.
#[inline]
pub fn plain(count: u32, depth: u32) -> usize {
    match count {
        0 | 1 => (NEW.start + depth.saturating_add(1).ilog2() as usize).min(NEW.end - 1),
        _ => (USED_AGAIN.start + count as usize - 2).min(USED_AGAIN.end - 1),
    }
}

pub fn is_matched(class: usize) -> bool {
    class >= SHARED
}

/// What the earlier uses of a prompt's keys say about its conversation.
#[derive(Debug, Clone, Copy)]
pub struct Prompt {
    len: usize,
    /// How many leading keys have been used before.
    known: usize,
    /// How often the last of those has.
    turns: u32,
    class: usize,
}

impl Prompt {
    /// `before` has the last use of each key. A prompt that continues a run keeps that run's class.
    pub fn new(before: &[Option<Usage>], now: u64, continues: Option<usize>) -> Self {
        let known = before.iter().take_while(|usage| usage.is_some()).count();
        // Nearly all prompts share their first block, which says nothing about a conversation.
        let last_turn = before[..known].last().copied().flatten().filter(|_| known > 1);
        let turns = last_turn.map_or(0, Usage::count);
        // Pauses that differ by a factor of 4 to the power of `PAUSES` share a class.
        let pause = last_turn.map_or(0, |usage| (usage.age(now) + 1).ilog2() as usize / 2 % PAUSES);
        let own = MATCHED.start + 2 * ((turns as usize).min(TURNS - 1) * PAUSES + pause);
        match continues.filter(|class| MATCHED.contains(class)) {
            Some(class) => Self { len: before.len(), known: 0, turns, class },
            None => Self { len: before.len(), known, turns, class: own },
        }
    }

    /// The class of the `count`th use of the key at `position`.
    pub fn class(&self, position: usize, count: u32) -> usize {
        if self.len == 1 && self.class == MATCHED.start {
            plain(count, 0)
        } else if position < self.known && count > self.turns + 3 {
            SHARED
        } else if position + 1 == self.len && self.len < MAX_REQUEST_KEYS {
            self.class + usize::from((self.class - MATCHED.start).is_multiple_of(2))
        } else {
            self.class
        }
    }
}

/// Adjusts the worths of one age, so that no block ranks above those before it in its run, without
/// which it is useless.
pub fn rank_heads_higher(worth: &mut [f32; CLASSES]) {
    for class in NEW.skip(1) {
        worth[class] = worth[class].min(worth[class - 1]);
    }
    let mut most = worth[NEW.start];
    for worth in &mut worth[USED_AGAIN] {
        most = most.max(*worth);
        *worth = most;
    }
    for class in MATCHED.step_by(2) {
        worth[class + 1] = worth[class + 1].min(worth[class]);
        worth[SHARED] = worth[SHARED].max(worth[class]);
    }
}
