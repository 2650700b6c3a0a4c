//! Which disk each path had, recorded away from the disks.
//!
//! A path whose disk is not mounted looks just like a new one. If it is the node's only path, nothing
//! but this record tells them apart.

use super::private;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The name of every record begins with this.
pub const PREFIX: &str = "path-";

/// The file that names the volume of one path, for as long as the node has a retained namespace.
#[derive(Debug)]
pub struct PathRecord(PathBuf);

impl PathRecord {
    pub fn new(state_dir: &Path, path: &Path) -> io::Result<Self> {
        // Without this, a trailing slash would make it another path.
        let path: PathBuf = std::path::absolute(path)?.components().collect();
        let digest = ring::digest::digest(&ring::digest::SHA256, path.as_os_str().as_bytes());
        let name = u128::from_be_bytes(*digest.as_ref().first_chunk().expect("it has 32 bytes"));
        Ok(Self(state_dir.join(format!("{PREFIX}{name:032x}"))))
    }

    pub fn read(&self) -> Option<u64> {
        u64::from_str_radix(fs::read_to_string(&self.0).ok()?.trim(), 16).ok()
    }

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
