//! Programs that run as another user of this host.

use crate::{CommandError, command};
use std::path::Path;
use std::process::Command;

/// The user `nobody`.
pub const OTHER_UID: u32 = 65534;

/// Whether this process may run programs as another user. If not, it prints that the test is
/// skipped.
pub fn can_change_user() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        eprintln!("skipped: only root can run a program as another user");
    }
    is_root
}

/// Runs `program`, or else the `tensortier` command, as [`OTHER_UID`]. The result and the error both
/// have its standard output followed by its standard error.
pub fn run_as_other_user(program: Option<&str>, args: &[&str]) -> Result<String, CommandError> {
    let own = command();
    let own = Path::new(own.get_program());
    let mut setpriv = Command::new("setpriv");
    setpriv.args([format!("--reuid={OTHER_UID}"), format!("--regid={OTHER_UID}")]);
    // That user may have no access to the directories above the command's own.
    setpriv.arg("--clear-groups").current_dir(own.parent().unwrap());
    setpriv.arg(program.map_or(Path::new(".").join(own.file_name().unwrap()), Into::into));
    let output = setpriv.args(args).output().unwrap();
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() {
        Ok(said)
    } else {
        Err(CommandError::Failed { status: output.status, output: said })
    }
}
