//! Placement at 1,000 nodes: balance, movement, the map's size and the time to route a batch.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::time::Instant;
use tensortier_common::cluster::*;
use tensortier_common::wire;

const NODES: u16 = 1000;
const KEYS: u32 = 5_000_000;

fn member(number: u16, weight: u64) -> Member {
    let address = format!("10.0.{}.{}:7400", number / 250, number % 250);
    let (id, peer_address) = (format!("tensortier-{number}"), address.clone());
    Member {
        id,
        address,
        peer_address,
        weight,
        max_value_bytes: weight,
        incarnation: u128::MAX,
        up: true,
        draining: false,
    }
}

/// The least and the most that any node has, relative to its share by weight.
fn spread(map: &Map, owners: impl Iterator<Item = NodeNumber>) -> String {
    let mut counts: BTreeMap<_, _> = map.nodes.keys().map(|&node| (node, 0.0)).collect();
    owners.for_each(|node| *counts.get_mut(&node).unwrap() += 1.0);
    let per_weight = counts.values().sum::<f64>()
        / map.nodes.values().map(|node| node.weight as f64).sum::<f64>();
    let loads =
        counts.iter().map(|(node, count)| count / per_weight / map.nodes[node].weight as f64);
    format!("{:.2} to {:.2}", loads.clone().fold(f64::MAX, f64::min), loads.fold(0.0, f64::max))
}

fn main() {
    let keys: Vec<_> = (0..KEYS).map(|key| format!("{key:064x}")).collect();
    for (label, sizes) in [("equal", 1), ("1 to 4", 4)] {
        let mut map = Map::new(1, "simulated".into(), SLOTS);
        map.nodes = (0..NODES)
            .map(|number| (number, member(number, u64::from(1 + number % sizes) << 36)))
            .collect();
        let ring = Ring::of(&map);
        for id in map.slot_ids() {
            let hold = |node| Holder { node, since: 10_000, standing: Standing::Exact };
            map.slots[usize::from(id)] = Slot {
                term: 10_000,
                chain: ring.targets(id, 2).into_iter().map(hold).collect(),
                lost: false,
            };
        }
        let route = |ring: &Ring, keys: &[String]| -> Vec<_> {
            keys.iter()
                .map(|key| ring.owner(key_hash("default", key.as_bytes())).unwrap())
                .collect()
        };
        let time = |batch| {
            let start = Instant::now();
            black_box(route(&ring, batch));
            start.elapsed()
        };
        let mut times: Vec<_> = keys.chunks(1000).take(1001).map(time).collect();
        times.sort();
        let before = route(&ring, &keys);
        println!("capacities {label}:");
        println!(
            "  cache keys of a node, over its share: {}",
            spread(&map, before.iter().copied())
        );
        println!(
            "  slots of a node, over its share: {}",
            spread(&map, map.slots.iter().flat_map(|slot| &slot.chain).map(|holder| holder.node))
        );
        println!("  map: {} KiB", wire::to_bytes(&map).len() >> 10);
        println!("  routing 1,000 keys, median: {:.2?}", times[times.len() / 2]);
        map.nodes.insert(NODES, member(NODES, 1 << 36));
        let moved = before
            .iter()
            .zip(route(&Ring::of(&map), &keys))
            .filter(|(before, after)| *before != after)
            .count();
        println!("  keys moved by a join: {:.3}%", 100.0 * moved as f64 / f64::from(KEYS));
    }
}
