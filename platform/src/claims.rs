//! Run-time borrow checking of ranges, for memory whose users the compiler cannot keep apart.
//!
//! Any number of claims may read a byte, or one claim may write it. A whole list of ranges is claimed
//! at once, so the lock is taken once for each transfer, however many ranges it has.

use crate::fork::Process;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use tokio::sync::Semaphore;

/// What a claim allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// Why memory cannot be claimed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClaimError {
    #[error("a range lies outside the memory")]
    OutOfBounds,
    #[error("the memory is read-only")]
    ReadOnly,
    #[error("the memory can be used only through its owner")]
    NotShared,
    #[error("two of the ranges to be written overlap")]
    Overlapping,
    #[error("the memory is in use")]
    Busy,
}

/// The claims on one address space. Its lock is innermost: nothing else is locked while it is held.
#[derive(Debug)]
pub(crate) struct Claims {
    state: Mutex<State>,
    process: Process,
}

#[derive(Debug, Default)]
struct State {
    lists: Vec<Arc<RangeList>>,
    /// Views, by their start. A view is a read claim of one range. Views are kept apart from the lists
    /// because they are many and last long. Any two are either equal or disjoint.
    views: BTreeMap<u64, View>,
}

#[derive(Debug)]
struct View {
    end: u64,
    count: usize,
}

/// The ranges of one claim.
#[derive(Debug)]
pub(crate) struct RangeList {
    access: Access,
    /// The ranges are sorted and disjoint, and none is empty.
    ranges: Vec<Range<u64>>,
    /// Waiting claims block on this semaphore, which has no permits and is closed when the claim ends.
    ended: Semaphore,
}

impl RangeList {
    /// Sorts and merges the ranges. Ranges to be written must not overlap.
    pub fn new(
        ranges: impl Iterator<Item = Range<u64>>,
        access: Access,
    ) -> Result<Self, ClaimError> {
        let mut ranges: Vec<_> = ranges.collect();
        ranges.retain(|range| !range.is_empty());
        ranges.sort_unstable_by_key(|range| range.start);
        if access == Access::Write && ranges.windows(2).any(|pair| pair[1].start < pair[0].end) {
            return Err(ClaimError::Overlapping);
        }
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Ok(Self { access, ranges, ended: Semaphore::new(0) })
    }

    /// Whether a byte is in both lists. `others` must be sorted and disjoint too.
    fn overlaps(&self, others: &[Range<u64>]) -> bool {
        let mut sides = [&self.ranges[..], others];
        while let [[first, ..], [second, ..]] = sides {
            if first.start < second.end && second.start < first.end {
                return true;
            }
            let (lower, until) =
                if first.end <= second.start { (0, second.start) } else { (1, first.start) };
            sides[lower] = skip_until(sides[lower], until);
        }
        false
    }
}

/// Drops the leading ranges that end at or before `address`. The search doubles its step, so skipping a
/// few ranges is cheap even in a long list.
fn skip_until(ranges: &[Range<u64>], address: u64) -> &[Range<u64>] {
    let mut bound = 1;
    while ranges.get(bound).is_some_and(|range| range.end <= address) {
        bound *= 2;
    }
    let near = &ranges[..bound.min(ranges.len())];
    &ranges[near.partition_point(|range| range.end <= address)..]
}

/// The existing claim that prevents a new one.
#[derive(Debug)]
pub(crate) enum Conflict {
    List(Arc<RangeList>),
    View,
}

impl Conflict {
    /// Resolves once the other claim has ended. Only the users of a table without views may wait.
    pub async fn ended(&self) {
        match self {
            Self::List(list) => drop(list.ended.acquire().await),
            Self::View => unreachable!("memory that has views is never waited for"),
        }
    }
}

impl State {
    /// The view that overlaps the range, or the last one if several do.
    fn view_in(&self, range: &Range<u64>) -> Option<Range<u64>> {
        let (&start, view) = self.views.range(..range.end).next_back()?;
        (view.end > range.start).then_some(start..view.end)
    }
}

impl Claims {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), process: Process::current() })
    }

    /// Claims all ranges of the list, or none of them.
    pub fn add(self: &Arc<Self>, list: RangeList) -> Result<ClaimGuard, Conflict> {
        let writes = list.access == Access::Write;
        let list = Arc::new(list);
        let mut state = self.state.lock();
        if writes
            && !state.views.is_empty()
            && list.ranges.iter().any(|range| state.view_in(range).is_some())
        {
            return Err(Conflict::View);
        }
        let candidates = state.lists.iter().filter(|other| writes || other.access == Access::Write);
        let candidates: Vec<_> = candidates.cloned().collect();
        state.lists.push(list.clone());
        // Long lists are compared outside the lock. Of two racing claims, the later sees the earlier.
        drop(state);
        let guard = ClaimGuard { claims: self.clone(), list };
        match candidates.into_iter().find(|other| other.overlaps(&guard.list.ranges)) {
            Some(other) => Err(Conflict::List(other)),
            None => Ok(guard),
        }
    }

    /// Claims a range for reading, until [`Claims::remove_view`]. The range must not be empty.
    pub fn add_view(&self, range: Range<u64>) -> Result<(), ClaimError> {
        let mut state = self.state.lock();
        let mut writers = state.lists.iter().filter(|list| list.access == Access::Write);
        if writers.any(|list| list.overlaps(std::slice::from_ref(&range)))
            || state.view_in(&range).is_some_and(|other| other != range)
        {
            return Err(ClaimError::Busy);
        }
        state.views.entry(range.start).or_insert(View { end: range.end, count: 0 }).count += 1;
        Ok(())
    }

    pub fn remove_view(&self, start: u64) {
        // A forked child may have inherited the lock in its locked state.
        if self.process.is_current() {
            let mut state = self.state.lock();
            let view = state.views.get_mut(&start).expect("the view was added");
            view.count -= 1;
            if view.count == 0 {
                state.views.remove(&start);
            }
        }
    }
}

/// Proof of a claim. Dropping it ends the claim, and leaking it keeps the ranges claimed for ever.
#[derive(Debug)]
pub(crate) struct ClaimGuard {
    claims: Arc<Claims>,
    list: Arc<RangeList>,
}

impl ClaimGuard {
    pub fn access(&self) -> Access {
        self.list.access
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        // A forked child may have inherited the lock in its locked state.
        if self.claims.process.is_current() {
            self.claims.state.lock().lists.retain(|list| !Arc::ptr_eq(list, &self.list));
            self.list.ended.close();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_conflict_exactly_when_they_share_a_byte_that_one_writes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut random_ranges = || {
            let count = rng.usize(..12);
            let range = |_| {
                let start = rng.u64(..120);
                start..start + rng.u64(..5)
            };
            (0..count).map(range).collect::<Vec<_>>()
        };
        let bytes = |ranges: &[Range<u64>]| {
            ranges.iter().cloned().flatten().fold(0u128, |set, byte| set | 1 << byte)
        };
        let claims = Claims::new();
        for _ in 0..if cfg!(miri) { 20 } else { 2000 } {
            let read = random_ranges();
            let written = random_ranges();
            let reader = || claims.add(RangeList::new(read.iter().cloned(), Access::Read).unwrap());
            let _readers = [reader().unwrap(), reader().unwrap()];
            let total = written.iter().cloned().flatten().count();
            let list = RangeList::new(written.iter().cloned(), Access::Write);
            assert_eq!(list.is_ok(), bytes(&written).count_ones() as usize == total);
            if let Ok(list) = list {
                assert_eq!(claims.add(list).is_ok(), bytes(&read) & bytes(&written) == 0);
            }
        }
    }

    #[test]
    fn views_and_writers_exclude_each_other() {
        let claims = Claims::new();
        let write =
            |range| claims.add(RangeList::new(std::iter::once(range), Access::Write).unwrap());
        claims.add_view(10..20).unwrap();
        claims.add_view(10..20).unwrap();
        assert_eq!(claims.add_view(5..11), Err(ClaimError::Busy));
        let _writer = write(20..30).unwrap();
        assert_eq!(claims.add_view(29..31), Err(ClaimError::Busy));
        for _ in 0..2 {
            assert!(write(0..11).is_err());
            claims.remove_view(10);
        }
        assert!(write(0..11).is_ok());
    }
}
