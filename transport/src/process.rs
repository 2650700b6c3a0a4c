//! What all the clients and agents of one process share: background threads and a source of ids.

use tensortier_platform::fork::PerProcess;
use tokio::runtime::{Builder, Runtime};

/// The runtime for work that must continue between a client's calls, such as QUIC's timers and the
/// probes of a silent node. A forked child gets its own.
pub fn background() -> &'static Runtime {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new(|| {
        let threads =
            std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_name("tt-client").enable_all();
        builder.build().expect("cannot start the client's threads")
    });
    RUNTIME.get()
}

/// A random 128-bit number, which is unique and cannot be guessed.
pub fn random_id() -> u128 {
    let mut bytes = [0; 16];
    getrandom::getrandom(&mut bytes).expect("the kernel gives no random bytes");
    u128::from_le_bytes(bytes)
}
