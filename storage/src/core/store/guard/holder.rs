//! What the cache directory and the hand-over of entries do to a single key.

use super::store_guard::StoreGuard;
use tensortier_common::cache::{KeyId, Loss};

impl StoreGuard<'_> {
    /// See [`crate::Store::next_stamp`].
    pub fn next_stamp(&mut self) -> u64 {
        self.store.next_stamp()
    }

    pub fn is_pinned(&mut self, key: &[u8]) -> bool {
        self.find(key).is_some_and(|id| self.store.index[id].pins > 0)
    }

    /// Drops the key, although no client has removed it here.
    pub fn let_go(&mut self, key: &[u8], loss: Loss) {
        if let Some(id) = self.find(key) {
            self.store.discard(id, loss);
        }
    }

    /// Exempts this guard's commits from the quota. The caller marks each new entry as surplus.
    pub fn take_surplus(&mut self) {
        self.takes_surplus = true;
    }

    /// Says whether another node has the key too, and this copy is the one to evict first.
    pub fn set_surplus(&mut self, key: &[u8], is_surplus: bool) {
        if let Some(id) = self.find(key) {
            self.store.set_surplus(id, is_surplus);
        }
    }

    /// Has the key's owner told that this node does not hold it, if that is so.
    pub fn report_if_absent(&mut self, key: &[u8], id: KeyId) {
        if self.find(key).is_none() {
            let index_hash = self.generation.map_or(0, |it| self.store.index.hash(it, key));
            self.store.holder.note_loss(id, index_hash, Loss::Moved);
        }
    }
}
