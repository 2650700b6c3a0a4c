//! How much a directory needs of its file system, and whether that has it.

use super::error::Problem;
use std::io;
use std::path::{Path, PathBuf};
use tensortier_common::ByteSize;
use tensortier_platform::pages::PAGE_BYTES;
use tensortier_platform::{CELL_BYTES, memory};

const TMPFS: u32 = 0x0102_1994;
const HUGETLBFS: u32 = 0x9584_58f6;
/// The tables grow by this much at a time, which is one huge page on most machines.
pub const CHUNK_BYTES: usize = 2 << 20;

/// The size with which the table of records starts. That is a cell for each value of a page.
pub fn table_bytes(capacity_bytes: u64, max_objects: u32) -> usize {
    let records = (capacity_bytes / PAGE_BYTES).min(max_objects.into());
    (records as usize * CELL_BYTES + CHUNK_BYTES / 2).next_multiple_of(CHUNK_BYTES)
}

/// The sizes of the arena, the records and the holds at a first start.
pub fn file_bytes(capacity_bytes: u64, max_objects: u32) -> [u64; 3] {
    [capacity_bytes, table_bytes(capacity_bytes, max_objects) as u64, CHUNK_BYTES as u64]
}

/// The path itself, or the directory in which it would be created.
pub fn nearest_directory(path: &Path) -> Result<PathBuf, Problem> {
    let path = std::path::absolute(path)?;
    let existing = path.ancestors().find(|it| it.symlink_metadata().is_ok()).unwrap_or(&path);
    if existing.is_dir() {
        Ok(existing.into())
    } else {
        Err(Problem::NotDirectory(existing.into()))
    }
}

/// A file system in memory.
#[derive(Debug, Clone, Copy)]
pub struct Space {
    pub is_hugetlbfs: bool,
    pub block_bytes: u64,
    /// `None` if it has no limit of its own.
    pub free_bytes: Option<u64>,
}

impl Space {
    /// Describes the file system on which `path` is, or would be created.
    pub fn of(path: &Path) -> Result<Self, Problem> {
        let found = rustix::fs::statfs(nearest_directory(path)?).map_err(io::Error::from)?;
        let block_bytes = found.f_bsize as u64;
        let free_bytes = (found.f_blocks > 0).then(|| found.f_bavail * block_bytes);
        match found.f_type as u32 {
            TMPFS => Ok(Self { is_hugetlbfs: false, block_bytes, free_bytes }),
            HUGETLBFS => {
                let free_bytes = free_bytes.into_iter().chain(free_huge_bytes(block_bytes)).min();
                Ok(Self { is_hugetlbfs: true, block_bytes, free_bytes })
            }
            _ => Err(Problem::NotInMemory),
        }
    }

    /// Refuses to allocate `bytes` that the file system or the host lacks. The second would otherwise end
    /// with the kernel killing a process.
    pub fn check(self, bytes: u64) -> Result<(), Problem> {
        let needed = ByteSize(bytes);
        let lacking = |free: Option<u64>| free.filter(|&free| free < bytes).map(ByteSize);
        if let Some(free) = lacking(self.free_bytes) {
            return Err(Problem::NoSpace { needed, free });
        }
        match lacking(memory::available_bytes()).filter(|_| !self.is_hugetlbfs) {
            Some(free) => Err(Problem::NoMemory { needed, free }),
            None => Ok(()),
        }
    }
}

/// What the kernel's pool of huge pages of this size can still give.
fn free_huge_bytes(page_bytes: u64) -> Option<u64> {
    let pages = |name| {
        let path = format!("/sys/kernel/mm/hugepages/hugepages-{}kB/{name}", page_bytes >> 10);
        std::fs::read_to_string(path).ok()?.trim().parse::<u64>().ok()
    };
    let available = pages("free_hugepages")? + pages("nr_overcommit_hugepages")?;
    let taken = pages("resv_hugepages")? + pages("surplus_hugepages")?;
    Some(available.saturating_sub(taken) * page_bytes)
}
