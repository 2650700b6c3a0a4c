//! The program `test-process`, which the tests run as the `tensortier` command. It is built with
//! the tests, so it is never out of date.
//!
//! With the argument `client-half-put`, `client-pin` or `agent`, it is instead a client or an agent
//! for a test to kill. The variables `BLOCK_IO_URING` and `FAIL_DISK_AT` make system calls fail, and
//! `PANIC_AT` makes a thread panic.

use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use tensortier_client::{Client, Memory, NamespaceKind, Transport, Value, agent};
use tensortier_integration_tests::{MIB, MINUTE, SHORT, content, large, options, start_until};

fn main() -> ExitCode {
    // Die with the test. In a container there is no parent to follow.
    if getppid().is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    }
    if std::env::var_os("BLOCK_IO_URING").is_some() {
        fail_system_calls(&[libc::SYS_io_uring_setup], libc::EPERM);
    }
    if let Some(trigger) = std::env::var_os("FAIL_DISK_AT") {
        std::thread::spawn(move || fail_disk_when_file_appears(trigger.as_ref()));
    }
    if let Some(trigger) = std::env::var_os("PANIC_AT") {
        std::thread::spawn(move || {
            wait_for_file(trigger.as_ref());
            panic!("the test has asked for a panic");
        });
    }
    let args: Vec<String> = std::env::args_os().map(|arg| arg.to_string_lossy().into()).collect();
    match &args[1..] {
        [role, address, transport, key] if role.starts_with("client-") => {
            client(role, address, transport, key)
        }
        [role, address, transport, file] if role == "agent" => {
            target_agent(address, transport, file)
        }
        _ => tensortier::main(std::env::args_os()).into(),
    }
}

fn wait_for_file(path: &Path) {
    while !path.exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until `trigger` exists, and then makes every read, write and sync of the `posix` backend
/// fail with EIO.
fn fail_disk_when_file_appears(trigger: &Path) {
    use libc::*;
    wait_for_file(trigger);
    let calls = [SYS_pread64, SYS_preadv, SYS_pwrite64, SYS_pwritev, SYS_fsync, SYS_fdatasync];
    fail_system_calls(&calls, EIO);
    eprintln!("the disk has died");
}

/// Makes these calls fail in all threads, with a seccomp filter as container runtimes use.
#[allow(unsafe_code, reason = "rustix cannot install a seccomp filter")]
fn fail_system_calls(calls: &[libc::c_long], error: libc::c_int) {
    use libc::*;
    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32));
        steps.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | error as u32));
    }
    steps.push(step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW));
    let filter = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the filter, which outlives the call.
    let failed = unsafe {
        c_long::from(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
            | syscall(
                SYS_seccomp,
                SECCOMP_SET_MODE_FILTER,
                SECCOMP_FILTER_FLAG_TSYNC,
                &raw const filter,
            )
    };
    assert_eq!(failed, 0);
}

/// Runs an agent, and writes its connection info and the address of its memory to `file`.
#[tokio::main(flavor = "current_thread")]
async fn target_agent(address: &str, transport: &str, file: &str) -> ! {
    let mut options = agent::Options::default();
    options.listen = address.parse().unwrap();
    options.transport = transport.parse().unwrap();
    let agent = agent::Agent::new("target", options).await.unwrap();
    let range = agent.register(Memory::new(content("k", 1, MIB))).unwrap();
    std::fs::write(file, serde_json::to_vec(&(agent.connection_info(), range.address)).unwrap())
        .unwrap();
    eprintln!("ready");
    std::future::pending().await
}

/// Runs a client that stalls halfway through a put of `key`, or that pins it.
#[tokio::main(flavor = "current_thread")]
async fn client(role: &str, address: &str, transport: &str, key: &str) -> ! {
    let mut options = options(transport.parse().unwrap(), NamespaceKind::Cache);
    // Only QUIC needs the timeout to notice a kill.
    if options.transport == Transport::Quic {
        options.timeout = 2 * SHORT;
    }
    let bytes = vec![0; large(options.transport)];
    let client = Client::connect(&[address], options).await.unwrap();
    match role {
        "client-half-put" => {
            let put = client.put(key, Value::new(&bytes));
            std::mem::forget(start_until(put, &client, |stats| stats.in_flight_bytes > 0).await);
        }
        "client-pin" => drop(client.batch_pin(&[key], 60 * MINUTE).await.unwrap().check().unwrap()),
        _ => panic!("no such role"),
    }
    eprintln!("ready");
    std::future::pending().await
}
