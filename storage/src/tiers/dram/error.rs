//! Why a node cannot start with its `dram.path`.

use crate::core::AdoptError;
use crate::core::restart::FORMAT;
use std::io;
use std::path::PathBuf;
use tensortier_common::ByteSize;

#[derive(Debug, thiserror::Error)]
#[error("cannot use dram.path {path:?}: {problem}")]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

const GIVE_UP: &str = "to give its values up, delete the files tensortier.* in it";

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("it is on neither tmpfs nor hugetlbfs; choose a directory in /dev/shm, for example")]
    NotInMemory,
    #[error("{0:?} is not a directory, nor a link to one")]
    NotDirectory(PathBuf),
    #[error("it is in use by another node; give each node a directory of its own")]
    InUse,
    #[error("{0:?} belongs to another user, or others may replace it; choose another directory")]
    NotPrivate(PathBuf),
    #[error("{0:?} is not a file of tensortier, or is damaged; {GIVE_UP}")]
    Foreign(PathBuf),
    #[error("it has format {0}, and this release reads up to {FORMAT}; upgrade, or {GIVE_UP}")]
    NewerFormat(u64),
    #[error(
        "the node needs {needed} more of its file system, which has {free} free; lower dram.capacity, \
         or enlarge the file system"
    )]
    NoSpace { needed: ByteSize, free: ByteSize },
    #[error(
        "the node needs {needed} more of memory, but only {free} is available; lower dram.capacity"
    )]
    NoMemory { needed: ByteSize, free: ByteSize },
    #[error(
        "it is damaged, and no longer says which pages the clients of the last process use; start again \
         once they have dropped their views or exited, or {GIVE_UP}"
    )]
    UnknownHolds,
    #[error("{0}; start with the earlier settings, or {GIVE_UP}")]
    Adopt(#[from] AdoptError),
    #[error("{0}")]
    Io(#[from] io::Error),
}
