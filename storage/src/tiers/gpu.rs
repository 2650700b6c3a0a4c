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

/// For each GPU. With two, one may copy in each direction, or one may compute checksums while the other copies.
const MOVERS: usize = 2;
/// How long a mover that waits for room in DRAM sleeps before it asks again.
const PAUSE_WITHOUT_ROOM: Duration = Duration::from_millis(5);

/// `docs/configuration.md` describes each field.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct GpuSettings {
    pub devices: Vec<u16>,
    /// For each device. With 0 there is no tier.
    pub capacity_bytes: u64,
    pub max_objects: u32,
}

impl Default for GpuSettings {
    fn default() -> Self {
        Self { devices: vec![0], capacity_bytes: 0, max_objects: 1_000_000 }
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
    pools: Vec<Arc<Pool>>,
    max_objects: u32,
    /// What a client on this host needs to map each pool, or why none can.
    shares: Vec<Result<GpuShare, cuda::Error>>,
    /// The latest copy has failed, so the next failure need not be logged.
    is_failing: AtomicBool,
    movers: Wakeup,
}

fn allocate_on(device: u16, capacity_bytes: u64) -> Result<Allocation, Error> {
    let unusable = |source| Error::Device { device, source };
    let opened = Device::open(device.into()).map_err(unusable)?;
    let capacity = ByteSize(capacity_bytes);
    let free = ByteSize(opened.free_bytes().map_err(unusable)?);
    if capacity > free {
        return Err(Error::TooLittleFree { capacity, free, device });
    }
    Allocation::allocate_shared(opened, capacity_bytes / PAGE_BYTES * PAGE_BYTES)
        .map_err(|source| Error::Allocation { capacity, source })
}

impl GpuTier {
    pub fn allocate(settings: &GpuSettings) -> Result<Arc<Self>, Error> {
        let GpuSettings { devices, capacity_bytes, max_objects } = settings;
        let (mut pools, mut shares) = (Vec::new(), Vec::new());
        for (number, &device) in (0..).zip(devices) {
            let mut memory = allocate_on(device, *capacity_bytes)?;
            let (bytes, device) = (memory.size(), memory.device().pci_address());
            shares.push(memory.export().map(|handle| GpuShare { handle, bytes, device }));
            pools.push(Pool::on_gpu(number, memory));
        }
        Ok(Arc::new(Self {
            pools,
            max_objects: *max_objects,
            shares,
            is_failing: AtomicBool::new(false),
            movers: Wakeup::default(),
        }))
    }

    pub fn memories(&self) -> impl Iterator<Item = &Arc<Allocation>> {
        self.pools.iter().filter_map(|pool| pool.gpu_allocation())
    }

    /// Registers the tier with `storage`, and starts its threads.
    pub fn start(self: Arc<Self>, storage: &Arc<Storage>) -> Result<(), Error> {
        for (memory, share) in self.memories().zip(&self.shares) {
            let (device, capacity) = (memory.device(), ByteSize(memory.size()));
            tracing::info!(?device, %capacity, "GPU tier");
            if let Err(error) = share {
                tracing::warn!(
                    ?device,
                    "there is no CUDA IPC, so all clients are served through DRAM: {error}"
                );
            }
        }
        let first = self.memories().next().expect("the tier has a device").device();
        let owned = storage.clone();
        cuda::pin_in_background(
            move || owned.arena().pin_more(first),
            |error| {
                tracing::warn!(
                    "DRAM is not pinned, so copies to and from the GPU are slower: {error}"
                )
            },
        );
        let port = storage.add_device_tier(self.clone(), self.pools.clone(), self.max_objects);
        let movers = MOVERS * self.pools.len();
        for (tier, port) in std::iter::repeat_n((self, port), movers) {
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

    fn shares(&self) -> Vec<Option<GpuShare>> {
        self.shares.iter().map(|share| share.clone().ok()).collect()
    }
}
