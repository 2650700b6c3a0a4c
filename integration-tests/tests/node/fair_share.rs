//! Clients that hold as many pins, views and transfers as they can, and never release them, must
//! leave room for others.

use crate::file_tier::{OK, tiered};
use futures_util::future::join_all;
use tensortier_client::*;
use tensortier_integration_tests::*;

const DRAM: usize = 16 * MIB;
const BLOCK: usize = 128 * KIB;

async fn clients(node: &Node, count: usize) -> Vec<Client> {
    join_all((0..count).map(|_| node.cache(Transport::Shm))).await
}

/// Fills DRAM with the client's own values, and returns their keys with the newest first. Each is a put
/// of its own, so that they are evicted in the order of their age.
async fn fill(client: &Client, name: &str) -> Vec<String> {
    let mut keys = keys(name, DRAM / BLOCK);
    for key in &keys {
        assert_eq!(store(client, &[key], 1, BLOCK).await, [OK]);
    }
    keys.reverse();
    keys
}

async fn count_pinned(client: &Client, keys: &[String]) -> usize {
    let batch = client.batch_pin(keys, 60 * MINUTE).await.unwrap();
    batch.results().iter().filter(|result| result.is_ok()).count()
}

#[tokio::test]
async fn pins_leave_room_for_puts_and_for_the_pins_of_others() {
    let node = Node::with_dram(DRAM).await;
    let clients = clients(&node, 8).await;
    let prompt = fill(&clients[0], "first").await;
    let batch = clients[0].batch_pin(&prompt, 60 * MINUTE).await.unwrap();
    assert_eq!(batch.results(), [[Ok(OK); 64], [Err(Status::Full); 64]].concat());
    assert!(node.log().contains("refused pins"));
    // A value that is pinned already costs nothing more.
    assert_eq!(clients[1].match_prefix(&prompt[..64], Some(MINUTE)).await.unwrap(), 64);

    let own = fill(&clients[2], "second").await;
    assert_eq!(clients[2].match_prefix(&own, Some(60 * MINUTE)).await.unwrap(), 16);
    assert_eq!(node.stats().pinned_bytes as usize, 80 * BLOCK);
    for (number, client) in clients.iter().enumerate().skip(3) {
        count_pinned(client, &fill(client, &format!("{number}-")).await).await;
    }
    assert!(node.stats().pinned_bytes as usize <= DRAM / 3 * 2);
    assert_holds(&clients[0], &prompt[..64], 1).await;
    assert_holds(&clients[2], &own[..16], 1).await;
}

#[tokio::test]
async fn pins_may_exceed_dram_but_leave_room_on_file() {
    let node = Node::start(&tiered("2M", "16M")).await;
    let cache = node.cache(Transport::Shm).await;
    let prompt = keys("k", 120);
    assert_eq!(store_durably(&cache, &prompt, 1, BLOCK).await, [OK; 120]);
    assert!((55..=64).contains(&count_pinned(&cache, &prompt).await));
    let retained = node.retained(Transport::Shm).await;
    assert_eq!(store_durably(&retained, &keys("kept", 40), 1, BLOCK).await, [OK; 40]);
    assert_eq!(store_durably(&cache, &keys("new", 40), 1, BLOCK).await, [OK; 40]);
    assert_holds(&cache, &prompt[..55], 1).await;
}

#[tokio::test]
async fn views_past_the_cap_are_copies() {
    let node = Node::with_dram(DRAM).await;
    let clients = clients(&node, 6).await;
    let mut views = Vec::new();
    let mut view = async |client: &Client, keys: &[String]| {
        let found = client.batch_view(keys).await.unwrap().check().unwrap();
        for (key, view) in keys.iter().zip(&found) {
            assert!(view.as_ref().is_none_or(|view| version_in(key, view) == 1));
        }
        let in_place = found.iter().flatten().filter(|view| view.is_in_place()).count();
        views.push(found);
        in_place
    };
    let whole = keys("whole", 1);
    store(&clients[0], &whole, 1, DRAM).await;
    assert_eq!(view(&clients[0], &whole).await, 0);
    let first = fill(&clients[0], "first").await;
    assert_eq!(view(&clients[0], &first).await, 32);
    assert_eq!(view(&clients[1], &first[..32]).await, 32, "they hold the same pages");

    let mut in_place = Vec::new();
    for (number, client) in clients.iter().enumerate().skip(2) {
        in_place.push(view(client, &fill(client, &format!("{number}-")).await).await);
    }
    assert_eq!(in_place, [8, 2, 0, 0]);
    // Pins and views together leave room as well.
    for (number, client) in clients.iter().enumerate() {
        count_pinned(client, &fill(client, &format!("pinned {number}-")).await).await;
    }
    assert_eq!(store(&clients[0], &["large"], 1, DRAM / 5).await, [OK]);
}

#[tokio::test]
async fn stalled_transfers_leave_room_for_others() {
    let node = Node::with_dram(DRAM).await;
    let other = node.cache(Transport::Shm).await;
    let stalling = clients(&node, 10).await;
    let bytes = vec![0; BLOCK];
    let values = vec![Value::new(&bytes); 1000];
    let batches: Vec<_> = (0..10).map(|number| keys(&format!("{number}-"), values.len())).collect();
    let mut stalled = Vec::new();
    for (client, keys) in stalling.iter().zip(&batches) {
        let before = node.stats().in_flight_bytes;
        let put = client.batch_put(keys, &values, PutOptions::default());
        stalled.push(start_until(put, &other, |stats| stats.in_flight_bytes > before).await);
    }
    assert!(node.stats().in_flight_bytes as usize <= DRAM / 6 + 10 * BLOCK);
    let newest = fill(&other, "other").await;
    assert_holds(&other, &newest[..64], 1).await;
}
