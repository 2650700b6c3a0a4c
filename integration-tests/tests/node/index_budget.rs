//! Ever more keys under a limit on the node's memory: the index must stay within its budget.

use crate::file_tier::tiered;
use std::ops::Range;
use std::process::Command;
use tensortier_client::*;
use tensortier_integration_tests::*;

const BATCH: usize = 4096;
const LONG_KEY_BYTES: usize = 1000;

fn numbered(numbers: Range<usize>, key_len: usize) -> Vec<String> {
    let padding = "k".repeat(key_len - 8);
    numbers.map(|number| format!("{padding}{number:08}")).collect()
}

/// Starts the node again under one of prlimit's options, and does not wait.
fn respawn_under(node: &mut Node, option: &str, bytes: usize) {
    node.respawn_with(|command| {
        let mut limited = Command::new("prlimit");
        limited.arg(format!("--{option}={bytes}"));
        limited.arg(command.get_program()).args(command.get_args());
        let variables = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        limited.env_clear().envs(variables);
        *command = limited;
    });
}

async fn restart_under(node: &mut Node, option: &str, bytes: usize) {
    respawn_under(node, option, bytes);
    node.until_logged("ready").await;
}

/// A figure of `/proc/PID/status` for an empty node under a limit, where it uses another allocator.
async fn empty_usage(node: &mut Node, label: &str) -> usize {
    restart_under(node, "data", 1 << 40).await;
    node.memory(label)
}

/// Puts keys, each with its last digits as its value, until one is refused. Returns how many are stored.
async fn put_until_full(client: &Client, limit: usize, key_len: usize, durable: bool) -> usize {
    let mut options = PutOptions::default();
    options.durable = durable;
    for first in (0..limit).step_by(BATCH) {
        let keys = numbered(first..limit.min(first + BATCH), key_len);
        let values: Vec<_> =
            keys.iter().map(|key| Value::new(&key.as_bytes()[key_len - 8..])).collect();
        let batch = client.batch_put(&keys, &values, options).await.unwrap();
        if let Some(at) = batch.results().iter().position(Result::is_err) {
            assert_eq!(batch.results()[at], Err(Status::Full));
            return first + at;
        }
    }
    limit
}

async fn assert_has(client: &Client, numbers: Range<usize>, key_len: usize) {
    for first in numbers.clone().step_by(BATCH) {
        let keys = numbered(first..numbers.end.min(first + BATCH), key_len);
        let values = client.batch_get(&keys).await.unwrap().check().unwrap();
        for (key, value) in keys.iter().zip(values) {
            assert_eq!(value.unwrap().bytes, key.as_bytes()[key_len - 8..]);
        }
    }
}

/// Fills the index of a node that runs with prlimit's `option` set to `limit`, and restarts it
/// under the same limit.
async fn fills_and_starts_again(node: &mut Node, option: &str, limit: usize, key_len: usize) {
    restart_under(node, option, limit).await;
    let retained = node.retained(Transport::Shm).await;
    let count = put_until_full(&retained, 1_000_000, key_len, true).await;
    println!("{count} keys of {key_len} bytes fit; VmData is {} MiB", node.memory("VmData") / MIB);
    assert!((10_000..1_000_000).contains(&count), "{count}");
    assert!(node.stats().warnings[0].contains("index has filled its budget"));

    // A cache still works beside the retained keys, and an overwrite needs no room.
    let cache = node.cache(Transport::Shm).await;
    assert_eq!(put_until_full(&cache, count / 2, key_len, false).await, count / 2);
    let last_batch = (count / 2 - 1) / BATCH * BATCH;
    assert_has(&cache, last_batch..(last_batch + 100).min(count / 2), key_len).await;
    assert!(node.stats().counters.evictions > 0);
    assert_eq!(put_until_full(&retained, 100, key_len, true).await, 100);

    for scans in [false, true] {
        node.kill();
        if scans {
            std::fs::remove_dir_all(node.path("a/tensortier.index")).unwrap();
        }
        restart_under(node, option, limit).await;
        println!("started again with a peak of {} MiB", node.memory("VmHWM") / MIB);
        assert_eq!(node.log().contains("scanning"), scans);
        assert_has(&node.retained(Transport::Shm).await, 0..count, key_len).await;
    }
    let retained = node.retained(Transport::Shm).await;
    retained.clear().await.unwrap();
    assert_eq!(put_until_full(&retained, count / 2, key_len, true).await, count / 2);
}

#[tokio::test]
async fn puts_become_full_under_a_memory_limit_and_the_node_starts_again() {
    for (option, usage, key_len) in [("data", "VmData", 8), ("as", "VmSize", LONG_KEY_BYTES)] {
        let mut node = Node::start(&tiered("16M", "256M")).await;
        // What an empty node takes depends on the number of cores.
        let limit = empty_usage(&mut node, usage).await + 100 * MIB;
        fills_and_starts_again(&mut node, option, limit, key_len).await;
    }
}

#[tokio::test]
async fn a_cache_without_files_evicts_for_its_index() {
    let mut node = Node::with_dram(64 * MIB).await;
    let limit = empty_usage(&mut node, "VmData").await + 56 * MIB;
    restart_under(&mut node, "data", limit).await;
    let cache = node.cache(Transport::Shm).await;
    assert_eq!(put_until_full(&cache, 80_000, LONG_KEY_BYTES, false).await, 80_000);
    assert_has(&cache, 75_000..80_000, LONG_KEY_BYTES).await;
}

#[tokio::test]
async fn a_directory_over_the_budget_keeps_its_retained_values_and_evicts_its_cache() {
    const KEYS: usize = 40_000;
    const CACHED: usize = 10_000;
    let mut node = Node::start(&tiered("16M", "256M")).await;
    let empty_data = empty_usage(&mut Node::start(&tiered("16M", "256M")).await, "VmData").await;
    let empty_peak = node.memory("VmHWM");
    let cache = node.cache(Transport::Shm).await;
    assert_eq!(put_until_full(&cache, CACHED, LONG_KEY_BYTES, true).await, CACHED);
    assert_eq!(
        put_until_full(&node.retained(Transport::Shm).await, KEYS, LONG_KEY_BYTES, true).await,
        KEYS
    );
    node.restart().await;
    let peak = node.memory("VmHWM") - empty_peak;
    let per_key = peak / (KEYS + CACHED);
    println!("a start takes {per_key} bytes a key");
    assert!(per_key < LONG_KEY_BYTES / 10 * 17);

    respawn_under(&mut node, "data", empty_data + 40 * MIB);
    assert_eq!(node.exit().await.code(), Some(1));
    assert!(node.log().contains("raise the memory limit"));

    restart_under(&mut node, "data", empty_data + 100 * MIB).await;
    let retained = node.retained(Transport::Shm).await;
    assert_has(&retained, 0..KEYS, LONG_KEY_BYTES).await;
    assert_eq!(store(&retained, &["new"], 1, 8).await, [Status::Full]);
    assert_eq!(node.stats().counters.evictions as usize, CACHED);
}
