//! The `tensortier` command, built beside the tests so that it is never stale, and clients for
//! them to kill.

use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use std::process::ExitCode;
use tensortier_client::{Client, NamespaceKind, Value};
use tensortier_integration_tests::{LARGE, MINUTE, impatient, start};

fn main() -> ExitCode {
    // In a container, the parent is a helper that does not stay.
    if getppid().is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    }
    let args: Vec<String> = std::env::args_os().map(|arg| arg.to_string_lossy().into()).collect();
    match &args[1..] {
        [role, address, transport, key] if role.starts_with("client-") => {
            client(role, address, transport, key)
        }
        _ => tensortier::main(std::env::args_os()).into(),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn client(role: &str, address: &str, transport: &str, key: &str) -> ! {
    let options = impatient(transport.parse().unwrap(), NamespaceKind::Cache);
    let (client, bytes) = (Client::connect(&[address], options).await.unwrap(), vec![0; LARGE]);
    match role {
        "client-half-put" => {
            let put = client.put(key, Value::new(&bytes));
            std::mem::forget(start(put, &client, |stats| stats.in_flight_bytes > 0).await);
        }
        "client-pin" => drop(client.batch_pin(&[key], 60 * MINUTE).await.unwrap().check().unwrap()),
        _ => panic!("no such role"),
    }
    eprintln!("ready");
    std::future::pending().await
}
