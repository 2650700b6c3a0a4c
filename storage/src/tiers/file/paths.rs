//! Opens the directories of `file.paths`, and restores the tier from them.

use super::error::Error;
use super::medium::Directory;
use super::recovery::{Media, recover};
use super::settings::{Backend, FileSettings};
use super::workers::Recovered;
use super::{gds, registry};
use crate::engine::Storage;
use crate::tiers::gpu::GpuTier;
use crate::tiers::private;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use tensortier_platform::disk::probe_io_uring;

/// Restores the tier's records into `storage`, which must be empty. The caller starts its threads.
pub fn restore(
    storage: &Arc<Storage>,
    settings: &FileSettings,
    gpu: Option<&Arc<GpuTier>>,
) -> Result<Recovered, Error> {
    recover(storage, settings, open(settings, gpu)?)
}

/// Opens and locks each path. One that is in use stops the start, but any other failure only leaves that
/// path out.
fn open(settings: &FileSettings, gpu: Option<&Arc<GpuTier>>) -> Result<Media, Error> {
    let io_uring = match (settings.backend, probe_io_uring()) {
        (Backend::IoUring, Err(error)) => return Err(Error::NoIoUring(error)),
        (backend, probe) => backend != Backend::Posix && probe.is_ok(),
    };
    settings.state_dir.iter().for_each(|dir| private::restrict_own(dir, registry::PREFIX));
    let open = |path: &PathBuf| match Directory::open(path, io_uring, settings.record_of(path)) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(Error::InUse(path.clone())),
        opened => Ok(opened),
    };
    let mut opened: Vec<_> = settings.paths.iter().map(open).collect::<Result<_, _>>()?;
    gds::enable(opened.iter_mut().flatten(), settings.backend, gpu)?;
    Ok(opened.into_iter().map(|opened| Ok(Arc::new(opened?) as _)).collect())
}
