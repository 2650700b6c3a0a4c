//! Where values lie in an arena that is divided between two NUMA nodes.

use super::*;
use tensortier_common::gpu::Locality;
use tensortier_platform::topology::Zone;

const ZONE_PAGES: u64 = 640;

fn two_zones() -> Fixture {
    let bytes = (ZONE_PAGES * PAGE) as usize;
    let zones = [(0, 0..bytes), (1, bytes..2 * bytes)];
    let zones = zones.map(|(numa_node, bytes)| Zone { numa_node, bytes });
    let store = Store::new(Pool::in_simulated_zones(&zones), 10_000);
    Fixture { store, ..Fixture::new(PAGE, 1) }
}

/// Puts one page for a client on this NUMA node, and returns whether it lies there.
fn put_from(fixture: &mut Fixture, numa_node: u16, key: &str) -> bool {
    let mut guard = fixture.guard();
    guard.set_locality(Locality { numa_node: Some(numa_node), ..Locality::default() });
    let block = reserved(guard.admit(key.as_bytes(), PAGE).unwrap());
    let zone = block.shared_extents().next().unwrap().offset / PAGE / ZONE_PAGES;
    let value = Value { block, layout: Layout::default(), checksum: 0 };
    assert_eq!(guard.commit(key.as_bytes(), value, WriteOptions::default()), Ok(Status::Ok));
    zone == u64::from(numa_node)
}

#[test]
fn a_full_cache_still_serves_clients_on_both_nodes_from_their_own() {
    let mut fixture = two_zones();
    // The clients take turns of seven and of five puts, so a victim is often on the other node.
    let numa_node = |at: usize| u16::from(at % 12 >= 7) ^ u16::from(at % 24 >= 12);
    let near = (0..10_000).filter(|&at| put_from(&mut fixture, numa_node(at), &at.to_string()));
    assert!(near.count() > 9_900);
    assert!(fixture.keys().len() as u64 >= 2 * ZONE_PAGES * 63 / 64);
}

#[test]
fn clients_on_one_node_get_the_memory_of_both() {
    let mut fixture = two_zones();
    (0..3000).for_each(|at| _ = put_from(&mut fixture, 1, &at.to_string()));
    assert!(fixture.keys().len() as u64 >= 2 * ZONE_PAGES * 63 / 64);

    let mut fixture = Fixture { namespace: RETAINED, ..two_zones() };
    let mut unzoned =
        Fixture { namespace: RETAINED, ..Fixture::new(2 * ZONE_PAGES * PAGE, 10_000) };
    let stored = |it: &mut Fixture| {
        (0..).take_while(|at| it.put(&at.to_string(), PAGE) == Status::Ok).count()
    };
    assert_eq!(stored(&mut fixture), stored(&mut unzoned));
}
