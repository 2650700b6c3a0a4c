//! The record of what clients have seen, and the checks that it must pass.

use porcupine_rs::Operation;
use std::collections::BTreeSet;
use tensortier_cluster::history::{Access, Register};
use tensortier_common::Status;

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    NotLinearizable {
        key: u8,
    },
    /// This acknowledged durable value is gone, although a surviving disk has held it and no later
    /// write has replaced it.
    Lost {
        key: u8,
        value: u32,
    },
    /// Keys stayed unavailable although no disk was destroyed.
    NeedsOperator,
    /// The cluster did not return to full health after the faults had ended.
    NotHealed,
    /// A cache has returned a value after its removal.
    Returned {
        key: u8,
        value: u32,
    },
    /// Two nodes would have served different values for a cache's key at the same moment.
    TwoValues {
        key: u8,
    },
    /// A node has this cache key, and another cannot find it.
    NotInDirectory {
        key: Vec<u8>,
    },
}

/// The client id in the records of a clear.
pub const OPERATOR: u128 = u128::MAX;

/// One client operation on one key. `called` and `returned` are ticks of the run's logical clock.
#[derive(Debug, Clone)]
pub struct Record {
    pub client: u128,
    pub key: u8,
    pub access: Access,
    pub called: i64,
    pub returned: i64,
    /// False for a write that has timed out.
    pub acknowledged: bool,
    /// The hosts whose disk is known to have held the value, if it is durable.
    pub held_by: BTreeSet<usize>,
}

impl Record {
    fn writes(&self) -> bool {
        matches!(self.access, Access::Write(_))
    }
}

/// All the records of one key.
pub struct History<'a>(pub Vec<&'a Record>);

impl History<'_> {
    /// The last tick at which an operation may take effect. A write that has timed out may do so
    /// until its client's next write is acknowledged. For a clear, any client's write counts.
    fn end_of(&self, record: &Record) -> i64 {
        let ends_it = |other: &&&Record| {
            other.acknowledged
                && other.writes()
                && other.called > record.returned
                && (other.client == record.client || record.client == OPERATOR)
        };
        let later = || self.0.iter().filter(ends_it).map(|other| other.returned).min();
        if record.acknowledged { record.returned } else { later().unwrap_or(i64::MAX) }
    }

    pub fn is_linearizable(&self) -> bool {
        let was_read = |value| {
            self.0.iter().any(|it| matches!(it.access, Access::Read(Some(read)) if read == value))
        };
        // A put that timed out and was never read can be left out, and would only slow the search.
        let matters = |it: &&&Record| {
            it.acknowledged || !matches!(it.access, Access::Write(Some(put)) if !was_read(put))
        };
        let operation = |record: &&Record| Operation::<Register> {
            client_id: None,
            call_time: record.called,
            return_time: self.end_of(record),
            op: record.access.clone(),
            metadata: None,
        };
        porcupine_rs::check_operations(
            &self.0.iter().filter(matters).map(operation).collect::<Vec<_>>(),
        )
    }

    /// Returns an acknowledged durable value that has been lost: the final read `found` is
    /// explained neither by that put nor by a later write, and `survives(host, value)` holds for a
    /// disk that had it.
    pub fn lost_value(
        &self,
        found: Result<Option<u32>, Status>,
        survives: impl Fn(usize, u32) -> bool,
    ) -> Option<u32> {
        self.0.iter().filter(|put| put.acknowledged).find_map(|put| {
            let Access::Write(Some(value)) = put.access else { return None };
            let may_follow = |other: &&&Record| other.writes() && self.end_of(other) > put.called;
            let mut later = self.0.iter().filter(may_follow);
            let is_explained = later.any(|other| match other.access {
                Access::Write(Some(other)) => {
                    found == Ok(Some(other)) || (found.is_err() && other != value)
                }
                // After accept-loss, a key that has been removed may have any of its values.
                _ => true,
            });
            (!is_explained && put.held_by.iter().any(|&host| survives(host, value)))
                .then_some(value)
        })
    }
}
