//! GPUDirect Storage: large values move between a data file and the GPU tier through cuFile.

use super::error::Error;
use super::format::is_large;
use super::medium::{Directory, Medium};
use super::plan::{NewGroup, Read};
use super::settings::Backend;
use super::transfer::{self, pair};
use crate::core::disk_protocol::LoadError;
use crate::tiers::gpu::GpuTier;
use std::sync::Arc;
use tensortier_platform::checksum;
use tensortier_platform::cuda::file::PinnedForFiles;
use tensortier_platform::disk::DeviceIo;

/// Registers each data file with cuFile, as far as the backend calls for that.
pub fn enable<'a>(
    directories: impl Iterator<Item = &'a mut Directory>,
    backend: Backend,
    gpu: Option<&Arc<GpuTier>>,
) -> Result<(), Error> {
    let required = backend == Backend::Gds;
    if !required && (backend != Backend::Auto || gpu.is_none()) {
        return Ok(());
    }
    // Without this, cuFile goes through device buffers of its own.
    let pinned = gpu.and_then(|gpu| PinnedForFiles::new(gpu.memory().clone()).ok().map(Arc::new));
    for directory in directories {
        match directory.use_gds(gpu.cloned(), pinned.clone(), required) {
            Err(error) if required => {
                return Err(Error::NoGds { path: directory.path().into(), source: error });
            }
            Err(error) => {
                tracing::info!(path = ?directory, "values reach the GPU through pinned DRAM: {error}")
            }
            Ok(()) => tracing::info!(path = ?directory, "values reach the GPU through cuFile"),
        }
    }
    Ok(())
}

/// Writes the payloads that are on the GPU. If it returns false, DRAM has to supply them too.
pub fn write<'a>(medium: &dyn Medium, groups: &'a [NewGroup]) -> bool {
    if medium.gpu().is_none() {
        return false;
    }
    let of_group =
        |group: &'a NewGroup| Some(pair(group.on_gpu.as_ref()?.pages(), group.block.extents()));
    let batch = groups.iter().filter_map(of_group).flatten();
    let mut batch: Vec<_> = batch.map(|(offset, from)| DeviceIo::Write(offset, from)).collect();
    run(medium, &mut batch)
}

fn run(medium: &dyn Medium, batch: &mut [DeviceIo<'_>]) -> bool {
    let warn = |error: &_| tracing::warn!(path = ?medium, "going through DRAM, since cuFile failed: {error}");
    batch.is_empty() || medium.run_on_gpu(batch).inspect_err(warn).is_ok()
}

/// Fills and verifies each value's pages in DRAM, and those on the GPU if it has any. A read whose
/// copy to the GPU fails loses those. The results are in the order in which it leaves `reads`.
pub fn read(
    medium: &dyn Medium,
    gpu: &GpuTier,
    reads: &mut Vec<Read>,
    after_disk: impl FnOnce(),
) -> Vec<Result<(), LoadError>> {
    let is_direct = |read: &mut Read| {
        medium.gpu().is_some() && read.load.to_gpu.is_some() && is_large(read.load.to.size())
    };
    let mut direct: Vec<_> = reads.extract_if(.., is_direct).collect();
    let verified = read_directly(medium, gpu, &mut direct);
    let mut done = Vec::new();
    for (read, verified) in direct.into_iter().zip(verified) {
        // A plain read tells a damaged file from a failure of cuFile or the GPU.
        if verified { &mut done } else { &mut *reads }.push(read);
    }
    let mut results = transfer::read(medium, reads, after_disk);
    let mut promoted: Vec<_> = reads
        .iter_mut()
        .zip(&results)
        .filter_map(|(read, result)| (result.is_ok() && read.load.to_gpu.is_some()).then_some(read))
        .collect();
    let pairs = promoted
        .iter_mut()
        .filter_map(|read| Some((read.load.to.segments(), read.load.to_gpu.as_mut()?)));
    for (copied, read) in gpu.copy(pairs).into_iter().zip(&mut promoted) {
        read.load.to_gpu.take_if(|_| !copied);
    }
    reads.append(&mut done);
    results.resize(reads.len(), Ok(()));
    results
}

/// Only the CPU computes checksums, so what has reached the GPU is copied to DRAM for that.
fn read_directly(medium: &dyn Medium, gpu: &GpuTier, reads: &mut [Read]) -> Vec<bool> {
    let pages = reads.iter_mut().filter_map(|read| {
        Some(pair(read.load.to_gpu.as_mut()?.pages_mut(), &read.location.extents))
    });
    let mut batch: Vec<_> =
        pages.flatten().map(|(offset, to)| DeviceIo::Read(offset, to)).collect();
    if !run(medium, &mut batch) {
        return vec![false; reads.len()];
    }
    let pairs = reads
        .iter_mut()
        .filter_map(|read| Some((read.load.to_gpu.as_ref()?.segments(), &mut read.load.to)));
    let copied = gpu.copy(pairs);
    let intact = |read: &Read| checksum::of(read.load.to.spans()) == read.load.checksum;
    copied.into_iter().zip(reads).map(|(copied, read)| copied && intact(read)).collect()
}
