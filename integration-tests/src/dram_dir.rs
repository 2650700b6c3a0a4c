//! Directories for `dram.path`.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// A directory on tmpfs, whose memory is freed when this is dropped.
pub struct DramDir(TempDir);

impl Default for DramDir {
    fn default() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }
}

impl DramDir {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// The settings of a node that keeps a DRAM tier of this size here.
    pub fn settings(&self, capacity: &str) -> String {
        format!("dram.path = {:?}\ndram.capacity = '{capacity}'\n", self.path())
    }

    /// The line that gives each node of a [`crate::Cluster`] a directory of its own, named by its index.
    pub fn for_each_node(&self) -> String {
        format!("dram.path = {:?}\n", self.path().join("{index}"))
    }

    /// The file `tensortier.NAME`.
    pub fn file(&self, name: &str) -> PathBuf {
        self.path().join(format!("tensortier.{name}"))
    }

    /// The memory that a file takes.
    pub fn bytes_of(&self, name: &str) -> usize {
        self.file(name).metadata().unwrap().blocks() as usize * 512
    }

    /// Changes a file's bytes in place.
    pub fn edit(&self, name: &str, change: impl FnOnce(&mut [u8])) {
        let mut bytes = fs::read(self.file(name)).unwrap();
        change(&mut bytes);
        let file = fs::File::options().write(true).open(self.file(name)).unwrap();
        file.write_all_at(&bytes, 0).unwrap();
    }

    /// Flips a bit where a file first has `pattern`.
    pub fn flip_bit_at(&self, name: &str, pattern: &[u8]) {
        self.edit(name, |bytes| bytes[memchr::memmem::find(bytes, pattern).unwrap()] ^= 1);
    }

    /// Does what a reboot does.
    pub fn empty(&self) {
        fs::remove_dir_all(self.path()).unwrap();
    }
}
