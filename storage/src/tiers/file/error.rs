//! Why the file tier cannot start.

use crate::tiers::envelope::FORMAT;
use std::io;
use std::path::PathBuf;
use tensortier_common::ByteSize;
use tensortier_common::cluster::missing_disks;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("io_uring is not available; set file.backend to auto or posix")]
    NoIoUring(#[source] io::Error),
    #[error("{path:?} cannot use GPUDirect Storage; set file.backend to auto")]
    NoGds { path: PathBuf, source: io::Error },
    #[error("{0:?} is in use by another node, or is named twice in file.paths")]
    InUse(PathBuf),
    #[error(
        "{path:?} has format {format}, and this release reads up to {FORMAT}; upgrade, or use \
         another path"
    )]
    NewerFormat { path: PathBuf, format: u32 },
    #[error("{path:?} is a copy of {other:?}; empty one of them")]
    Copied { path: PathBuf, other: PathBuf },
    #[error("{path:?} holds another node's data than {other:?}; empty one of them")]
    OtherNode { path: PathBuf, other: PathBuf },
    /// `hints` say where the disks were last seen, and which paths have failed.
    #[error("{}", missing_disks(disks, hints))]
    MissingDisks { disks: Vec<u64>, hints: Vec<String> },
    #[error("no path of file.paths can hold its share of file.capacity: {}", .0.join("; "))]
    NoUsablePath(Vec<String>),
    #[error("cannot read {path:?}")]
    Read { path: PathBuf, source: io::Error },
    #[error(
        "the retained keys in file.paths need an index of more than {0}, and no more memory is left; \
         every value is still there, so raise the memory limit and start again"
    )]
    IndexTooLarge(ByteSize),
}
