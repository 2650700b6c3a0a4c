//! What clients have seen, and what must hold for it.

use porcupine_rs::Operation;
use std::collections::BTreeSet;
use tensortier_cluster::history::{Access, Register};
use tensortier_common::Status;

#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    NotLinearizable {
        key: u8,
    },
    /// A surviving disk has held this acknowledged durable value, and nothing has replaced it.
    Lost {
        key: u8,
        value: u32,
    },
    /// No disk was lost, and yet keys stayed unavailable.
    NeedsOperator,
    NotHealed,
}

/// Stands in for a client on the record of a clear.
pub const OPERATOR: u128 = u128::MAX;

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

pub struct History<'a>(pub Vec<&'a Record>);

impl History<'_> {
    /// A write that has timed out may take effect until its client's next one is acknowledged. For a
    /// clear, anyone's counts.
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
        // A put that nobody has seen may as well not have happened, and would only slow the search down.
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

    /// A value that the key must still have, or a later one, and which `found` is not.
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
