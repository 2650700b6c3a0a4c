//! What the store reports about itself.

use super::state::Store;
use crate::core::hits::Hits;
use tensortier_common::{Counters, NamespaceInfo, NodeStats, Tier, TierStats};

impl Store {
    pub fn counters(&mut self) -> &mut Counters {
        &mut self.stats.counters
    }

    pub fn hits(&self) -> Hits {
        self.stats.hits
    }

    pub fn namespaces(&self) -> Vec<NamespaceInfo> {
        self.namespaces.report()
    }

    /// The store's part of a node's statistics. A disk tier adds its own space.
    pub fn stats(&self) -> NodeStats {
        let mut stats = NodeStats::default();
        stats.pins = self.pins.count() as u64;
        stats.pinned_bytes = self.stats.pinned_bytes;
        stats.in_flight_bytes = self.dram.in_flight_bytes() + self.gpu.in_flight_bytes();
        stats.counters = self.stats.counters.clone();
        self.stats.reported_hit_bytes.update(|it| it.max(stats.counters.hit_bytes));
        stats.counters.hit_bytes = self.stats.reported_hit_bytes.get();
        let mut dram = TierStats::default();
        self.dram.pool.add_to(&mut dram);
        dram.objects = self.dram.totals.objects;
        stats.tiers.insert(Tier::Dram, dram);
        stats.tiers.extend(self.gpu.stats().map(|gpu| (Tier::Gpu, gpu)));
        if self.disk.is_enabled() {
            let mut disk = TierStats::default();
            disk.objects = self.disk.totals.records;
            disk.pending_objects = self.disk.totals.pending + self.gpu.pending() as u64;
            stats.tiers.insert(Tier::File, disk);
        }
        stats.warnings.extend(self.index_warning().or_else(|| self.objects_warning()));
        self.stats.hits.report(&mut stats);
        stats
    }

    /// With a disk tier, retained values reach the limit only until they have been written.
    fn objects_warning(&self) -> Option<String> {
        let max_objects = self.dram.max_objects;
        (self.dram.retained_objects() >= max_objects && !self.disk.is_enabled()).then(|| {
            format!(
                "retained keys have filled dram.max_objects of {max_objects}, so new ones get FULL; \
                 remove keys, or start the node with a higher limit"
            )
        })
    }

    /// About how many more bytes of retained values fit the largest tier. With `leave_headroom`, a
    /// tenth of that tier does not count.
    pub fn room_for_retained(&self, leave_headroom: bool) -> u64 {
        if self.is_index_full() {
            return 0;
        }
        let dram_bytes = self.dram.capacity_bytes();
        let healthy = self.disk.healthy();
        let disk_bytes: u64 = healthy.clone().map(|(volume, _)| volume.space.capacity_bytes).sum();
        let room = if disk_bytes >= dram_bytes {
            let room: u64 = healthy.map(|(volume, totals)| volume.room_bytes(totals)).sum();
            // Records of small values come with padding, which their sizes do not show.
            room.saturating_sub(disk_bytes / 50)
        } else {
            dram_bytes.saturating_sub(self.disk.dram_reserve(dram_bytes))
        };
        let headroom = if leave_headroom { dram_bytes.max(disk_bytes) / 10 } else { 0 };
        room.saturating_sub(self.dram.totals.kept_bytes + headroom)
    }
}
