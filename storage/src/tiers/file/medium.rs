//! The files of one volume, behind the [`Medium`] trait.
//!
//! [`Directory`] implements it with a real directory of `file.paths`, and `FakeDisk` in memory for
//! simulations. A medium moves bytes, and knows nothing of groups or checksums. Its calls block,
//! and the volume's writer and readers make them at the same time.

use super::registry::PathRecord;
use crate::tiers::gpu::GpuTier;
use crate::tiers::private;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tensortier_platform::cuda::file::{DirectFile, PinnedForFiles};
use tensortier_platform::disk::{DeviceIo, Disk, Io};

/// The names of all the node's files in a path begin with this.
const PREFIX: &str = "tensortier.";
const DATA: &str = "tensortier.data";
/// The file in which the node's cluster membership keeps its marker.
pub const MARKER: &str = "tensortier.cluster";
const CATALOG: &str = "tensortier.index";
/// The manifest is stored twice, since no record counts without it, and one flipped bit would
/// otherwise lose them all.
pub const MANIFESTS: [&str; 2] = ["tensortier.namespaces", "tensortier.namespaces.copy"];

/// One large data file, which is read and written at offsets, and a few small files beside it.
pub trait Medium: Send + Sync + std::fmt::Debug {
    /// The directory, for messages.
    fn path(&self) -> &Path;
    /// Carries out a batch of reads and writes of the data file, and returns once all have ended.
    /// They may run in any order, but the results are in the order of `batch`. Offsets, lengths and
    /// memory must be aligned to `BLOCK_BYTES`, as direct I/O requires.
    fn run(&self, batch: &mut [Io<'_>]) -> Vec<io::Result<()>>;
    /// Makes all finished writes to the data file durable.
    fn sync(&self) -> io::Result<()>;
    /// The length of the data file.
    fn size(&self) -> io::Result<u64>;
    /// Sets the length of the data file, and reserves its space if the file system can.
    fn resize(&self, len: u64) -> io::Result<()>;
    /// Reads one of the small files.
    fn read_file(&self, name: &str) -> io::Result<Vec<u8>>;
    /// Replaces one of the small files, atomically and durably.
    fn replace_file(&self, name: &str, bytes: &[u8]) -> io::Result<()>;
    /// The directory of the volume's catalog, or `None` if it has no catalog.
    fn catalog_dir(&self) -> Option<PathBuf>;
    /// The name of the I/O interface in use, such as io_uring, for the log.
    fn method(&self) -> &'static str;

    /// Records in the node's state directory which volume the node needs to find at this path.
    /// `None` removes the record. See [`PathRecord`].
    fn record_in_use(&self, _volume: Option<u64>) {}

    /// Like [`Medium::run`], but returns only the first error.
    fn run_all(&self, batch: &mut [Io<'_>]) -> io::Result<()> {
        self.run(batch).into_iter().collect()
    }

    /// The GPU tier, if [`Medium::run_on_gpu`] can reach its memory.
    fn gpu(&self) -> Option<&GpuTier> {
        None
    }

    /// Like [`Medium::run_all`], but between the data file and GPU memory, through cuFile.
    fn run_on_gpu(&self, _batch: &mut [DeviceIo<'_>]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A directory of `file.paths`. It is locked against other nodes for as long as this lives.
pub struct Directory {
    path: PathBuf,
    /// The directory itself, opened to lock it and to sync its entries.
    handle: File,
    /// The data file, which is locked too. It runs batches with io_uring, POSIX calls or cuFile.
    disk: Disk,
    gpu: Option<Arc<GpuTier>>,
    record: Option<PathRecord>,
    /// How many directories of the path this start has created.
    created_dirs: usize,
}

impl Directory {
    /// Opens and locks the directory and its data file, and creates them if they are missing. Fails
    /// with `WouldBlock` if another node has them locked.
    pub fn open(path: &Path, io_uring: bool, record: Option<PathRecord>) -> io::Result<Self> {
        let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
        private::create_private_dir(path)?;
        let path = path.canonicalize()?;
        let handle = File::open(&path)?;
        private::lock(&handle, Duration::ZERO)?;
        let data = private::open(&path.join(DATA), false)?;
        private::lock(&data, Duration::ZERO)?;
        private::restrict_own(&path, PREFIX);
        // A synced file is still lost if the entries that lead to it are not.
        path.ancestors().take(missing + 1).try_for_each(|dir| File::open(dir)?.sync_all())?;
        Ok(Self {
            path,
            handle,
            disk: Disk::new(data, io_uring),
            gpu: None,
            record,
            created_dirs: missing,
        })
    }

    /// Enables GPUDirect Storage: cuFile then moves the bytes to and from the GPU tier. With
    /// `for_host`, it also moves those to and from DRAM.
    pub fn use_gds(
        &mut self,
        gpu: Option<Arc<GpuTier>>,
        pinned: Arc<[PinnedForFiles]>,
        for_host: bool,
    ) -> io::Result<()> {
        let file = DirectFile::register(self.disk.file().try_clone()?, pinned);
        self.disk.use_gds(file.map_err(io::Error::other)?, for_host);
        self.gpu = gpu;
        Ok(())
    }
}

impl Drop for Directory {
    /// Removes what this start has created, if the volume was never formatted. A start that was
    /// refused must leave nothing where a disk is going to be mounted.
    fn drop(&mut self) {
        if self.size().is_ok_and(|bytes| bytes == 0)
            && fs::remove_file(self.path.join(DATA)).is_ok()
        {
            let _ = self.path.ancestors().take(self.created_dirs).try_for_each(fs::remove_dir);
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
        // Writes to a deleted file succeed, but the next start would not find them.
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
            // Give back the space that was allocated before the failure, or the disk stays full.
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
        let temporary = self.path.join(format!("{name}.new"));
        let mut file = private::open(&temporary, true)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(temporary, self.path.join(name))?;
        self.handle.sync_all()
    }

    fn catalog_dir(&self) -> Option<PathBuf> {
        Some(self.path.join(CATALOG))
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
