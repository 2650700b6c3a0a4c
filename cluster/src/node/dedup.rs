//! The deduplication table, which makes a client's resent write apply only once.

use crate::map::SlotId;
use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use std::time::Duration;
use tensortier_common::Status;

/// Beyond either limit, the clients that are closest to expiry are dropped early.
const MAX_CLIENTS: usize = 65_536;
const MAX_RESULTS: usize = 1 << 21;

/// The number of one of a sender's calls, and its earlier calls that were still in flight then. The
/// sender has finished or abandoned every other earlier call.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Sequence {
    pub call: u64,
    pub running: Vec<u64>,
}

impl Sequence {
    /// Whether the sender had finished or abandoned `call` by this point.
    pub fn is_over(&self, call: u64) -> bool {
        call < self.call && !self.running.contains(&call)
    }
}

/// Identifies the client's call that some writes belong to.
#[derive(Debug, Clone, Encode, Decode)]
pub struct Caller {
    pub client: u128,
    pub sequence: Sequence,
    /// The epoch of the client's map when the call first sent a write that may have been applied.
    pub first_epoch: u64,
    /// For how long the client may resend the writes, and so how long their results are kept.
    pub memory: Duration,
}

/// What the table knows about one client.
#[derive(Debug, Clone, Default, Encode, Decode)]
struct Client {
    /// The client's latest call.
    latest: Sequence,
    /// The key hash and the status of each applied write, by call number and index in the call.
    results: BTreeMap<(u64, u32), (u64, Status)>,
    /// The time until this entry expires.
    remaining: Duration,
}

impl Client {
    /// Moves on to a later call, and drops the results of the calls that are over.
    fn advance(&mut self, sequence: &Sequence, memory: Duration) {
        self.remaining = self.remaining.max(memory);
        if sequence.call > self.latest.call {
            self.latest = sequence.clone();
            self.results.retain(|&(call, _), _| !sequence.is_over(call));
        }
    }
}

/// The results of clients' recent writes. Every copy of a slot records them as it applies the
/// writes. So a write that is resent, even to a new primary, applies once, and never after its
/// client's next write.
///
/// For each write, a primary calls `observe_call`, then `result_of`, and then `reason_to_refuse` if
/// there is no result. Whoever applies a write calls `record` in the same hold of the state's lock.
///
/// The table is in memory. A clean shutdown saves it in the marker, and a backfill copies the
/// primary's entries to the follower. Where results have been lost, as in a crash, the table
/// records a gap, and refuses the writes that it cannot tell from resent ones.
#[derive(Debug, Clone, Default, Encode, Decode)]
pub struct DedupTable {
    clients: BTreeMap<u128, Client>,
    /// The gap of each slot: a write that was first sent before this epoch may have been applied
    /// without leaving a result here.
    gaps: BTreeMap<SlotId, u64>,
}

impl DedupTable {
    /// Records that the client has reached this call.
    pub(super) fn observe_call(&mut self, caller: &Caller) {
        self.clients.entry(caller.client).or_default().advance(&caller.sequence, caller.memory);
    }

    /// The write's status, if it has been applied already.
    pub(super) fn result_of(&self, caller: &Caller, index: u32) -> Option<Status> {
        let results = &self.clients.get(&caller.client)?.results;
        results.get(&(caller.sequence.call, index)).map(|&(_, status)| status)
    }

    /// The status with which to refuse a write that has no result here, if it must be refused: its
    /// client has abandoned the call, or it falls in a gap.
    pub(super) fn reason_to_refuse(&self, caller: &Caller, slot: SlotId) -> Option<Status> {
        if self.clients.get(&caller.client)?.latest.is_over(caller.sequence.call) {
            return Some(Status::Timeout);
        }
        // If the write is new, its client retries with a later `first_epoch`, which passes. If it
        // is a resend, the epoch stays the same and the call ends as `Timeout`.
        self.gaps.get(&slot).filter(|&&gap| caller.first_epoch < gap).map(|_| Status::Moved)
    }

    /// Records applied writes, each given as its index in the call, its key hash and its status.
    pub(super) fn record(
        &mut self,
        caller: &Caller,
        results: impl Iterator<Item = (u32, u64, Status)>,
    ) {
        self.observe_call(caller);
        let client = self.clients.get_mut(&caller.client).expect("`observe_call` has added it");
        let call = caller.sequence.call;
        client.results.extend(results.map(|(index, hash, status)| ((call, index), (hash, status))));
    }

    /// Keeps only the results of the keys whose hash `keep` accepts.
    pub(super) fn retain(&mut self, keep: impl Fn(u64) -> bool) {
        for client in self.clients.values_mut() {
            client.results.retain(|_, (hash, _)| keep(*hash));
        }
    }

    /// Records that these slots may lack the results of writes first sent before `epoch`.
    pub(super) fn open_gaps(&mut self, slots: impl Iterator<Item = SlotId>, epoch: u64) {
        self.gaps.extend(slots.map(|slot| (slot, epoch)));
    }

    /// Adds the primary's results, and takes over its gaps for these slots.
    pub(super) fn merge(&mut self, other: Self, slots: &[SlotId]) {
        for (id, theirs) in other.clients {
            let client = self.clients.entry(id).or_default();
            client.results.extend(theirs.results);
            client.advance(&theirs.latest, theirs.remaining);
        }
        for &slot in slots {
            self.gaps.insert(slot, other.gaps.get(&slot).copied().unwrap_or(0));
        }
    }

    /// Lets time pass: drops the clients that have expired, and then any that exceed the limits.
    pub(super) fn age(&mut self, elapsed: Duration) {
        self.clients.retain(|_, client| {
            client.remaining = client.remaining.saturating_sub(elapsed);
            !client.remaining.is_zero()
        });
        let fits = |results, clients| results <= MAX_RESULTS && clients <= MAX_CLIENTS;
        let mut results: usize = self.clients.values().map(|client| client.results.len()).sum();
        if fits(results, self.clients.len()) {
            return;
        }
        let mut latest_expiry_first: Vec<_> = self
            .clients
            .iter()
            .map(|(&id, client)| (std::cmp::Reverse(client.remaining), id))
            .collect();
        latest_expiry_first.sort_unstable();
        while !fits(results, self.clients.len())
            && let Some((_, id)) = latest_expiry_first.pop()
        {
            results -= self.clients.remove(&id).map_or(0, |client| client.results.len());
        }
    }
}
