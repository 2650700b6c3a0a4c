//! The file tier's settings and limits.

use super::registry::PathRecord;
use crate::core::disk_protocol::Sharding;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const MAX_PATHS: usize = 64;
pub const MIN_PATH_BYTES: u64 = 64 << 10;
/// The stacks of sled's threads, which all paths share.
const SHARED_HEAP_BYTES: u64 = 32 << 20;
/// A path's threads, its catalog with that one's cache, and the buffers of a flush.
const PATH_HEAP_BYTES: u64 = 72 << 20;

/// How bytes reach the disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Backend {
    #[default]
    Auto,
    IoUring,
    Posix,
    /// GPUDirect Storage.
    Gds,
}

/// `docs/configuration.md` describes each field.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileSettings {
    pub paths: Vec<PathBuf>,
    pub capacity_bytes: u64,
    pub max_objects: u32,
    pub sharding: Sharding,
    pub backend: Backend,
    pub put_wait: Duration,
    pub flush_timeout: Duration,
    /// In bytes a second. With 0, nothing is scrubbed.
    pub scrub_rate: u64,
    /// Where the node records which disk each path has.
    pub state_dir: Option<PathBuf>,
    /// Missing disks that the operator has chosen to go on without.
    pub without_disks: Vec<u64>,
}

impl FileSettings {
    pub(super) fn record_of(&self, path: &Path) -> Option<PathRecord> {
        PathRecord::new(self.state_dir.as_ref()?, path).ok()
    }
}

impl Default for FileSettings {
    fn default() -> Self {
        Self {
            paths: Vec::new(),
            capacity_bytes: 0,
            max_objects: 10_000_000,
            sharding: Sharding::default(),
            backend: Backend::default(),
            put_wait: Duration::from_millis(100),
            flush_timeout: Duration::from_secs(25),
            scrub_rate: 8 << 20,
            state_dir: None,
            without_disks: Vec::new(),
        }
    }
}

/// What the tier takes of the heap under full load, beside what counts against the index's budget.
pub fn heap_bytes(settings: &FileSettings) -> u64 {
    SHARED_HEAP_BYTES + settings.paths.len() as u64 * PATH_HEAP_BYTES
}
