//! The GPU tier: its memory, and the threads that copy between that and DRAM.
//!
//! The store decides which copies are made. This tier only carries them out.

use super::workers::{self, SpawnError, Wakeup};
use crate::core::Move;
use crate::engine::Storage;
use crate::ports::DevicePort;
use crate::tier::DeviceTier;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tensortier_common::ByteSize;
use tensortier_common::gpu::GpuShare;
use tensortier_platform::cuda::{self, Allocation, Device};
use tensortier_platform::pages::{BlockMut, PAGE_BYTES, Pool};
use tensortier_platform::{Segment, checksum, parallel};

/// With two, one may copy in each direction, or one may compute checksums while the other copies.
const MOVERS: usize = 2;
/// How long a mover that waits for room in DRAM sleeps before it asks again.
const PAUSE_WITHOUT_ROOM: Duration = Duration::from_millis(5);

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

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use gpu.device {device}")]
    Device { device: u16, source: cuda::Error },
    #[error("gpu.capacity is {capacity}, but only {free} is free on device {device}; lower it")]
    TooLittleFree { capacity: ByteSize, free: ByteSize, device: u16 },
    #[error("cannot allocate {capacity} for gpu.capacity")]
    Allocation { capacity: ByteSize, source: cuda::Error },
    #[error(transparent)]
    Spawn(#[from] SpawnError),
}

#[derive(Debug)]
pub struct GpuTier {
    pool: Arc<Pool>,
    max_objects: u32,
    /// What a client on this host needs to map the memory, or why none can.
    share: Result<GpuShare, cuda::Error>,
    /// The latest copy has failed, so the next failure need not be logged.
    is_failing: AtomicBool,
    movers: Wakeup,
}

impl GpuTier {
    pub fn allocate(settings: &GpuSettings) -> Result<Arc<Self>, Error> {
        let GpuSettings { device, capacity_bytes, max_objects } = *settings;
        let unusable = |source| Error::Device { device, source };
        let opened = Device::open(device.into()).map_err(unusable)?;
        let capacity = ByteSize(capacity_bytes);
        let free = ByteSize(opened.free_bytes().map_err(unusable)?);
        if capacity > free {
            return Err(Error::TooLittleFree { capacity, free, device });
        }
        let bytes = capacity_bytes / PAGE_BYTES * PAGE_BYTES;
        let mut memory = Allocation::allocate_shared(opened, bytes)
            .map_err(|source| Error::Allocation { capacity, source })?;
        let share = memory.export().map(|handle| GpuShare { handle, bytes });
        Ok(Arc::new(Self {
            pool: Pool::on_gpu(memory),
            max_objects,
            share,
            is_failing: AtomicBool::new(false),
            movers: Wakeup::default(),
        }))
    }

    pub fn memory(&self) -> &Arc<Allocation> {
        self.pool.gpu_allocation().expect("the pool is on the GPU")
    }

    /// Registers the tier with `storage`, and starts its threads.
    pub fn start(self: Arc<Self>, storage: &Arc<Storage>) -> Result<(), Error> {
        let device = self.memory().device();
        let capacity = ByteSize(self.memory().size());
        tracing::info!(?device, %capacity, "GPU tier");
        if let Err(error) = storage.arena().pin(device) {
            tracing::warn!("DRAM is not pinned, so copies to and from the GPU are slower: {error}");
        }
        if let Err(error) = &self.share {
            tracing::warn!("there is no CUDA IPC, so all clients are served through DRAM: {error}");
        }
        let port = storage.add_device_tier(self.clone(), self.pool.clone(), self.max_objects);
        for (tier, port) in std::iter::repeat_n((self, port), MOVERS) {
            workers::spawn("tt-gpu", move || tier.move_forever(&port))?;
        }
        Ok(())
    }

    fn move_forever(&self, port: &DevicePort) {
        loop {
            let (mut moves, waits_for_room) = port.take_moves();
            if moves.is_empty() {
                self.movers.sleep(if waits_for_room { PAUSE_WITHOUT_ROOM } else { Duration::MAX });
            } else {
                let results = self.run(&mut moves);
                port.finish_moves(moves, results);
            }
        }
    }

    /// Copies each pair's segments to its block, and says for which pairs that has worked.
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
        let was_failing = self.is_failing.swap(failures.is_some(), Ordering::Relaxed);
        if let Some(failures) = failures.as_ref().filter(|_| !was_failing) {
            tracing::error!("cannot copy between DRAM and the GPU: {failures}");
        }
        let failures = failures.unwrap_or_default();
        targets.into_iter().map(|block| failures.concerning(block.segments()).is_none()).collect()
    }

    /// Makes the copies, and computes the checksums of those that went to DRAM.
    fn run(&self, moves: &mut [Move]) -> Vec<Option<u32>> {
        let copied = self.copy(moves.iter_mut().map(|it| (it.from.block.segments(), &mut it.to)));
        let results = moves.iter().zip(copied).map(|(it, ok)| (it, ok.then_some(it.from.checksum)));
        let mut results: Vec<_> = results.collect();
        let to_dram = moves.iter().filter(|it| !it.to.is_on_gpu());
        let helper_threads = to_dram.map(|it| it.to.size()).sum::<u64>() >> 20;
        parallel::for_each(&mut results, helper_threads as usize, |(it, sum)| {
            if !it.to.is_on_gpu() {
                *sum = sum.map(|_| checksum::of(it.to.spans()));
            }
        });
        results.into_iter().map(|(_, sum)| sum).collect()
    }
}

impl DeviceTier for GpuTier {
    fn wake(&self) {
        self.movers.wake();
    }

    fn share(&self) -> Option<GpuShare> {
        self.share.clone().ok()
    }
}
