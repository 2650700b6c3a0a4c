//! What concerns the storage as a whole: its settings, its statistics and its orderly stop.

use super::stall_timeout::StallTimeout;
use super::storage::Storage;
use crate::core::restart::{NoteKind, Topic};
use crate::core::{ClusterNamespaces, Policy, Store, WouldBlock};
use std::collections::BTreeMap;
use std::io;
use std::sync::OnceLock;
use std::time::Duration;
use tensortier_common::gpu::GpuShare;
use tensortier_common::{NamespaceInfo, NodeStats, Tier};
use tensortier_platform::Arena;

impl Storage {
    /// The shared memory that the DRAM tier is in. A storage in a test may have none, and then panics.
    pub fn arena(&self) -> &Arena {
        self.pool().arena().expect("the pool is on an arena")
    }

    /// What a client on this host needs to map each pool of the device tier, if it can.
    pub fn gpu_pools(&self) -> Vec<Option<GpuShare>> {
        self.device.get().map(|tier| tier.shares()).unwrap_or_default()
    }

    /// Replaces all quotas, which are bytes on this node by the name of the namespace. A cache that is
    /// over its new quota shrinks with the next writes, or at [`Storage::clean_up`].
    pub fn set_quotas(&self, quotas: &BTreeMap<String, u64>) {
        self.with_store(|store| store.set_quotas(quotas));
    }

    /// No entry is evicted by the change.
    pub fn set_policy(&self, policy: Policy) {
        self.with_store(|store| store.set_policy(policy));
    }

    /// In the order of their names.
    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        let mut namespaces = self.with_store(|store| store.namespaces());
        namespaces.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        namespaces
    }

    /// Makes the namespaces of every tier those of a cluster.
    pub fn follow(&self, namespaces: &ClusterNamespaces, salt: u64) {
        self.with_store(|store| {
            store.follow(namespaces, salt);
            self.remote
                .iter()
                .map_while(OnceLock::get)
                .for_each(|tier| tier.follow(namespaces, salt));
        });
    }

    /// What [`Storage::write_marker`] last left on each disk, or else in DRAM. It blocks.
    pub fn read_markers(&self) -> Vec<Vec<u8>> {
        let on_disks = self.disk.get().map_or_else(Vec::new, |tier| tier.read_markers());
        if !on_disks.is_empty() {
            return on_disks;
        }
        let notes = self.with_store(|store| store.notes(NoteKind::ClusterMarker));
        notes.into_iter().map(|(_, marker)| marker).collect()
    }

    /// Durably replaces the node's cluster marker on the disks, and in DRAM that outlives the process. It
    /// blocks.
    pub fn write_marker(&self, marker: &[u8]) -> io::Result<()> {
        self.with_store(|store| {
            store.set_note(Topic(NoteKind::ClusterMarker, 0), || marker.into())
        });
        self.disk.get().map_or(Ok(()), |tier| tier.write_marker(marker))
    }

    /// Frees all that has expired or been cleared, and lets other requests run between its store calls.
    pub async fn clean_up(&self) {
        while !self.with_store(|store| store.clean_up(self.now())) {
            tokio::task::yield_now().await;
        }
    }

    pub async fn stats(&self) -> NodeStats {
        self.clean_up().await;
        let (mut stats, hits) = self.with_store(|store| (store.stats(), store.hits()));
        if let Some(tier) = self.disk.get() {
            tier.add_stats(stats.tiers.entry(Tier::File).or_default());
        }
        self.remote.iter().map_while(OnceLock::get).for_each(|tier| tier.add_stats(&mut stats));
        hits.report(&mut stats);
        stats
    }

    /// Refuses all further use of keys, and writes what is in memory to the disks for up to `limit`.
    /// Returns how many retained values have not reached them.
    pub async fn close(&self, limit: Duration) -> usize {
        self.with_store(Store::close);
        let mut timeout = StallTimeout::new(limit);
        loop {
            let change = self.pool().change();
            if self.with_store(|store| store.is_flushed()) || timeout.has_elapsed() {
                return self.with_store(|store| store.unsaved_retained());
            }
            timeout.wait(WouldBlock::Transfers, change).await;
        }
    }
}
