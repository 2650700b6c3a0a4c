//! GPUDirect Storage: large values move between a data file and the GPU tier through cuFile.

use super::Backend;
use super::format::is_large;
use super::medium::{Directory, Medium};
use super::transfer::{self, pair};
use crate::gpu::GpuMemory;
use crate::store::{NewGroup, Read};
use crate::{Block, OpenError};
use std::sync::Arc;
use tensortier_common::Status;
use tensortier_common::wire::Extent;
use tensortier_platform::cuda::file::PinnedForFiles;
use tensortier_platform::disk::DeviceIo;
use tensortier_platform::{Mapping, SegmentMut, checksum};

/// Registers each data file with cuFile, as far as the backend calls for that.
pub fn enable<'a>(
    directories: impl Iterator<Item = &'a mut Directory>,
    backend: Backend,
    gpu: Option<&Arc<GpuMemory>>,
) -> Result<(), OpenError> {
    let required = backend == Backend::Gds;
    if !required && (backend != Backend::Auto || gpu.is_none()) {
        return Ok(());
    }
    // Without this, cuFile goes through device buffers of its own.
    let pinned = gpu.and_then(|gpu| PinnedForFiles::new(gpu.memory.clone()).ok().map(Arc::new));
    for directory in directories {
        match directory.use_gds(gpu.cloned(), pinned.clone(), required) {
            Err(error) if required => {
                return Err(OpenError(format!(
                    "{directory:?} cannot use GPUDirect Storage ({error}); set file.backend to auto"
                )));
            }
            Err(error) => {
                tracing::info!(path = ?directory, "values reach the GPU through pinned DRAM: {error}")
            }
            Ok(()) => tracing::info!(path = ?directory, "values reach the GPU through cuFile"),
        }
    }
    Ok(())
}

/// A large value's pages on the GPU, each piece with its offset in the file.
fn pieces<'a>(gpu: &'a GpuMemory, value: &Block, group: &[Extent]) -> Vec<(u64, SegmentMut<'a>)> {
    pair(|extent| gpu.segment(extent), value, group)
}

/// Writes the payloads that are on the GPU. If it returns false, DRAM has to supply them too.
pub fn write(medium: &dyn Medium, groups: &[NewGroup]) -> bool {
    let Some(gpu) = medium.gpu() else { return false };
    let of_group =
        |group: &NewGroup| Some(pieces(gpu, group.on_gpu.as_ref()?, group.block.extents()));
    let batch = groups.iter().filter_map(of_group).flatten();
    let batch: Vec<_> = batch.map(|(offset, from)| DeviceIo::Write(offset, from.into())).collect();
    run(medium, &batch)
}

fn run(medium: &dyn Medium, batch: &[DeviceIo<'_>]) -> bool {
    let warn = |error: &_| tracing::warn!(path = ?medium, "going through DRAM, since cuFile failed: {error}");
    batch.is_empty() || medium.run_on_gpu(batch).inspect_err(warn).is_ok()
}

/// Fills and verifies each value's pages in DRAM, and those on the GPU if it has any. A read whose
/// copy to the GPU fails loses those. The results are in the order in which it leaves `reads`.
pub fn read(
    medium: &dyn Medium,
    (memory, gpu): (&Mapping, &GpuMemory),
    reads: &mut Vec<Read>,
    disk_done: impl FnOnce(),
) -> Vec<Result<(), Status>> {
    let is_direct = |read: &mut Read| {
        medium.gpu().is_some() && read.on_gpu.is_some() && is_large(read.value.block.size())
    };
    let direct: Vec<_> = reads.extract_if(.., is_direct).collect();
    let verified = read_directly(medium, memory, gpu, &direct);
    let mut done = Vec::new();
    for (read, verified) in direct.into_iter().zip(verified) {
        // A plain read tells a damaged file from a failure of cuFile or the GPU.
        if verified { &mut done } else { &mut *reads }.push(read);
    }
    let mut results = transfer::read(medium, memory, reads, disk_done);
    let mut rising: Vec<_> = reads
        .iter_mut()
        .zip(&results)
        .filter_map(|(read, result)| (result.is_ok() && read.on_gpu.is_some()).then_some(read))
        .collect();
    let pairs = rising.iter().filter_map(|read| Some((&read.value.block, read.on_gpu.as_ref()?)));
    for (copied, read) in gpu.copy(memory, pairs).into_iter().zip(&mut rising) {
        read.on_gpu.take_if(|_| !copied);
    }
    reads.append(&mut done);
    results.resize(reads.len(), Ok(()));
    results
}

/// Only the CPU computes checksums, so what has reached the GPU is copied to DRAM for that.
fn read_directly(
    medium: &dyn Medium,
    memory: &Mapping,
    gpu: &GpuMemory,
    reads: &[Read],
) -> Vec<bool> {
    let blocks =
        || reads.iter().filter_map(|read| Some((read.on_gpu.as_ref()?, &read.value.block)));
    let batch =
        blocks().zip(reads).flat_map(|((block, _), read)| pieces(gpu, block, &read.extents));
    let batch: Vec<_> = batch.map(|(offset, to)| DeviceIo::Read(offset, to)).collect();
    if !run(medium, &batch) {
        return vec![false; reads.len()];
    }
    let intact = |read: &Read| checksum::of(read.value.block.spans(memory)) == read.value.checksum;
    gpu.copy(memory, blocks())
        .into_iter()
        .zip(reads)
        .map(|(copied, read)| copied && intact(read))
        .collect()
}
