//! Records which volume each path had, in the node's state directory and so away from the disks.
//!
//! A path whose disk is not mounted looks just like a new one. If it is the node's only path, no
//! manifest is left to say that a volume is missing, and only this record tells the two apart.

use crate::tiers::private;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The name of every record's file begins with this, and ends with a hash of the path.
pub const PREFIX: &str = "path-";

/// The file that holds the volume id of one path. It exists while the node has a retained
/// namespace.
#[derive(Debug)]
pub struct PathRecord(PathBuf);

impl PathRecord {
    pub fn new(state_dir: &Path, path: &Path) -> io::Result<Self> {
        // Normalise the path, so that a trailing slash does not change its hash.
        let path: PathBuf = std::path::absolute(path)?.components().collect();
        let digest = ring::digest::digest(&ring::digest::SHA256, path.as_os_str().as_bytes());
        let name = u128::from_be_bytes(*digest.as_ref().first_chunk().expect("it has 32 bytes"));
        Ok(Self(state_dir.join(format!("{PREFIX}{name:032x}"))))
    }

    /// The recorded volume id, or `None` if there is no readable record.
    pub fn read(&self) -> Option<u64> {
        u64::from_str_radix(fs::read_to_string(&self.0).ok()?.trim(), 16).ok()
    }

    /// Records a volume id durably. `None` removes the record.
    pub fn write(&self, volume: Option<u64>) -> io::Result<()> {
        if self.read() == volume {
            return Ok(());
        }
        let Some(volume) = volume else { return fs::remove_file(&self.0) };
        let dir = self.0.parent().expect("it is in the state directory");
        private::create_private_dir(dir)?;
        let mut file = private::open(&self.0, true)?;
        writeln!(file, "{volume:016x}")?;
        file.sync_all()?;
        File::open(dir)?.sync_all()
    }
}
