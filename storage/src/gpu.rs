//! The GPU tier's memory, and the copies between it and DRAM. The store decides which are made.

use crate::store::Move;
use crate::{BlockMut, OpenError, PAGE_BYTES, Pool};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tensortier_common::ByteSize;
use tensortier_common::gpu::GpuShare;

use tensortier_platform::cuda::{self, Allocation, Device};
use tensortier_platform::{Arena, Segment, checksum, parallel};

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
    pub pool: Arc<Pool>,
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
        let mut memory = Allocation::allocate_shared(device, bytes).map_err(|error| {
            OpenError(format!("cannot allocate {capacity} for gpu.capacity: {error}"))
        })?;
        let share = memory.export().map(|handle| GpuShare { handle, bytes });
        Ok(Arc::new(Self { pool: Pool::on_gpu(memory), max_objects, share, failing: false.into() }))
    }

    pub fn memory(&self) -> &Arc<Allocation> {
        self.pool.gpu_allocation().expect("the pool is on the GPU")
    }

    /// Pins the arena, and says what does not work. Both only cost speed.
    pub fn attach(&self, arena: &Arena) {
        let device = self.memory().device();
        let capacity = ByteSize(self.memory().size());
        tracing::info!(?device, %capacity, "GPU tier");
        if let Err(error) = arena.pin(device) {
            tracing::warn!("DRAM is not pinned, so copies to and from the GPU are slower: {error}");
        }
        if let Err(error) = &self.share {
            tracing::warn!("there is no CUDA IPC, so all clients are served through DRAM: {error}");
        }
    }

    /// Copies each pair's segments to its block, and says for which that worked.
    pub fn copy<'a>(
        &self,
        pairs: impl Iterator<Item = (impl Iterator<Item = Segment<'a>>, &'a mut BlockMut)>,
    ) -> Vec<bool> {
        let (sources, mut targets): (Vec<_>, Vec<_>) = pairs.unzip();
        if sources.is_empty() {
            return Vec::new();
        }
        let from: Vec<_> = sources.into_iter().flatten().collect();
        let to = targets.iter_mut().flat_map(|block| block.segments_mut());
        let failures = cuda::copy_all(&from, to).err();
        // A GPU that has failed for good would fill the log.
        let was_failing = self.failing.swap(failures.is_some(), Ordering::Relaxed);
        if let Some(failures) = failures.as_ref().filter(|_| !was_failing) {
            tracing::error!("cannot copy between DRAM and the GPU: {failures}");
        }
        let failures = failures.unwrap_or_default();
        targets.into_iter().map(|block| failures.concerning(block.segments()).is_none()).collect()
    }

    /// The results that [`crate::Store::finish_moves`] takes.
    pub fn run(&self, moves: &mut [Move]) -> Vec<Option<u32>> {
        let copied =
            self.copy(moves.iter_mut().map(|next| (next.from.block.segments(), &mut next.to)));
        let mut results: Vec<_> = moves
            .iter()
            .zip(copied)
            .map(|(next, copied)| (next, copied.then_some(next.from.checksum)))
            .collect();
        let descended = moves.iter().filter(|next| !next.to.is_on_gpu());
        let helpers = descended.map(|next| next.to.size()).sum::<u64>() >> 20;
        parallel::for_each(&mut results, helpers as usize, |(next, sum)| {
            if !next.to.is_on_gpu() {
                *sum = sum.map(|_| checksum::of(next.to.spans()));
            }
        });
        results.into_iter().map(|(_, sum)| sum).collect()
    }
}
