//! Copies of data directories.

use std::path::Path;

/// Replaces `to` with a copy of `from`.
pub fn copy_dir(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    assert!(
        std::process::Command::new("cp").arg("-r").args([from, to]).status().unwrap().success()
    );
}
