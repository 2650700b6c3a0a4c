//! Keeps a node's files to itself: from other users of the host, whatever the umask, and from other nodes.

use rustix::fs::FlockOperation;
use rustix::io::Errno;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

const DIR_MODE: u32 = 0o700;
pub const FILE_MODE: u32 = 0o600;
const STICKY: u32 = 0o1000;
/// How long a start waits for a lock. A killed node keeps it until its last write has ended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Locks a file, or fails with `WouldBlock` if another node has it. It waits for a dying process, and for
/// `longer` beyond the usual time.
pub fn lock(file: &File, longer: Duration) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match rustix::fs::flock(file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) if start.elapsed() < LOCK_TIMEOUT + longer => {
                std::thread::sleep(Duration::from_millis(5))
            }
            locked => return Ok(locked?),
        }
    }
}

/// Creates a directory and its missing parents, accessible only to this user.
pub fn create_private_dir(dir: &Path) -> io::Result<()> {
    let missing: Vec<_> =
        dir.ancestors().take_while(|dir| !dir.as_os_str().is_empty() && !dir.exists()).collect();
    for dir in missing.into_iter().rev() {
        DirBuilder::new().recursive(true).mode(DIR_MODE).create(dir)?;
        restrict(dir);
    }
    Ok(())
}

/// Opens a file for reading and writing, creates it if it is missing, and makes it private.
pub fn open(path: &Path, truncate: bool) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).truncate(truncate).mode(FILE_MODE);
    let file = options.open(path)?;
    // If the file system refuses this, `restrict_own` has already logged that at the start.
    let _ = file.set_permissions(Permissions::from_mode(FILE_MODE));
    Ok(file)
}

/// Makes a file private, or a directory with all that is in it. It follows no links.
pub fn restrict(path: &Path) {
    let Ok(found) = path.symlink_metadata() else { return };
    let mode = if found.is_dir() { DIR_MODE } else { FILE_MODE };
    if !found.is_symlink()
        && found.permissions().mode() & 0o777 != mode
        && let Err(error) = fs::set_permissions(path, Permissions::from_mode(mode))
    {
        tracing::warn!(?path, "cannot make it private to this user: {error}");
    }
    if found.is_dir() {
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|it| restrict(&it.path()));
    }
}

/// Makes private the entries of `dir` whose names begin with `prefix`. It makes `dir` itself
/// private too, unless that has other entries or is sticky: a shared directory, such as `/tmp` or a
/// home directory, must stay open to its other users.
pub fn restrict_own(dir: &Path, prefix: &str) {
    let Ok(entries) = fs::read_dir(dir) else { return };
    let mut is_shared = dir.metadata().is_ok_and(|it| it.permissions().mode() & STICKY != 0);
    for entry in entries.flatten() {
        if entry.file_name().as_bytes().starts_with(prefix.as_bytes()) {
            restrict(&entry.path());
        } else {
            is_shared = true;
        }
    }
    if !is_shared {
        // This often fails, since a mount point belongs to another user. The files in it are
        // private all the same.
        let _ = fs::set_permissions(dir, Permissions::from_mode(DIR_MODE));
    }
}
