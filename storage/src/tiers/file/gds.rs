//! GPUDirect Storage: large values move between a data file and the GPU tier through NVIDIA's
//! cuFile.
//!
//! Whatever cuFile cannot do, or fails at, goes through DRAM with [`transfer`] instead.

use super::error::Error;
use super::format::is_large;
use super::medium::{Directory, Medium};
use super::plan::{NewGroup, Read};
use super::settings::Backend;
use super::transfer::{self, with_file_offsets};
use crate::core::disk_protocol::LoadError;
use crate::tiers::gpu::GpuTier;
use std::sync::Arc;
use tensortier_platform::checksum;
use tensortier_platform::cuda::file::PinnedForFiles;
use tensortier_platform::disk::DeviceIo;

/// Registers each data file with cuFile. The backend `gds` requires that. The backend `auto` tries
/// it if the node has a GPU tier, and other backends do not.
pub fn enable<'a>(
    directories: impl Iterator<Item = &'a mut Directory>,
    backend: Backend,
    gpu: Option<&Arc<GpuTier>>,
) -> Result<(), Error> {
    let required = backend == Backend::Gds;
    if !required && (backend != Backend::Auto || gpu.is_none()) {
        return Ok(());
    }
    // Unless the GPU tier's memory is registered, cuFile copies through GPU buffers of its own.
    let memories = gpu.iter().flat_map(|gpu| gpu.memories());
    let pinned: Arc<[_]> = memories.filter_map(|it| PinnedForFiles::new(it.clone()).ok()).collect();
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

/// Writes the payloads that have a copy on the GPU. If it returns false, the caller must write
/// those from DRAM.
pub fn write<'a>(medium: &dyn Medium, groups: &'a [NewGroup]) -> bool {
    if medium.gpu().is_none() {
        return false;
    }
    let pieces_of = |group: &'a NewGroup| {
        Some(with_file_offsets(group.on_gpu.as_ref()?.pages(), group.block.extents()))
    };
    let batch = groups.iter().filter_map(pieces_of).flatten();
    let mut batch: Vec<_> = batch.map(|(offset, from)| DeviceIo::Write(offset, from)).collect();
    run(medium, &mut batch)
}

/// Runs a batch through cuFile, and returns whether all of it has succeeded.
fn run(medium: &dyn Medium, batch: &mut [DeviceIo<'_>]) -> bool {
    let warn = |error: &_| tracing::warn!(path = ?medium, "going through DRAM, since cuFile failed: {error}");
    batch.is_empty() || medium.run_on_gpu(batch).inspect_err(warn).is_ok()
}

/// Like [`transfer::read`], but also fills the GPU pages of the loads that have some. If that fails
/// for a load, it drops the load's GPU pages, and the load still succeeds in DRAM.
///
/// It may reorder `reads`. The results are in the new order.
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
    let mut read_by_cufile = Vec::new();
    for (read, verified) in direct.into_iter().zip(verified) {
        // A value that fails is read again through DRAM, which tells a damaged file from a failure
        // of cuFile or of the GPU.
        if verified {
            read_by_cufile.push(read);
        } else {
            reads.push(read);
        }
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
    reads.append(&mut read_by_cufile);
    results.resize(reads.len(), Ok(()));
    results
}

/// Reads values from the file to the GPU, and returns whether each is intact. Only the CPU computes
/// checksums, so each is then copied from the GPU to its pages in DRAM.
fn read_directly(medium: &dyn Medium, gpu: &GpuTier, reads: &mut [Read]) -> Vec<bool> {
    let pages = reads.iter_mut().filter_map(|read| {
        Some(with_file_offsets(read.load.to_gpu.as_mut()?.pages_mut(), &read.location.extents))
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
