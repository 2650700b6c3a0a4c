//! Saves a history in *parts*, for the node's next process. Part 0 is all but the table's cells, and each
//! further part is a piece of the table. One part at a time keeps the pauses of the store short.
//!
//! The parts are of slightly different times. That is harmless, since the history already copes with uses
//! that are late or lost.

use super::history::History;
use super::table::Set;
use bincode::config::{self, Config};
use bincode::{Decode, Encode};

/// Raise it whenever the fields of a history change. A node then learns anew after its upgrade.
pub const FORMAT: u64 = 1;
/// Part 0 is several times as large as the others, and is saved once in so many steps.
const STEPS_PER_MAIN_PART: usize = 16;

fn config() -> impl Config {
    config::standard().with_fixed_int_encoding()
}

fn encode(part: impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(part, config()).expect("a Vec takes any write")
}

fn decode<T: Decode<()>>(bytes: &[u8]) -> Option<T> {
    Some(bincode::decode_from_slice(bytes, config()).ok()?.0)
}

impl History {
    /// The number and the bytes of the part to save at this step. Steps count from 0.
    pub fn part_at(&self, step: usize) -> (usize, Vec<u8>) {
        let pieces = self.table.piece_count();
        if step.is_multiple_of(STEPS_PER_MAIN_PART) || pieces == 0 {
            return (0, encode(self));
        }
        let piece = (step - step / STEPS_PER_MAIN_PART) % pieces;
        (piece + 1, encode((pieces, self.table.piece(piece))))
    }

    /// `parts` are in the order of their numbers. It ignores those from a table of another size.
    pub fn from_parts(mut parts: impl Iterator<Item = (usize, Vec<u8>)>) -> Option<Self> {
        let (_, main) = parts.next().filter(|&(number, _)| number == 0)?;
        let mut history: Self = decode(&main)?;
        for (number, bytes) in parts {
            let (pieces, sets): (usize, Vec<Set>) = decode(&bytes)?;
            if pieces == history.table.piece_count() {
                history.table.fill_piece(number - 1, sets);
            }
        }
        Some(history)
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Capacity, Policy, UsageFields};
    use super::*;
    use std::collections::BTreeMap;
    use tensortier_common::cache::{MissCause, Usage, Use};

    fn learned() -> History {
        let capacity =
            Capacity { entries: 500, sample: 1.0, dram_entries: Some(50), history_cells: 1 << 20 };
        let mut history = History::default();
        for number in 0..30_000 {
            let (time, hash) = (number / 100, number % 9000);
            history.advance_to(time);
            history.learn(&Use { hash, usage: Usage::new(time, 0, 1, 1), asked_in: Some(7) });
            history.set_cause(hash, MissCause::Evicted);
            if history.is_epoch_over() {
                history.end_epoch(capacity, Policy::Adaptive);
            }
        }
        history.merge(&history.counts(), 1.0);
        history
    }

    #[test]
    fn a_history_comes_back_from_its_parts() {
        let before = learned();
        let parts: BTreeMap<_, _> = (0..40).map(|step| before.part_at(step)).collect();
        assert_eq!(parts.len(), before.table.piece_count() + 1);
        let after = History::from_parts(parts.into_iter()).unwrap();
        assert_eq!(format!("{after:?}"), format!("{before:?}"));
    }

    #[test]
    fn the_format_is_raised_when_the_encoding_changes() {
        let history = learned();
        let lens = [History::default().part_at(0), history.part_at(0), history.part_at(1)];
        assert_eq!((FORMAT, lens.map(|(_, bytes)| bytes.len())), (1, [3416, 227_084, 61_456]));
    }
}
