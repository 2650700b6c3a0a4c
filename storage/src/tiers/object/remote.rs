//! The tier as the storage sees it.

use super::bucket::{Bucket, OpenError};
use super::settings::ObjectSettings;
use super::state::ObjectTier;
use crate::core::{ClusterNamespaces, Namespace};
use crate::engine::Storage;
use crate::tier::RemoteTier;
use futures_util::future::BoxFuture;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tensortier_common::{NodeStats, Stat, Status, Tier};

/// Each holds one part of an object on the heap.
const UPLOADERS: usize = 8;

impl ObjectTier {
    /// Registers the tier with `storage`, and starts its tasks on the current runtime. Its presence cache
    /// and its queue of uploads may each take `table_bytes` of the heap.
    pub fn start(
        storage: &Arc<Storage>,
        settings: &ObjectSettings,
        table_bytes: u64,
    ) -> Result<(), OpenError> {
        let bucket = Bucket::new(settings)?;
        let tier = storage.add_remote_tier(|port| Self::new(port, settings, bucket, table_bytes));
        for tier in std::iter::repeat_n(tier, UPLOADERS) {
            tokio::spawn(async move { tier.upload_forever().await });
        }
        Ok(())
    }
}

impl RemoteTier for ObjectTier {
    fn stat<'a>(
        &'a self,
        namespace: Namespace<'a>,
        keys: &'a [&'a [u8]],
        leading: bool,
    ) -> BoxFuture<'a, Vec<Option<Stat>>> {
        Box::pin(self.look_up_all(namespace, keys, leading))
    }

    fn fetch<'a>(&'a self, namespace: Namespace<'a>, keys: &'a [&'a [u8]]) -> BoxFuture<'a, usize> {
        Box::pin(self.fetch_leading(namespace, keys))
    }

    fn write_behind(&self, namespace: Namespace<'_>, keys: &[&[u8]]) {
        if let dropped @ 1.. = self.uploads.push_all(namespace.name, keys) {
            self.port.count(|counters| counters.object_drops += dropped);
        }
    }

    fn remove<'a>(
        &'a self,
        namespace: Namespace<'a>,
        keys: &'a [&'a [u8]],
        statuses: &'a mut [Status],
    ) -> BoxFuture<'a, ()> {
        Box::pin(self.remove_all(namespace, keys, statuses))
    }

    fn begin_clear(&self, namespace: Namespace<'_>) -> Option<u64> {
        self.hide_generation(namespace.name)
    }

    fn finish_clear(
        self: Arc<Self>,
        namespace: Namespace<'_>,
        begun: Option<u64>,
    ) -> BoxFuture<'_, bool> {
        Box::pin(self.replace_generation(namespace.name, begun))
    }

    fn follow(&self, namespaces: &ClusterNamespaces, salt: u64) {
        *self.cluster.lock() = Some((namespaces.clone(), salt));
    }

    /// The objects that it reports are those that the presence cache knows of.
    fn add_stats(&self, stats: &mut NodeStats) {
        stats.counters.object_errors += self.bucket.errors.load(Ordering::Relaxed);
        let own = stats.tiers.entry(Tier::Object).or_default();
        own.objects += self.presence.lock().count() as u64;
        own.pending_objects += self.uploads.pending();
    }
}
