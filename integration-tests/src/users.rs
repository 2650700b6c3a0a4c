//! Programs that run as another user of this host.

use crate::command;
use std::path::Path;
use std::process::Command;

/// The user `nobody`.
pub const STRANGER: u32 = 65534;

/// If not, it says that the test is skipped.
pub fn can_change_user() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        eprintln!("skipped: only root can run a program as another user");
    }
    is_root
}

/// Runs `program`, or else the `tensortier` command, and returns all that it has printed.
pub fn run_as_stranger(program: Option<&str>, args: &[&str]) -> Result<String, String> {
    let own = command();
    let own = Path::new(own.get_program());
    let mut setpriv = Command::new("setpriv");
    setpriv.args([format!("--reuid={STRANGER}"), format!("--regid={STRANGER}")]);
    // The stranger may not be allowed through the directories above the command's own.
    setpriv.arg("--clear-groups").current_dir(own.parent().unwrap());
    setpriv.arg(program.map_or(Path::new(".").join(own.file_name().unwrap()), Into::into));
    let output = setpriv.args(args).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(said) } else { Err(said) }
}
