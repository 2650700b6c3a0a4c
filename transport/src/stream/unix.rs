//! The Unix socket of the shared-memory transport. Whoever can open it can map the whole arena.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::net::{UnixListener, UnixStream};

const PREFIX: &str = "tensortier-";
const SUFFIX: &str = ".sock";
/// The longest path that `sockaddr_un` holds.
const MAX_PATH_BYTES: usize = 107;
/// A younger socket may belong to a node that has bound it and does not listen yet.
const STALE_AFTER: Duration = Duration::from_secs(10);

/// The client builds the name itself, so a remote node cannot point it at some other service.
pub fn socket_path(dir: &Path, incarnation: u128) -> PathBuf {
    dir.join(format!("{PREFIX}{incarnation:032x}{SUFFIX}"))
}

/// A listening socket. Dropping it removes its file.
#[derive(Debug)]
pub struct SocketFile {
    pub listener: UnixListener,
    pub dir: PathBuf,
    path: PathBuf,
}

impl SocketFile {
    /// Without `dir`, only this user can connect. With it, so can the socket's group.
    pub async fn bind(dir: Option<&Path>, incarnation: u128) -> io::Result<Self> {
        let dir = match dir {
            Some(dir) => fs::create_dir_all(dir).and_then(|()| dir.canonicalize())?,
            None => private_dir()?,
        };
        remove_stale(&dir).await;
        let path = socket_path(&dir, incarnation);
        let excess = path.as_os_str().len().saturating_sub(MAX_PATH_BYTES);
        if excess > 0 {
            let most = dir.as_os_str().len() - excess;
            return Err(io::Error::other(format!(
                "a socket's directory may have a path of at most {most} bytes"
            )));
        }
        let file = Self { listener: UnixListener::bind(&path)?, dir, path };
        fs::set_permissions(&file.path, Permissions::from_mode(0o660))?;
        Ok(file)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn private_dir() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let dir = PathBuf::from(format!("/tmp/tensortier-{user}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
    let found = fs::symlink_metadata(&dir)?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!(
            "{} is not a private directory of this user",
            dir.display()
        )));
    }
    Ok(dir)
}

/// Removes the sockets of nodes that were killed.
async fn remove_stale(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let ours = entry
            .file_name()
            .to_str()
            .is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX));
        let age = entry.metadata().ok().and_then(|found| found.modified().ok()?.elapsed().ok());
        if ours
            && age > Some(STALE_AFTER)
            && UnixStream::connect(entry.path())
                .await
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

    #[tokio::test]
    async fn a_directory_that_is_too_long_is_refused_with_the_limit() {
        let root = tempfile::tempdir_in("/tmp").unwrap();
        let dir =
            |len: usize| root.path().join("d".repeat(len - root.path().as_os_str().len() - 1));
        SocketFile::bind(Some(&dir(58)), 1).await.unwrap();
        let error = SocketFile::bind(Some(&dir(59)), 1).await.unwrap_err();
        assert!(error.to_string().contains("at most 58 bytes"), "{error}");
    }

    #[tokio::test]
    async fn removes_only_the_sockets_of_dead_nodes() {
        let dir = tempfile::tempdir().unwrap();
        let live = SocketFile::bind(Some(dir.path()), 1).await.unwrap();
        let dead = socket_path(dir.path(), 2);
        let foreign = dir.path().join("other.sock");
        for path in [&dead, &foreign] {
            UnixListener::bind(path).unwrap();
        }
        let long_ago =
            Timestamps { last_access: Timespec::default(), last_modification: Timespec::default() };
        for path in [&live.path, &dead, &foreign] {
            rustix::fs::utimensat(CWD, path, &long_ago, AtFlags::empty()).unwrap();
        }
        let own = SocketFile::bind(Some(dir.path()), 3).await.unwrap().path.clone();
        assert_eq!(
            [&live.path, &dead, &foreign, &own].map(|path| path.exists()),
            [true, false, true, false]
        );
    }
}
