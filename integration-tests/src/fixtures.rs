//! What the first release stored. `fixtures/README.md` describes it.

use std::path::PathBuf;
use tensortier_client::Client;

pub fn path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures", name].iter().collect()
}

async fn assert_value(client: &Client, key: &str, version: Option<u32>) {
    let found = client.get(key).await.unwrap().map(|value| String::from_utf8(value.bytes).unwrap());
    assert_eq!(found, version.map(|version| format!("{key} v{version} ").repeat(100)));
}

/// Asserts that the client finds the fixtures' retained values, and none that they had removed.
pub async fn assert_retained_is_whole(client: &Client) {
    for number in 0..24 {
        let version = (number < 20).then_some(if number < 4 { 2 } else { 1 });
        assert_value(client, &format!("k{number}"), version).await;
    }
}

/// Asserts that the client finds the fixtures' cache entries.
pub async fn assert_cache_is_whole(client: &Client) {
    for number in 0..6 {
        assert_value(client, &format!("c{number}"), Some(1)).await;
    }
}
