//! Waiting for a key to change.

use super::storage::Storage;
use std::sync::Arc;
use tensortier_common::cache::KeyId;
use tensortier_common::cluster::key_hash;
use tokio::sync::Notify;

/// Notices the changes of one key for as long as it lives.
pub struct Watch<'a> {
    storage: &'a Storage,
    hash: u64,
    changed: Arc<Notify>,
}

impl Storage {
    /// Watches for puts and removals of the key in this store.
    pub fn watch(&self, namespace: &str, key: &[u8]) -> Watch<'_> {
        self.watch_hash(key_hash(namespace, key))
    }

    /// Watches for a node of the cluster to take a cache key whose directory entry is at this node.
    pub fn watch_directory(&self, id: KeyId) -> Watch<'_> {
        self.watch_hash(id.short())
    }

    fn watch_hash(&self, hash: u64) -> Watch<'_> {
        let changed = Arc::default();
        self.with_store(|store| store.watchers().add(hash, &changed));
        Watch { storage: self, hash, changed }
    }
}

impl Watch<'_> {
    /// Resolves if the key may have changed since the watch began, or since this last resolved.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        self.storage.with_store(|store| store.watchers().remove(self.hash, &self.changed));
    }
}
