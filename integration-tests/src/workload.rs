//! Concurrent puts, overwrites, removals and gets, whose history Porcupine checks.

use crate::{content, eventually, keys, version_in};
use porcupine_rs::Operation;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tensortier_client::{Batch, Client, Error, PutOptions, Status, Value};
use tensortier_cluster::history::{Access, Register};
use tokio::task::JoinHandle;

const KEYS: usize = 24;

#[derive(Default)]
struct Shared {
    /// Orders the starts and ends of all calls. A put also takes its version from it.
    clock: AtomicI64,
    stop: AtomicBool,
    histories: Mutex<[Vec<Operation<Register>>; KEYS]>,
}

/// Clients that make random calls on a few keys in the background, until [`Workload::finish`].
pub struct Workload {
    shared: Arc<Shared>,
    /// Each task returns how many keys have failed in its calls.
    clients: Vec<JoinHandle<usize>>,
}

fn logged<T>(batch: Result<Batch<T>, Error>) -> Batch<T> {
    let batch = batch.unwrap();
    batch.failure().inspect(|failure| eprintln!("{failure}"));
    batch
}

async fn work(client: Client, seed: u64, shared: Arc<Shared>) -> usize {
    let mut rng = fastrand::Rng::with_seed(seed);
    let all = keys("history", KEYS);
    let mut failures = 0;
    loop {
        let is_last_call = shared.stop.load(SeqCst);
        let picked = rng.choose_multiple(0..KEYS, if is_last_call { KEYS } else { 3 });
        let keys: Vec<&str> = picked.iter().map(|&at| all[at].as_str()).collect();
        let call_time = shared.clock.fetch_add(1, SeqCst);
        let outcomes: Vec<(Access, Option<Status>)> = match if is_last_call {
            0
        } else {
            rng.u8(..5)
        } {
            0 | 1 => {
                let results =
                    logged(client.batch_get(&keys).await).into_results().into_iter().zip(&keys);
                let read =
                    |(result, key): (Result<Option<tensortier_client::Fetched>, Status>, &&str)| {
                        match result {
                            Ok(value) => (
                                Access::Read(value.map(|value| version_in(key, &value.bytes))),
                                None,
                            ),
                            Err(_) => (Access::Read(None), Some(Status::Unavailable)),
                        }
                    };
                results.map(read).collect()
            }
            2 => logged(client.batch_remove(&keys).await)
                .results()
                .iter()
                .map(|result| (Access::Write(None), result.err()))
                .collect(),
            _ => {
                let contents: Vec<_> = keys
                    .iter()
                    .map(|key| content(key, call_time as u32, rng.usize(4..40_000)))
                    .collect();
                let values: Vec<_> = contents.iter().map(Value::new).collect();
                let batch = logged(client.batch_put(&keys, &values, PutOptions::default()).await);
                batch
                    .results()
                    .iter()
                    .map(|result| (Access::Write(Some(call_time as u32)), result.err()))
                    .collect()
            }
        };
        let returned = shared.clock.fetch_add(1, SeqCst);
        for (at, (op, failure)) in picked.into_iter().zip(outcomes) {
            failures += usize::from(failure.is_some());
            // A write that has timed out may take effect at any later time. One that has failed in
            // any other way has had no effect.
            let return_time = match failure {
                None => returned,
                Some(Status::Timeout) => i64::MAX,
                Some(_) => continue,
            };
            shared.histories.lock().unwrap()[at].push(Operation {
                client_id: None,
                call_time,
                return_time,
                op,
                metadata: None,
            });
        }
        if is_last_call {
            return failures;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

impl Workload {
    pub fn start(clients: Vec<Client>) -> Self {
        let shared = Arc::new(Shared::default());
        let spawn = |(client, seed)| {
            tensortier_transport::background().spawn(work(client, seed, shared.clone()))
        };
        Self { clients: clients.into_iter().zip(0..).map(spawn).collect(), shared }
    }

    /// Waits until the clients have made some more calls.
    pub async fn advance(&self) {
        let goal = self.shared.clock.load(SeqCst) + 100;
        eventually("the workload has moved on", async || self.shared.clock.load(SeqCst) > goal)
            .await;
    }

    /// Reads every key once more, asserts that the history is linearizable, and returns how many
    /// keys have failed in all calls.
    pub async fn finish(self) -> usize {
        self.advance().await;
        self.shared.stop.store(true, SeqCst);
        let failures = futures_util::future::join_all(self.clients)
            .await
            .into_iter()
            .map(Result::unwrap)
            .sum();
        for history in self.shared.histories.lock().unwrap().iter() {
            assert!(porcupine_rs::check_operations(history), "not linearizable: {history:#?}");
        }
        failures
    }
}
