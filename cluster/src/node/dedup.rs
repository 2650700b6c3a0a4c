//! What clients' recent writes came to. Every copy of a slot remembers it, so that a write which
//! is resent after a failover applies once, and never after its client's next one.

use super::messages::{Caller, Sequence};
use crate::map::SlotId;
use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use std::time::Duration;
use tensortier_common::Status;

/// Past either, the clients that are closest to being forgotten go early.
const MAX_CLIENTS: usize = 65_536;
const MAX_RESULTS: usize = 1 << 21;

#[derive(Debug, Clone, Default, Encode, Decode)]
struct Client {
    latest: Sequence,
    /// By call and index, each with its key's hash.
    results: BTreeMap<(u64, u32), (u64, Status)>,
    remaining: Duration,
}

impl Client {
    fn advance(&mut self, sequence: &Sequence, memory: Duration) {
        self.remaining = self.remaining.max(memory);
        if sequence.call > self.latest.call {
            self.latest = sequence.clone();
            self.results.retain(|&(call, _), _| !sequence.is_over(call));
        }
    }
}

#[derive(Debug, Clone, Default, Encode, Decode)]
pub struct DedupTable {
    clients: BTreeMap<u128, Client>,
    /// By slot: writes that were first sent before this epoch may have applied and have no result.
    gaps: BTreeMap<SlotId, u64>,
}

impl DedupTable {
    pub(super) fn note(&mut self, caller: &Caller) {
        self.clients.entry(caller.client).or_default().advance(&caller.sequence, caller.memory);
    }

    /// What the write came to, if it has been applied.
    pub(super) fn recall(&self, caller: &Caller, index: u32) -> Option<Status> {
        let results = &self.clients.get(&caller.client)?.results;
        results.get(&(caller.sequence.call, index)).map(|&(_, status)| status)
    }

    /// The answer to a write that has no result, and must not be applied all the same.
    pub(super) fn objection(&self, caller: &Caller, slot: SlotId) -> Option<Status> {
        if self.clients.get(&caller.client)?.latest.is_over(caller.sequence.call) {
            return Some(Status::Timeout);
        }
        // A client that has not sent the write before will send it again with a later epoch.
        self.gaps.get(&slot).filter(|&&gap| caller.first_epoch < gap).map(|_| Status::Moved)
    }

    /// Takes each write's index, key hash and status.
    pub(super) fn record(
        &mut self,
        caller: &Caller,
        results: impl Iterator<Item = (u32, u64, Status)>,
    ) {
        self.note(caller);
        let client = self.clients.get_mut(&caller.client).expect("just noted");
        let call = caller.sequence.call;
        client.results.extend(results.map(|(index, hash, status)| ((call, index), (hash, status))));
    }

    /// Keeps the results of the keys whose hash `keep` picks.
    pub(super) fn retain(&mut self, keep: impl Fn(u64) -> bool) {
        for client in self.clients.values_mut() {
            client.results.retain(|_, (hash, _)| keep(*hash));
        }
    }

    pub(super) fn open_gaps(&mut self, slots: impl Iterator<Item = SlotId>, epoch: u64) {
        self.gaps.extend(slots.map(|slot| (slot, epoch)));
    }

    /// Takes over what the primary knows of these slots.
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

    pub(super) fn age(&mut self, by: Duration) {
        self.clients.retain(|_, client| {
            client.remaining = client.remaining.saturating_sub(by);
            !client.remaining.is_zero()
        });
        let mut results: usize = self.clients.values().map(|client| client.results.len()).sum();
        if results > MAX_RESULTS || self.clients.len() > MAX_CLIENTS {
            let mut order: Vec<_> = self
                .clients
                .iter()
                .map(|(&id, client)| (std::cmp::Reverse(client.remaining), id))
                .collect();
            order.sort_unstable();
            while let Some((_, id)) =
                order.pop().filter(|_| results > MAX_RESULTS || self.clients.len() > MAX_CLIENTS)
            {
                results -= self.clients.remove(&id).map_or(0, |client| client.results.len());
            }
        }
    }
}
