//! The GPU tier's memory, and the copies between it and DRAM. The store decides which are made.

use crate::store::Move;
use crate::{Block, OpenError, PAGE_BYTES};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tensortier_common::ByteSize;
use tensortier_common::gpu::GpuShare;
use tensortier_common::wire::Extent;
use tensortier_platform::cuda::{self, Allocation, Copying, Device};
use tensortier_platform::{Mapping, Segment, SegmentMut, checksum, parallel};

/// `docs/configuration.md` describes each field.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuSettings {
    pub device: u16,
    /// With 0 there is no tier.
    pub capacity_bytes: u64,
    pub max_objects: u32,
}

impl Default for GpuSettings {
    fn default() -> Self {
        Self { device: 0, capacity_bytes: 0, max_objects: 1_000_000 }
    }
}

#[derive(Debug)]
pub struct GpuMemory {
    pub memory: Arc<Allocation>,
    pub max_objects: u32,
    /// What a client on this host needs to map it, or why none can.
    pub share: Result<GpuShare, cuda::Error>,
    failing: AtomicBool,
}

impl GpuMemory {
    pub fn allocate(settings: &GpuSettings) -> Result<Arc<Self>, OpenError> {
        let GpuSettings { device: ordinal, capacity_bytes, max_objects } = *settings;
        let unusable = |error| OpenError(format!("cannot use gpu.device {ordinal}: {error}"));
        let device = Device::open(ordinal.into()).map_err(unusable)?;
        let capacity = ByteSize(capacity_bytes);
        let free = ByteSize(device.free_bytes().map_err(unusable)?);
        if capacity > free {
            return Err(OpenError(format!(
                "gpu.capacity is {capacity}, but only {free} is free on device {ordinal}; lower it"
            )));
        }
        let bytes = capacity_bytes / PAGE_BYTES * PAGE_BYTES;
        let memory = Allocation::allocate_shared(device, bytes).map_err(|error| {
            OpenError(format!("cannot allocate {capacity} for gpu.capacity: {error}"))
        })?;
        let share = memory.export().map(|handle| GpuShare { handle, bytes });
        Ok(Arc::new(Self { memory: Arc::new(memory), max_objects, share, failing: false.into() }))
    }

    /// Pins the arena, and says what does not work. Both only cost speed.
    pub fn attach(&self, arena: &Mapping) {
        let device = self.memory.device();
        let capacity = ByteSize(self.memory.size());
        tracing::info!(?device, %capacity, "GPU tier");
        if let Err(error) = arena.pin(device) {
            tracing::warn!("DRAM is not pinned, so copies to and from the GPU are slower: {error}");
        }
        if let Err(error) = &self.share {
            tracing::warn!("there is no CUDA IPC, so all clients are served through DRAM: {error}");
        }
    }

    pub fn segment(&self, extent: Extent) -> SegmentMut<'_> {
        self.memory.segment(extent.offset, extent.len).expect("the pool is the allocation's size")
    }

    /// Copies each pair's first block to its second, and says for which that worked.
    pub fn copy<'a>(
        &'a self,
        arena: &'a Mapping,
        pairs: impl Iterator<Item = (&'a Block, &'a Block)>,
    ) -> Vec<bool> {
        let segments = |block: &'a Block| -> Vec<SegmentMut<'a>> {
            match block.is_on_gpu() {
                true => block.extents().iter().map(|&extent| self.segment(extent)).collect(),
                false => block.spans(arena).map(Into::into).collect(),
            }
        };
        let (sources, targets): (Vec<_>, Vec<_>) = pairs.unzip();
        if sources.is_empty() {
            return Vec::new();
        }
        let from: Vec<Segment> = sources.into_iter().flat_map(segments).map(Into::into).collect();
        let to: Vec<_> = targets.iter().copied().flat_map(segments).collect();
        let failures = Copying::run(&from, &to).err();
        // A GPU that has failed for good would fill the log.
        let was_failing = self.failing.swap(failures.is_some(), Ordering::Relaxed);
        if let Some(failures) = failures.as_ref().filter(|_| !was_failing) {
            tracing::error!("cannot copy between DRAM and the GPU: {failures}");
        }
        let failures = failures.unwrap_or_default();
        targets.into_iter().map(|block| failures.concerning(segments(block)).is_none()).collect()
    }

    /// The results that [`crate::Store::finish_moves`] takes.
    pub fn run(&self, arena: &Mapping, moves: &[Move]) -> Vec<Option<u32>> {
        let copied = self.copy(arena, moves.iter().map(|next| (&next.from.block, &next.to)));
        let mut results: Vec<_> = moves
            .iter()
            .zip(copied)
            .map(|(next, copied)| (next, copied.then_some(next.from.checksum)))
            .collect();
        let descended = moves.iter().filter(|next| !next.to.is_on_gpu());
        let helpers = descended.map(|next| next.to.size()).sum::<u64>() >> 20;
        parallel::for_each(&mut results, helpers as usize, |(next, sum)| {
            if !next.to.is_on_gpu() {
                *sum = sum.map(|_| checksum::of(next.to.spans(arena)));
            }
        });
        results.into_iter().map(|(_, sum)| sum).collect()
    }
}
