//! Values whose bytes follow from their key and a version number, so that a test can check every
//! byte, and tell which put a value came from.

use tensortier_client::{Client, PutOptions, Status, Tier, Value};
use tensortier_platform::checksum;

/// Random bytes that depend on the key and the version, and begin with the version. The fixture of
/// format 1 holds some, so this function must never change.
pub fn noise(key: &str, version: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let seed = u64::from(checksum::of([key.as_bytes()])) << 32 | u64::from(version);
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.iter_mut().zip(version.to_le_bytes()).for_each(|(byte, digit)| *byte = digit);
    bytes
}

/// Repeated [`noise`], which is quick to make even in unoptimised code.
pub fn content(key: &str, version: u32, len: usize) -> Vec<u8> {
    // A prime, so that a misplaced page shows.
    const PERIOD: usize = 4099;
    let mut bytes = noise(key, version, len.min(PERIOD)).repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// The version that `bytes` are the [`content`] of. Panics unless all of them are, for this key.
pub fn version_in(key: &str, bytes: &[u8]) -> u32 {
    let version = u32::from_le_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == content(key, version, bytes.len()), "{key} has wrong bytes");
    version
}

pub fn keys(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|index| format!("{prefix}{index}")).collect()
}

/// Puts each key's [`content`], and returns each key's status, even if that is a failure.
pub async fn store(
    client: &Client,
    keys: &[impl AsRef<str>],
    version: u32,
    len: usize,
) -> Vec<Status> {
    store_with(client, keys, version, len, PutOptions::default()).await
}

pub async fn store_durably(
    client: &Client,
    keys: &[impl AsRef<str>],
    version: u32,
    len: usize,
) -> Vec<Status> {
    store_with(client, keys, version, len, PutOptions::default().durable()).await
}

pub async fn store_with(
    client: &Client,
    keys: &[impl AsRef<str>],
    version: u32,
    len: usize,
    options: PutOptions,
) -> Vec<Status> {
    let keys: Vec<&str> = keys.iter().map(AsRef::as_ref).collect();
    let contents: Vec<_> = keys.iter().map(|key| content(key, version, len)).collect();
    let values: Vec<_> = contents.iter().map(Value::new).collect();
    let batch = client.batch_put(&keys, &values, options).await.unwrap();
    batch.into_results().into_iter().map(|result| result.unwrap_or_else(|status| status)).collect()
}

/// Each key's version, or `None` for a miss. Panics on a failure or a wrong byte.
pub async fn fetch(client: &Client, keys: &[impl AsRef<str>]) -> Vec<Option<u32>> {
    let keys: Vec<&str> = keys.iter().map(AsRef::as_ref).collect();
    let values = client.batch_get(&keys).await.unwrap().check().unwrap();
    keys.iter().zip(values).map(|(key, value)| Some(version_in(key, &value?.bytes))).collect()
}

/// Asserts that every key has this version.
pub async fn assert_holds(client: &Client, keys: &[impl AsRef<str>], version: u32) {
    assert_eq!(fetch(client, keys).await, vec![Some(version); keys.len()]);
}

/// How many of a prompt's blocks are usable. It reads those, and asserts that they have version 1.
pub async fn usable(client: &Client, prompt: &[String]) -> usize {
    let matched = client.match_prefix(prompt, None).await.unwrap();
    assert_holds(client, &prompt[..matched], 1).await;
    matched
}

/// Does what an engine does with a prompt: it reads the usable blocks, and puts the rest. Returns the
/// number of the former.
pub async fn serve_prompt(client: &Client, prompt: &[String], len: usize) -> usize {
    let matched = usable(client, prompt).await;
    let statuses = store(client, &prompt[matched..], 1, len).await;
    assert!(statuses.iter().all(|status| !status.is_failure()), "{statuses:?}");
    matched
}

/// The ids of the nodes that have each key.
pub async fn holders(client: &Client, keys: &[String]) -> Vec<Vec<String>> {
    let stats = client.batch_stat(keys).await.unwrap().check().unwrap();
    stats.into_iter().map(|stat| stat.map(|stat| stat.nodes).unwrap_or_default()).collect()
}

/// The tier that each key is in, or `None` if it is missing.
pub async fn tiers(client: &Client, keys: &[impl AsRef<str>]) -> Vec<Option<Tier>> {
    let keys: Vec<&str> = keys.iter().map(AsRef::as_ref).collect();
    let stats = client.batch_stat(&keys).await.unwrap().check().unwrap();
    stats.into_iter().map(|stat| Some(stat?.tier)).collect()
}
