//! A file in memory as an array of cells, which outlive the process that writes them.

use crate::arena::{Mapping, block_bytes};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;

pub const CELL_WORDS: usize = 16;
pub const CELL_BYTES: usize = CELL_WORDS * size_of::<u64>();

/// All its pages are allocated, so no access can fail. It grows in *chunks*, and never shrinks.
///
/// The words are atomic so that the compiler keeps their stores whole and in order. A process that is
/// killed has then made exactly the stores before some point.
#[derive(Debug)]
pub struct CellFile {
    file: File,
    mappings: Vec<Mapping>,
    /// The address of each chunk.
    chunks: Vec<usize>,
    /// A chunk has two to the power of this many cells.
    chunk_bits: u32,
}

impl CellFile {
    /// Maps the file, and first extends it with zeros to at least `min_bytes`. The size of a chunk is
    /// the power of two `chunk_bytes`, or a block of the file system if that is larger.
    pub fn open(file: File, min_bytes: usize, chunk_bytes: usize) -> io::Result<Self> {
        let chunk_bytes = chunk_bytes.max(block_bytes(file.as_fd())?);
        assert!(chunk_bytes.is_power_of_two());
        let bytes = min_bytes.max(file.metadata()?.len() as usize);
        let chunk_bits = (chunk_bytes / CELL_BYTES).ilog2();
        let mut cells = Self { file, mappings: Vec::new(), chunks: Vec::new(), chunk_bits };
        cells.add_chunks(bytes.div_ceil(chunk_bytes))?;
        Ok(cells)
    }

    pub fn cell_count(&self) -> usize {
        self.chunks.len() << self.chunk_bits
    }

    /// Adds cells of zeros. It fails, and changes nothing, if the file system is full.
    pub fn grow(&mut self) -> io::Result<()> {
        // A process may have only so many mappings.
        let grown = self.add_chunks(self.chunks.len().div_ceil(256));
        if grown.is_err() {
            self.file.set_len((self.cell_count() * CELL_BYTES) as u64)?;
        }
        grown
    }

    fn add_chunks(&mut self, count: usize) -> io::Result<()> {
        let chunk_bytes = CELL_BYTES << self.chunk_bits;
        let start = self.chunks.len() * chunk_bytes;
        let len = count * chunk_bytes;
        self.file.set_len((start + len) as u64)?;
        let mapping = Mapping::of_range(self.file.as_fd(), start..start + len, true)?;
        mapping.allocate(self.file.as_fd(), start, &[])?;
        mapping.populate(0..len)?;
        let address = mapping.locate(0, len as u64).expect("it has just been mapped") as usize;
        self.chunks.extend((address..address + len).step_by(chunk_bytes));
        self.mappings.push(mapping);
        Ok(())
    }

    /// Panics if there is no such cell, and in a forked child.
    #[inline]
    pub fn cell(&self, index: usize) -> &[AtomicU64; CELL_WORDS] {
        assert!(self.mappings[0].is_current(), "a forked child has no cells");
        let within_chunk = index & ((1 << self.chunk_bits) - 1);
        let address = self.chunks[index >> self.chunk_bits] + within_chunk * CELL_BYTES;
        // SAFETY: the cell is aligned, stays mapped while `self` lives, and is used only as atomics.
        unsafe { &*std::ptr::with_exposed_provenance(address) }
    }
}
