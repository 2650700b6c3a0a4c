//! Notices that a file has changed while it was read.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

/// It differs after a write to a file, and for another file at the same path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub len: u64,
    inode: u64,
    modified: SystemTime,
}

impl Stamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { len: metadata.len(), inode: metadata.ino(), modified: metadata.modified()? })
    }
}
