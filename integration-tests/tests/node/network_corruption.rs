//! Bytes that are changed in transit, with default settings at both ends.

use memchr::memmem::find;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tensortier_client::NamespaceKind::{Cache, Retained};
use tensortier_client::*;
use tensortier_integration_tests::*;

/// Lets `offset` bytes pass, and flips one bit of the next. The returned flag says whether that has
/// happened.
fn flip_once(relay: &Relay, direction: Direction, mut offset: usize) -> Arc<AtomicBool> {
    let flipped = Arc::new(AtomicBool::new(false));
    let flag = flipped.clone();
    let bit = 1 << (offset % 8);
    relay.tamper(direction, move |bytes| match bytes.get_mut(offset) {
        Some(byte) if !flag.swap(true, Ordering::Relaxed) => *byte ^= bit,
        _ => offset = offset.saturating_sub(bytes.len()),
    });
    flipped
}

/// It tries every byte of a small call, including those of its keys, sizes and statuses.
#[tokio::test]
async fn a_flipped_bit_anywhere_in_a_call_changes_no_result() {
    let node = Node::with_dram(16 * MIB).await;
    let relay = Relay::to(node.address).await;
    let client = relay.connect(options(Transport::Tcp, Retained)).await;
    let direct = node.retained(Transport::Shm).await;
    // These keys differ in one bit, so a flip could turn one into the other.
    let names = ["k0", "k1"];
    let mut version = 0;
    for direction in [Direction::ToNode, Direction::ToClient] {
        for (len, step) in [(40, 1), (MIB, 400_009)] {
            for offset in (0..).step_by(step) {
                // This opens a stream, so that the flipped byte is in the calls and not in a
                // handshake.
                client.batch_exists(&names).await.unwrap().check().unwrap();
                version += 1;
                let flipped = flip_once(&relay, direction, offset);
                assert_eq!(store(&client, &names, version, len).await, [Status::Ok; 2]);
                assert_holds(&client, &names, version).await;
                relay.tamper(direction, |_| {});
                assert_holds(&direct, &names, version).await;
                if !flipped.load(Ordering::Relaxed) {
                    assert!(offset > 2 * len, "only {offset} bytes have passed");
                    break;
                }
            }
        }
    }
    assert_eq!(direct.list_keys("").await.unwrap().len(), 2);
}

#[tokio::test]
async fn a_value_that_is_always_damaged_is_neither_stored_nor_returned() {
    let node = Node::with_dram(4 * MIB).await;
    let relay = Relay::to(node.address).await;
    let corrupt =
        |bytes: &mut [u8]| find(bytes, b"poison").into_iter().for_each(|at| bytes[at] ^= 1);
    let keys = ["bad", "good"];
    let values = [Value::new(b"poison"), Value::new(b"fine")];
    for kind in [Cache, Retained] {
        let client = relay.connect(options(Transport::Tcp, kind)).await;
        let put = async || client.batch_put(&keys, &values, PutOptions::default()).await.unwrap();
        relay.tamper(Direction::ToNode, corrupt);
        assert_eq!(put().await.results(), [Err(Status::Corrupt), Ok(Status::Ok)]);
        assert_eq!(client.batch_exists(&keys).await.unwrap().check().unwrap(), [false, true]);

        relay.tamper(Direction::ToNode, |_| {});
        put().await.check().unwrap();
        relay.tamper(Direction::ToClient, corrupt);
        let got = client.batch_get(&keys).await.unwrap().into_results();
        assert!(got[0] == if kind == Cache { Ok(None) } else { Err(Status::Corrupt) });
        assert_eq!(got[1].clone().unwrap().unwrap().bytes, b"fine");
        relay.tamper(Direction::ToClient, |_| {});
        assert_eq!(client.get("bad").await.unwrap().unwrap().bytes, b"poison");
    }
    assert!(node.log().contains("damaged on their way"));

    let client = relay.connect(options(Transport::Tcp, Retained)).await;
    relay.tamper(Direction::ToNode, corrupt);
    let error = client.get("poison").await.unwrap_err().to_string();
    assert!(error.contains("damaged on their way"), "{error}");
}

#[tokio::test]
async fn a_transfer_between_agents_that_is_damaged_fails() {
    let address = free_address();
    let relay = Relay::to(address).await;
    let mut options = agent::Options::default();
    options.transport = Transport::Tcp;
    let near = agent::Agent::new("near", options.clone()).await.unwrap();
    options.listen = address;
    options.advertise = Some(relay.address.to_string());
    let far = agent::Agent::new("far", options).await.unwrap();
    let register = |agent: &agent::Agent| {
        [agent.register(tensortier_client::Memory::new(vec![7; 4 * KIB])).unwrap()]
    };
    let local = register(&near);
    let remote = register(&far);
    near.load(&far.connection_info()).await.unwrap();
    for (way, direction) in [
        (agent::Direction::Write, Direction::ToNode),
        (agent::Direction::Read, Direction::ToClient),
    ] {
        let transfer = agent::Transfer::new(way, agent::Peer::Agent("far"), &local, &remote);
        near.prepare(transfer).unwrap().await.unwrap();
        relay.tamper(direction, |bytes| {
            find(bytes, &[7; 64]).into_iter().for_each(|at| bytes[at + 9] ^= 1)
        });
        assert!(near.prepare(transfer).unwrap().await.is_err());
        relay.tamper(direction, |_| {});
    }
}
