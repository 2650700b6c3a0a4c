//! Remembers the outcomes of one client's writes, so that a resent write applies once and a
//! delayed one never overtakes its successor.

use std::collections::BTreeMap;
use tensortier_common::Status;
use tensortier_common::wire::RequestId;

#[derive(Debug, Default)]
pub struct Ledger {
    /// The stamp with the highest call.
    latest: RequestId,
    calls: BTreeMap<u64, Outcomes>,
}

/// A call's keys are decided in order, and mostly alike, so they are kept as runs.
#[derive(Debug, Default)]
pub struct Outcomes {
    /// Each run's end, as a position in the call, and its status.
    runs: Vec<(u32, Status)>,
}

impl Ledger {
    /// The size of its outcomes.
    pub fn bytes(&self) -> usize {
        self.calls.values().map(|outcomes| size_of_val(&outcomes.runs[..])).sum()
    }

    /// The outcomes of the stamp's call, or `None` if its client has since given up on it.
    pub fn call(&mut self, request_id: &RequestId) -> Option<&mut Outcomes> {
        if request_id.call > self.latest.call {
            self.latest = request_id.clone();
            self.calls.retain(|call, _| request_id.running.contains(call));
        }
        let running =
            request_id.call == self.latest.call || self.latest.running.contains(&request_id.call);
        running.then(|| self.calls.entry(request_id.call).or_default())
    }
}

impl Outcomes {
    /// The status that `position` got before, or else the one that `apply` gives it now.
    pub fn once<E>(
        &mut self,
        position: u32,
        apply: impl FnOnce() -> Result<Status, E>,
    ) -> Result<Status, E> {
        if self.runs.last().is_some_and(|&(end, _)| position < end) {
            return Ok(self.runs[self.runs.partition_point(|&(end, _)| end <= position)].1);
        }
        let status = apply()?;
        match self.runs.last_mut() {
            Some((end, last)) if *last == status => *end = position + 1,
            _ => self.runs.push((position + 1, status)),
        }
        Ok(status)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request_id(call: u64, running: &[u64]) -> RequestId {
        RequestId { call, running: running.into(), ..RequestId::default() }
    }

    #[test]
    fn a_resend_gets_the_first_outcome() {
        let mut ledger = Ledger::default();
        let first = [Status::Ok, Status::Ok, Status::NotFound, Status::Ok];
        for (position, status) in (0..).zip(first) {
            assert_eq!(
                ledger.call(&request_id(0, &[])).unwrap().once(position, || Ok::<_, ()>(status)),
                Ok(status)
            );
        }
        ledger.call(&request_id(1, &[0]));
        let outcomes = ledger.call(&request_id(0, &[])).unwrap();
        assert_eq!(
            [0, 1, 2, 3].map(|position| outcomes.once(position, || Err(())).unwrap()),
            first
        );
        assert!(outcomes.once(4, || Err(())).is_err());
    }

    #[test]
    fn a_later_call_ends_those_that_it_does_not_list() {
        let mut ledger = Ledger::default();
        assert!(ledger.call(&request_id(5, &[2])).is_some());
        assert!(ledger.call(&request_id(2, &[1])).is_some());
        assert!(ledger.call(&request_id(4, &[2, 3])).is_none());
        assert!(ledger.call(&request_id(6, &[])).is_some());
        assert!(ledger.call(&request_id(2, &[1])).is_none());
        assert_eq!(ledger.calls.len(), 1);
    }
}
