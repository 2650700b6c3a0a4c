//! One path's files, behind the few operations that a simulation has to imitate.

use super::private;
use super::registry::PathRecord;
use crate::tiers::gpu::GpuTier;
use rustix::fs::{FallocateFlags, FlockOperation};
use rustix::io::Errno;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tensortier_platform::cuda::file::{DirectFile, PinnedForFiles};
use tensortier_platform::disk::{DeviceIo, Disk, Io};

/// The names of all the node's files in a path begin with this.
const PREFIX: &str = "tensortier.";
const DATA: &str = "tensortier.data";
pub const NOTE: &str = "tensortier.cluster";
const INDEX: &str = "tensortier.index";
/// Two, so that a flipped bit does not void every record.
pub const MANIFESTS: [&str; 2] = ["tensortier.namespaces", "tensortier.namespaces.copy"];
/// A killed node keeps its lock until its last write has ended.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub trait Medium: Send + Sync + std::fmt::Debug {
    /// The directory, for messages.
    fn path(&self) -> &Path;
    /// Transfers to and from the data file, in any order.
    fn run(&self, batch: &mut [Io<'_>]) -> Vec<io::Result<()>>;
    fn sync(&self) -> io::Result<()>;
    fn size(&self) -> io::Result<u64>;
    fn resize(&self, len: u64) -> io::Result<()>;
    fn read_file(&self, name: &str) -> io::Result<Vec<u8>>;
    /// Atomically and durably.
    fn replace_file(&self, name: &str, bytes: &[u8]) -> io::Result<()>;
    fn index_dir(&self) -> Option<PathBuf>;
    /// How bytes reach the disk, for the log.
    fn method(&self) -> &'static str;

    /// Records, away from this disk, that the path has this volume and that the node needs it.
    fn record_in_use(&self, _volume: Option<u64>) {}

    fn run_all(&self, batch: &mut [Io<'_>]) -> io::Result<()> {
        self.run(batch).into_iter().collect()
    }

    /// The GPU tier's memory, if [`Medium::run_on_gpu`] reaches it.
    fn gpu(&self) -> Option<&GpuTier> {
        None
    }

    fn run_on_gpu(&self, _batch: &mut [DeviceIo<'_>]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

pub struct Directory {
    path: PathBuf,
    /// Holds the lock, like the data file.
    handle: File,
    disk: Disk,
    gpu: Option<Arc<GpuTier>>,
    record: Option<PathRecord>,
    /// How many directories of the path this start has created.
    created: usize,
}

fn lock(file: &File) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) if start.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(LOCK_PATIENCE / 100)
            }
            locked => return Ok(locked?),
        }
    }
}

impl Directory {
    /// Fails with `WouldBlock` if another node has it.
    pub fn open(path: &Path, io_uring: bool, record: Option<PathRecord>) -> io::Result<Self> {
        let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
        private::create_private_dir(path)?;
        let path = path.canonicalize()?;
        let handle = File::open(&path)?;
        lock(&handle)?;
        let data = private::open(&path.join(DATA), false)?;
        lock(&data)?;
        private::restrict_own(&path, PREFIX);
        // A synced file is still lost if the entries that lead to it are not.
        path.ancestors().take(missing + 1).try_for_each(|dir| File::open(dir)?.sync_all())?;
        Ok(Self {
            path,
            handle,
            disk: Disk::new(data, io_uring),
            gpu: None,
            record,
            created: missing,
        })
    }

    /// Has cuFile move the GPU tier's bytes, and with `for_host` all others too.
    pub fn use_gds(
        &mut self,
        gpu: Option<Arc<GpuTier>>,
        pinned: Option<Arc<PinnedForFiles>>,
        for_host: bool,
    ) -> io::Result<()> {
        let file = DirectFile::register(self.disk.file().try_clone()?, pinned);
        self.disk.use_gds(file.map_err(io::Error::other)?, for_host);
        self.gpu = gpu;
        Ok(())
    }
}

impl Drop for Directory {
    /// A start that was refused must leave nothing where a disk is going to be mounted.
    fn drop(&mut self) {
        if self.size().is_ok_and(|bytes| bytes == 0)
            && fs::remove_file(self.path.join(DATA)).is_ok()
        {
            let _ = self.path.ancestors().take(self.created).try_for_each(fs::remove_dir);
        }
    }
}

impl std::fmt::Debug for Directory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.path.fmt(f)
    }
}

impl Medium for Directory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn run(&self, batch: &mut [Io<'_>]) -> Vec<io::Result<()>> {
        self.disk.run(batch)
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.file().sync_data()?;
        match self.disk.file().metadata()?.nlink() {
            0 => Err(io::Error::other(format!("{DATA} has been deleted"))),
            _ => Ok(()),
        }
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.disk.file().metadata()?.len())
    }

    fn resize(&self, len: u64) -> io::Result<()> {
        let file = self.disk.file();
        let before = self.size()?;
        match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, len) {
            Ok(()) | Err(Errno::OPNOTSUPP) => file.set_len(len),
            // What it did get would leave the disk full.
            Err(error) => file.set_len(before).and(Err(error.into())),
        }
    }

    fn read_file(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(self.path.join(name))?
            .take(crate::tiers::envelope::MAX_BODY_BYTES as u64)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn replace_file(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let draft = self.path.join(format!("{name}.new"));
        let mut file = private::open(&draft, true)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(draft, self.path.join(name))?;
        self.handle.sync_all()
    }

    fn index_dir(&self) -> Option<PathBuf> {
        Some(self.path.join(INDEX))
    }

    fn record_in_use(&self, volume: Option<u64>) {
        if let Some(Err(error)) = self.record.as_ref().map(|record| record.write(volume)) {
            tracing::warn!(
                path = ?self.path,
                "cannot write to node.state_dir, so a start without this disk may not notice: {error}"
            );
        }
    }

    fn method(&self) -> &'static str {
        self.disk.method()
    }

    fn gpu(&self) -> Option<&GpuTier> {
        self.gpu.as_deref()
    }

    fn run_on_gpu(&self, batch: &mut [DeviceIo<'_>]) -> io::Result<()> {
        self.disk.run_gds(batch).into_iter().collect()
    }
}
