//! One node's part of the directory: the holders of the keys that it owns.

use bincode::{Decode, Encode};
use foldhash::fast::FixedState;
use std::collections::HashMap;
use tensortier_common::cache::KeyId;
use tensortier_common::cluster::NodeNumber;

/// The table is divided so that growing or pruning it holds its lock only briefly.
pub const SHARDS: usize = 256;

/// Says that a node may hold a key. Every holder has a pointer, but a pointer may outlast its entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Pointer {
    pub node: NodeNumber,
    /// A number that rises at that node with each gain and loss. It lets an owner ignore a message
    /// that a later one has overtaken.
    pub stamp: u64,
}

#[derive(Debug, Default)]
struct Shard {
    /// Most keys have one holder.
    first: HashMap<KeyId, Pointer, FixedState>,
    others: HashMap<KeyId, Vec<Pointer>, FixedState>,
}

#[derive(Debug)]
pub struct Table {
    shards: Vec<Shard>,
    pointers: u64,
}

impl Default for Table {
    fn default() -> Self {
        Self { shards: (0..SHARDS).map(|_| Shard::default()).collect(), pointers: 0 }
    }
}

fn shard_of(id: KeyId) -> usize {
    id.short() as usize % SHARDS
}

impl Shard {
    /// Keeps the key's pointers that pass `keep`, and returns how many it has dropped.
    fn retain(&mut self, id: KeyId, keep: impl Fn(&Pointer) -> bool) -> u64 {
        let Some(first) = self.first.get_mut(&id) else { return 0 };
        let mut others = self.others.remove(&id).unwrap_or_default();
        let mut dropped = others.extract_if(.., |pointer| !keep(pointer)).count() as u64;
        if !keep(first) {
            dropped += 1;
            match others.pop() {
                Some(next) => *first = next,
                None => drop(self.first.remove(&id)),
            }
        }
        if !others.is_empty() {
            self.others.insert(id, others);
        }
        dropped
    }
}

impl Table {
    pub fn pointers(&self, id: KeyId) -> impl Iterator<Item = Pointer> + Clone {
        let shard = &self.shards[shard_of(id)];
        shard.first.get(&id).into_iter().chain(shard.others.get(&id).into_iter().flatten()).copied()
    }

    pub fn pointer_count(&self) -> u64 {
        self.pointers
    }

    /// What the table takes of the heap.
    pub fn heap_bytes(&self) -> u64 {
        // A hash table has a control byte for each slot, and fills seven slots of eight.
        let slots = |capacity: usize, bytes: usize| capacity * 8 / 7 * (bytes + 1);
        let of_shard = |Shard { first, others }: &Shard| {
            size_of::<Shard>()
                + slots(first.capacity(), size_of::<(KeyId, Pointer)>())
                + slots(others.capacity(), size_of::<(KeyId, Vec<Pointer>)>())
        };
        let keys: usize = self.shards.iter().map(|shard| shard.first.len()).sum();
        let further_pointers = (self.pointers as usize - keys) * size_of::<Pointer>();
        (self.shards.iter().map(of_shard).sum::<usize>() + further_pointers) as u64
    }

    /// Adds a holder, or raises its stamp.
    pub fn add(&mut self, id: KeyId, new: Pointer) {
        let shard = &mut self.shards[shard_of(id)];
        let Some(first) = shard.first.get_mut(&id) else {
            shard.first.insert(id, new);
            self.pointers += 1;
            return;
        };
        let others = shard.others.get_mut(&id).into_iter().flatten();
        match std::iter::once(first).chain(others).find(|known| known.node == new.node) {
            Some(known) => known.stamp = known.stamp.max(new.stamp),
            None => {
                shard.others.entry(id).or_default().push(new);
                self.pointers += 1;
            }
        }
    }

    /// Removes a holder, unless it has gained the key after `lost.stamp`.
    pub fn remove(&mut self, id: KeyId, lost: Pointer) {
        let keep = |known: &Pointer| known.node != lost.node || known.stamp > lost.stamp;
        self.pointers -= self.shards[shard_of(id)].retain(id, keep);
    }

    /// Drops those of a shard's pointers that fail `keep`, and returns the keys that have none left.
    pub fn prune(&mut self, shard: usize, keep: impl Fn(KeyId, &Pointer) -> bool) -> Vec<KeyId> {
        let shard = &mut self.shards[shard];
        let mut ids: Vec<_> = shard.first.keys().copied().collect();
        ids.retain(|&id| {
            self.pointers -= shard.retain(id, |pointer| keep(id, pointer));
            !shard.first.contains_key(&id)
        });
        shard.first.shrink_to_fit();
        ids
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_that_a_later_gain_has_overtaken_is_ignored() {
        let id = KeyId::new(1, b"key");
        let at = |node, stamp| Pointer { node, stamp };
        let mut table = Table::default();
        for gain in [at(1, 5), at(2, 5), at(1, 9), at(1, 3)] {
            table.add(id, gain);
        }
        table.remove(id, at(1, 7));
        assert_eq!(table.pointers(id).collect::<Vec<_>>(), [at(1, 9), at(2, 5)]);
        table.remove(id, at(1, 10));
        assert_eq!(table.pointers(id).collect::<Vec<_>>(), [at(2, 5)]);
        assert_eq!(table.prune(shard_of(id), |_, pointer| pointer.node != 2), [id]);
        assert_eq!(table.pointer_count(), 0);
    }
}
