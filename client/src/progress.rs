//! The requests that carry one part of a call, and how far they have come.
//!
//! Packing may reorder keys, so a key has two numbers. Its *index* is its place in the caller's
//! batch, and its *position* is its place in the order of sending. A node answers in the order of
//! sending, so the answered keys are always the first positions.

use crate::batch::Batch;
use crate::ops::Operation;
use crate::pack::{RequestLimits, pack};
use std::ops::Range;
use tensortier_common::wire::{RequestId, Welcome};
use tensortier_common::{NamespaceKind, Status};

/// The keys of a call that go to one node. The default is a whole call to a standalone node.
#[derive(Default, Clone, Copy)]
pub struct Part<'a> {
    /// The keys' indices in the batch, or `None` for all of them.
    pub indices: Option<&'a [u32]>,
    /// The request id of the whole call, if its writes are replicated. It stays the same when a key
    /// is sent to another node, which can then tell whether it has a copy of that write already.
    pub origin: Option<&'a RequestId>,
    /// The epoch of the map by which the call was split, or 0 if it was not split.
    pub epoch: u64,
    /// The epoch of the map by which the call first sent a write that may have applied.
    pub first_epoch: u64,
}

/// Iterates over [`Part::indices`], for a batch of `keys` keys.
pub fn each_index(indices: Option<&[u32]>, keys: usize) -> impl Iterator<Item = u32> + Clone {
    let all = 0..if indices.is_some() { 0 } else { keys as u32 };
    all.chain(indices.unwrap_or_default().iter().copied())
}

pub struct PlannedRequest {
    pub positions: Range<usize>,
    /// The size of its values. A get that allocates its memory knows no sizes, so it has 0 here,
    /// and only the limit on keys cuts it into requests.
    pub bytes: u64,
}

/// It is planned once, and outlives the streams that carry it. A new stream thus resumes at the
/// first unanswered key, and each key keeps the position by which a node recognises a resent write.
pub struct Progress<T> {
    /// The index of the key at each position.
    pub order: Vec<u32>,
    pub requests: Vec<PlannedRequest>,
    /// The answers so far, by position.
    pub answers: Vec<Result<T, Status>>,
    /// The keys at positions below this may have reached the node.
    pub sent: usize,
    /// The indices of the writes that were unanswered when their stream broke.
    pub resent: Vec<u32>,
    /// The indices of the values that are not sent, since the node could never store them.
    too_large: Vec<u32>,
}

impl<T> Progress<T> {
    /// Packs the keys at `indices` into requests.
    pub fn plan<O: Operation<Output = T>>(
        operation: &O,
        indices: Option<&[u32]>,
        limits: RequestLimits,
        Welcome { max_value_bytes, kind, .. }: &Welcome,
    ) -> Self {
        let keys = operation.keys();
        let is_too_large = |&index: &u32| {
            operation.writes() && operation.size(index as usize) > Some(*max_value_bytes)
        };
        let all = each_index(indices, keys.len());
        let own_keys = all.clone().map(|index| keys[index as usize]);
        let too_large = all.clone().filter(is_too_large).collect();
        let sizes = all
            .filter(|index| !is_too_large(index))
            .map(|index| (index, operation.size(index as usize).unwrap_or(0)));

        let longest_key = own_keys.clone().map(<[u8]>::len).max().unwrap_or(0);
        let limits = limits.for_keys_up_to(longest_key);
        // A cache takes a call's keys as a prompt's blocks, so their order matters to it.
        let mut groups = pack(sizes.clone(), limits, *kind == NamespaceKind::Cache);
        let is_reordered = !groups.iter().flat_map(|group| &group.indices).is_sorted();
        // The repeats of a key must reach the node in the caller's order.
        if is_reordered && has_repeats(own_keys) {
            groups = pack(sizes, limits, true);
        }

        let mut order = Vec::with_capacity(indices.map_or(keys.len(), <[u32]>::len));
        let mut requests = Vec::with_capacity(groups.len());
        for group in groups {
            let positions = order.len()..order.len() + group.indices.len();
            requests.push(PlannedRequest { positions, bytes: group.bytes });
            order.extend(group.indices);
        }
        let answers = Vec::with_capacity(order.len());
        Self { order, requests, answers, sent: 0, resent: Vec::new(), too_large }
    }

    /// Notes the unanswered writes of a stream that broke, before they are sent again.
    pub fn note_resend(&mut self, operation: &impl Operation) {
        if operation.writes() {
            let unanswered = self.order.get(self.answers.len()..self.sent).unwrap_or_default();
            // The node never got the whole value of a key that CUDA failed to copy.
            let may_have_applied =
                |&&index: &&u32| operation.on_gpu().is_none_or(|keys| !keys.is_withdrawn(index));
            self.resent.extend(unanswered.iter().filter(may_have_applied));
        }
    }

    /// Writes what is known of each key to the batch, and leaves the other keys as they are.
    pub fn record(self, writes: bool, batch: &mut Batch<T>) {
        assert!(self.answers.len() <= self.order.len(), "each answer has a key");
        if writes {
            // A write that went out and got no answer may have applied, which `Timeout` says.
            for &index in self.order.get(self.answers.len()..self.sent).unwrap_or_default() {
                batch.results[index as usize] = Err(Status::Timeout);
            }
        }
        for index in self.too_large {
            batch.results[index as usize] = Err(Status::TooLarge);
        }
        for (index, answer) in self.order.into_iter().zip(self.answers) {
            batch.results[index as usize] = answer;
        }
    }
}

fn has_repeats<'k>(mut keys: impl Iterator<Item = &'k [u8]>) -> bool {
    let mut seen = foldhash::HashSet::default();
    !keys.all(|key| seen.insert(key))
}
