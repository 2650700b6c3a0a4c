//! Measures placement on 1,000 nodes: the balance of keys and slots, the keys that a join moves,
//! the map's size, and the time to route a batch.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::Instant;
use tensortier_cluster::Rendezvous;
use tensortier_cluster::map::{Map, Member, SLOTS, SurvivingData};
use tensortier_common::cluster::{NodeNumber, key_hash};

const NODES: u16 = 1000;
const KEYS: u32 = 5_000_000;

fn member(number: u16, weight: u64) -> Member {
    let address = format!("10.0.{}.{}:7400", number / 250, number % 250);
    let id = format!("tensortier-{number}");
    let peer_address = address.clone();
    Member {
        id,
        address,
        peer_address,
        weight,
        max_value_bytes: weight,
        incarnation: u128::MAX,
        disks: vec![u64::MAX],
        ..Member::default()
    }
}

/// The lowest and the highest load of any node, relative to its fair share by weight.
fn spread(map: &Map, owners: impl Iterator<Item = NodeNumber>) -> String {
    let mut counts: BTreeMap<_, _> = map.nodes.keys().map(|&node| (node, 0.0)).collect();
    for node in owners {
        *counts.get_mut(&node).unwrap() += 1.0;
    }
    let per_weight = counts.values().sum::<f64>()
        / map.nodes.values().map(|node| node.weight as f64).sum::<f64>();
    let loads =
        counts.iter().map(|(node, count)| count / per_weight / map.nodes[node].weight as f64);
    format!("{:.2} to {:.2}", loads.clone().fold(f64::MAX, f64::min), loads.fold(0.0, f64::max))
}

fn join(map: &mut Map, member: Member) {
    let before = map.clone();
    map.epoch += 1;
    map.join(member, SurvivingData::Empty);
    map.reconcile(&before);
}

fn main() {
    let keys: Vec<_> = (0..KEYS).map(|key| format!("{key:064x}")).collect();
    for (label, sizes) in [("equal", 1), ("1 to 4", 4)] {
        let mut map = Map::new(1, "simulated".into(), SLOTS, 2);
        for number in 0..NODES {
            join(&mut map, member(number, u64::from(1 + number % sizes) << 36));
        }
        let hashing = Rendezvous::of(&map);
        let route = |hashing: &Rendezvous, keys: &[String]| -> Vec<_> {
            keys.iter()
                .map(|key| hashing.owner(key_hash("default", key.as_bytes())).unwrap())
                .collect()
        };
        let time = |batch| {
            let start = Instant::now();
            black_box(route(&hashing, batch));
            start.elapsed()
        };
        let mut times: Vec<_> = keys.chunks(1000).take(1001).map(time).collect();
        times.sort();
        let before = route(&hashing, &keys);
        println!("capacities {label}:");
        println!(
            "  directory keys of a node, over its share: {}",
            spread(&map, before.iter().copied())
        );
        println!(
            "  slots of a node, over its share: {}",
            spread(&map, map.slots.iter().flat_map(|slot| &slot.targets).copied())
        );
        println!(
            "  primaries of a node, over its share: {}",
            spread(&map, map.slots.iter().filter_map(|slot| slot.primary))
        );
        println!("  map: {} KiB", map.to_bytes().len() >> 10);
        println!("  routing 1,000 keys, median: {:.2?}", times[times.len() / 2]);
        join(&mut map, member(NODES, 1 << 36));
        let moved = before
            .iter()
            .zip(route(&Rendezvous::of(&map), &keys))
            .filter(|(before, after)| *before != after)
            .count();
        println!("  keys moved by a join: {:.3}%", 100.0 * moved as f64 / f64::from(KEYS));
    }
}
