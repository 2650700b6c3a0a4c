//! The loops of the tier's threads.

use super::medium::Medium;
use super::planner::Planner;
use super::tier::FileTier;
use super::volume::Volume;
use super::{gds, transfer};
use crate::ports::DiskPort;
use crate::tiers::gpu::GpuTier;
use crate::tiers::workers::{self, SpawnError};
use parking_lot::Mutex;
use std::sync::Arc;

/// For each volume. Some verify checksums while others wait for the disk.
const READERS: usize = 8;
/// A batch of reads of this size keeps a disk busy by itself.
const LARGE_READ_BYTES: u64 = 16 << 20;

/// All that a volume's writer owns.
pub struct Writer {
    pub planner: Planner,
    pub volume: Volume,
}

/// What the readers of one volume share.
pub struct Reader {
    pub tier: Arc<FileTier>,
    pub port: DiskPort,
    pub number: usize,
    pub buffer_bytes: u64,
    pub gpu: Option<Arc<GpuTier>>,
    /// Large batches take turns at the disk, so that each is verified and delivered while the next is read.
    pub large_batch: Mutex<()>,
}

/// A tier whose records have been restored, and whose workers have yet to start.
pub struct Recovered {
    pub port: DiskPort,
    pub writers: Vec<Writer>,
}

impl Reader {
    /// Carries out one batch of loads. With `wait`, it blocks until there is one. Returns whether there was.
    pub fn read_batch(&self, wait: bool) -> bool {
        let volume = &self.tier.volumes[self.number];
        let mut reads = volume.take_reads(self.buffer_bytes, wait);
        if reads.is_empty() {
            return false;
        }
        let bytes: u64 = reads.iter().map(|read| read.load.to.size()).sum();
        let permit = (bytes >= LARGE_READ_BYTES).then(|| self.large_batch.lock());
        let after_disk = || drop(permit);
        let results = match &self.gpu {
            Some(gpu) => gds::read(&*volume.medium, gpu, &mut reads, after_disk),
            None => transfer::read(&*volume.medium, &mut reads, after_disk),
        };
        let loads = reads.into_iter().map(|read| volume.end_read(read));
        self.port.finish_loads(loads.zip(results).collect());
        true
    }
}

impl Writer {
    fn medium(&self) -> &dyn Medium {
        &*self.volume.medium
    }

    fn write_forever(mut self, disk_port: &DiskPort) {
        let mut port = disk_port.volume(self.planner.space.number);
        let mut was_failing = false;
        loop {
            let mut flush = match self.planner.plan(&mut port) {
                Ok(flush) => flush,
                Err(until) => {
                    self.planner.space.shared().writer.sleep(until.since(disk_port.now()));
                    continue;
                }
            };
            let result = self.volume.flush(&mut flush);
            let path = self.medium();
            match &result {
                Err(error) if !was_failing => {
                    tracing::error!(?path, "cannot write, and will try again each second: {error}")
                }
                Ok(()) if was_failing => tracing::info!(?path, "writes work again"),
                _ => {}
            }
            was_failing = result.is_err();
            self.planner.finish(&mut port, flush, result.is_ok());
        }
    }
}

impl Recovered {
    pub fn reader(&self, number: usize, gpu: Option<&Arc<GpuTier>>) -> Reader {
        let planner = &self.writers[number].planner;
        Reader {
            tier: planner.space.tier.clone(),
            port: self.port.clone(),
            number,
            buffer_bytes: planner.limits.buffer_bytes,
            gpu: gpu.cloned(),
            large_batch: Mutex::new(()),
        }
    }

    pub fn spawn_threads(self, gpu: Option<&Arc<GpuTier>>) -> Result<(), SpawnError> {
        for number in 0..self.writers.len() {
            for reader in std::iter::repeat_n(Arc::new(self.reader(number, gpu)), READERS) {
                workers::spawn("tt-read", move || while reader.read_batch(true) {})?;
            }
        }
        for writer in self.writers {
            tracing::info!(path = ?writer.medium(), method = writer.medium().method(), "file tier");
            let port = self.port.clone();
            workers::spawn("tt-write", move || writer.write_forever(&port))?;
        }
        Ok(())
    }

    /// Does the work of one volume's threads in a single task, with `latency` before each read and flush.
    #[cfg(feature = "simulation")]
    pub async fn run_as_task(
        mut self,
        latency: impl Fn() -> std::time::Duration,
    ) -> std::convert::Infallible {
        let reader = self.reader(0, None);
        let shared = &reader.tier.volumes[0];
        let Writer { planner, volume } = &mut self.writers[0];
        let mut port = self.port.volume(0);
        loop {
            if shared.has_reads() {
                tokio::time::sleep(latency()).await;
                reader.read_batch(false);
                continue;
            }
            match planner.plan(&mut port) {
                Ok(mut flush) => {
                    tokio::time::sleep(latency()).await;
                    let succeeded = volume.flush(&mut flush).is_ok();
                    planner.finish(&mut port, flush, succeeded);
                }
                Err(until) => {
                    let _ =
                        tokio::time::timeout(until.since(self.port.now()), shared.task.notified())
                            .await;
                }
            }
        }
    }
}
