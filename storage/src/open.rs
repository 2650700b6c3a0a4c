//! Builds a node's [`Storage`] from its settings. This is where the tiers are registered.

use crate::engine::{Clock, Storage};
use crate::heap::HeapBudget;
use crate::tiers::dram::{self, Directory, Holds};
use crate::tiers::file::{self, FileSettings};
use crate::tiers::gpu::{self, GpuSettings, GpuTier};
use crate::tiers::object::{self, ObjectSettings, ObjectTier};
use crate::tiers::workers::SpawnError;
use std::sync::Arc;
use tensortier_platform::Arena;
use tensortier_platform::pages::Pool;

/// Why a node's tiers cannot start.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(transparent)]
    Dram(#[from] dram::Error),
    #[error(transparent)]
    Spawn(#[from] SpawnError),
    #[error(transparent)]
    Gpu(#[from] gpu::Error),
    #[error(transparent)]
    File(#[from] file::Error),
    #[error(transparent)]
    Object(#[from] object::Error),
}

impl Storage {
    /// Blocks while the file tier's records are restored. The object tier needs a tokio runtime.
    ///
    /// An arena that is in a directory is adopted with its values, and then has [`Holds`].
    pub fn open(
        (arena, directory): (Arena, Option<Directory>),
        max_objects: u32,
        gpu: Option<&GpuSettings>,
        file: Option<&FileSettings>,
        object: Option<&ObjectSettings>,
    ) -> Result<(Arc<Self>, Option<Arc<Holds>>), OpenError> {
        // The file tier is opened last, so that a mistake in the other settings changes no disk.
        let gpu = gpu.map(GpuTier::allocate).transpose()?;
        let tier_bytes =
            file.map_or(0, file::heap_bytes) + object.map_or(0, |_| object::HEAP_BYTES);
        let budget = HeapBudget::measure(tier_bytes, object.is_some());
        tracing::debug!(bytes = budget.index_bytes, "the index's budget");
        let storage = Self::new(Pool::on_arena(arena), max_objects, Clock::system());
        storage.with_store(|store| store.set_index_budget(budget.index_bytes));
        if let Some(settings) = object {
            ObjectTier::start(&storage, settings, budget.object_table_bytes)?;
        }
        let gives_up_disk = file.is_some_and(|it| !it.without_disks.is_empty());
        let file = file.map(|it| file::restore(&storage, it, gpu.as_ref())).transpose()?;
        let holds =
            directory.map(|directory| directory.adopt(&storage, gives_up_disk)).transpose()?;
        if let Some(file) = file {
            file.spawn_threads(gpu.as_ref())?;
        }
        holds.iter().try_for_each(|holds| dram::spawn_threads(&storage, holds))?;
        if let Some(gpu) = gpu {
            gpu.start(&storage)?;
        }
        Ok((storage, holds))
    }
}

#[cfg(feature = "simulation")]
impl Storage {
    /// The real storage on a disk in memory, with no threads, so that it runs under virtual time and a
    /// seed decides all that happens.
    ///
    /// It also returns the work of the disk, which the caller must run. `latency` gives the time that each
    /// read and each flush takes.
    pub fn simulated<L: Fn() -> std::time::Duration>(
        (dram_bytes, dram): (usize, Option<&dram::FakeDram>),
        disk: Option<(&FileSettings, Arc<file::FakeDisk>)>,
        since_epoch: std::time::Duration,
        latency: L,
    ) -> Result<(Arc<Self>, impl Future<Output = std::convert::Infallible> + use<L>), OpenError>
    {
        let (arena, left) = dram.map(|dram| dram.open(dram_bytes)).unzip();
        let arena = arena.unwrap_or_else(|| Arena::new(dram_bytes).expect("a small arena"));
        let storage = Self::new(Pool::on_arena(arena), 1000, Clock::starting_at(since_epoch));
        let gives_up_disk = disk.as_ref().is_some_and(|(it, _)| !it.without_disks.is_empty());
        let recover = |(settings, disk)| file::recover(&storage, settings, vec![Ok(disk as _)]);
        let tier = disk.map(recover).transpose()?;
        if let Some(left) = left {
            let failure = |error: crate::core::AdoptError| dram::Error {
                path: "simulated".into(),
                problem: error.into(),
            };
            storage.adopt(crate::core::Inheritance { gives_up_disk, ..left }).map_err(failure)?;
        }
        let work = async move {
            match tier {
                Some(tier) => tier.run_as_task(latency).await,
                None => std::future::pending().await,
            }
        };
        Ok((storage, work))
    }
}
