//! Who may read the node's files.

use crate::file_tier::{OK, tiered};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use tensortier_client::*;
use tensortier_integration_tests::*;

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

/// Asserts that only the owner can access `path` and all below it. Returns how many files that is.
fn assert_private(path: &Path) -> usize {
    assert_eq!(mode(path), if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    let Ok(entries) = fs::read_dir(path) else { return 1 };
    entries.map(|entry| assert_private(&entry.unwrap().path())).sum()
}

fn open_to_all(path: &Path) {
    assert!(Command::new("chmod").args(["-R", "a+rX"]).arg(path).status().unwrap().success());
}

#[tokio::test]
async fn files_are_private_whatever_the_umask_and_older_ones_become_so() {
    let mut node = Node::with_dram(MIB).await;
    node.configure(&tiered("1M", "1M").replace("'a'", "'new/a'"));
    node.respawn_with(|command| {
        let mut shell = Command::new("sh");
        shell.args(["-c", "umask 0; exec \"$@\"", "sh"]);
        shell.arg(command.get_program()).args(command.get_args());
        shell.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        *command = shell;
    });
    node.until_logged("ready").await;
    assert_eq!(store_durably(&node.retained(Transport::Shm).await, &["k"], 1, 100).await, [OK]);
    // A running node replaces its manifests, so a file could vanish while it is looked at.
    node.kill();
    assert!(assert_private(&node.path("new")) >= 5);
    assert_eq!(assert_private(&node.path("state")), 1);

    let own = [node.path("new/a"), node.path("state/tensortier")];
    own.iter().for_each(|dir| open_to_all(dir));
    node.restart().await;
    assert_holds(&node.retained(Transport::Shm).await, &["k"], 1).await;
    node.kill();
    own.iter().for_each(|dir| _ = assert_private(dir));

    // A directory that others use too keeps its mode, and so do their files.
    fs::write(node.path("new/a/notes"), "").unwrap();
    open_to_all(&node.path("new/a"));
    node.restart().await;
    node.kill();
    assert_eq!([mode(&node.path("new/a")), mode(&node.path("new/a/notes")) & 0o4], [0o755, 0o4]);
    assert_private(&node.path("new/a/tensortier.index"));
    assert_private(&node.path("new/a/tensortier.data"));
}
