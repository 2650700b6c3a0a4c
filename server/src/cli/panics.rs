//! Aborts a node's process when any of its threads panics.
//!
//! A panic may leave the index half updated, or end a tier's thread while requests still wait for
//! it. Stopping is safer than serving from that state.
//!
//! There is one exception. sled can panic while it reads a damaged catalog at start. The file tier
//! catches that panic and rebuilds the catalog from the data file, so the process must survive it.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

static IS_STORAGE_OPEN: AtomicBool = AtomicBool::new(false);

/// Installs the panic hook. Call it before any thread starts.
pub fn abort_on_panic() {
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        let is_in_sled = panic.location().is_some_and(|location| is_sled_source(location.file()));
        if !is_in_sled || IS_STORAGE_OPEN.load(Ordering::Relaxed) {
            std::process::abort();
        }
    }));
}

/// Ends the exception for sled. From this call on, every panic aborts.
pub fn mark_storage_open() {
    IS_STORAGE_OPEN.store(true, Ordering::Relaxed);
}

/// Cargo unpacks the crate into `sled-VERSION`, and `cargo vendor` into `sled`.
fn is_sled_source(file: &str) -> bool {
    let has_name = |directory: &Path, is_match: fn(&str) -> bool| {
        directory.file_name().and_then(OsStr::to_str).is_some_and(is_match)
    };
    let sources =
        Path::new(file).ancestors().find(|directory| has_name(directory, |name| name == "src"));
    let package = sources.and_then(Path::parent);
    package.is_some_and(|package| {
        has_name(package, |name| name == "sled" || name.starts_with("sled-"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rustix::process::{Resource, Rlimit, Signal, setrlimit};
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    #[test]
    fn only_the_sources_of_sled_are_exempt() {
        assert!(is_sled_source(
            "/home/a/.cargo/registry/src/index/sled-0.34.7/src/pagecache/mod.rs"
        ));
        assert!(is_sled_source("vendor/sled/src/tree.rs"));
        assert!(!is_sled_source("storage/src/file/catalog.rs"));
        assert!(!is_sled_source("/home/sled/src/tensortier/storage/src/lib.rs"));
    }

    /// The test runs itself again in a child process, which is the one that aborts.
    #[test]
    fn a_panic_on_another_thread_aborts_even_before_the_storage_is_open() {
        const CHILD: &str = "TENSORTIER_TEST_PANICKING_CHILD";
        if std::env::var_os(CHILD).is_some() {
            setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
            abort_on_panic();
            let _ = std::thread::spawn(|| panic!("on purpose")).join();
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("a_panic_on_another_thread_aborts").env(CHILD, "1");
        assert_eq!(child.output().unwrap().status.signal(), Some(Signal::ABORT.as_raw()));
    }
}
