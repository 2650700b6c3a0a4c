//! What clients' recent writes came to. Every copy of a slot remembers it, so that a write which
//! is resent after a failover applies once, and never after its client's next one.

use crate::cluster::ports::{Caller, Numbering};
use bincode::{Decode, Encode};
use std::collections::BTreeMap;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::cluster::SlotId;

/// Past either, the clients that are closest to being forgotten go early.
const MAX_CLIENTS: usize = 65_536;
const MAX_RESULTS: usize = 1 << 21;

impl Numbering {
    pub fn is_over(&self, call: u64) -> bool {
        call < self.call && !self.running.contains(&call)
    }
}

#[derive(Debug, Clone, Default, Encode, Decode)]
struct Client {
    latest: Numbering,
    /// By call and index.
    results: BTreeMap<(u64, u32), (SlotId, Status)>,
    remaining: Duration,
}

impl Client {
    fn advance(&mut self, numbering: &Numbering, memory: Duration) {
        self.remaining = self.remaining.max(memory);
        if numbering.call > self.latest.call {
            self.latest = numbering.clone();
            self.results.retain(|&(call, _), _| !numbering.is_over(call));
        }
    }
}

#[derive(Debug, Clone, Default, Encode, Decode)]
pub struct Outcomes(BTreeMap<u128, Client>);

impl Outcomes {
    pub fn note(&mut self, caller: &Caller) {
        self.0.entry(caller.client).or_default().advance(&caller.numbering, caller.memory);
    }

    /// The answer to a write that must not be applied now.
    pub fn recall(&self, caller: &Caller, index: u32) -> Option<Status> {
        let (client, call) = (self.0.get(&caller.client)?, caller.numbering.call);
        let earlier = client.results.get(&(call, index)).map(|&(_, status)| status);
        earlier.or(client.latest.is_over(call).then_some(Status::Timeout))
    }

    pub fn record(
        &mut self,
        caller: &Caller,
        results: impl Iterator<Item = (u32, SlotId, Status)>,
    ) {
        self.note(caller);
        let client = self.0.get_mut(&caller.client).expect("just noted");
        client.results.extend(
            results.map(|(index, slot, status)| ((caller.numbering.call, index), (slot, status))),
        );
    }

    /// An outcome holds only for the copy that applied it.
    pub fn keep_slots(&mut self, keep: impl Fn(SlotId) -> bool) {
        self.0.values_mut().for_each(|client| client.results.retain(|_, (slot, _)| keep(*slot)));
    }

    pub fn merge(&mut self, other: Self) {
        for (id, theirs) in other.0 {
            let client = self.0.entry(id).or_default();
            client.results.extend(theirs.results);
            client.advance(&theirs.latest, theirs.remaining);
        }
    }

    pub fn age(&mut self, by: Duration) {
        self.0.retain(|_, client| {
            client.remaining = client.remaining.saturating_sub(by);
            !client.remaining.is_zero()
        });
        let mut results: usize = self.0.values().map(|client| client.results.len()).sum();
        if results > MAX_RESULTS || self.0.len() > MAX_CLIENTS {
            let mut order: Vec<_> = self
                .0
                .iter()
                .map(|(&id, client)| (std::cmp::Reverse(client.remaining), id))
                .collect();
            order.sort_unstable();
            while let Some((_, id)) =
                order.pop().filter(|_| results > MAX_RESULTS || self.0.len() > MAX_CLIENTS)
            {
                results -= self.0.remove(&id).map_or(0, |client| client.results.len());
            }
        }
    }
}
