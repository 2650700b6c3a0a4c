#![no_main]

use tensortier_cluster::Rendezvous;
use tensortier_cluster::map::{Change, Map};
use tensortier_common::NodeStats;
use tensortier_common::wire::{self, Hello, Opening, Reply, Request};

/// Routes some keys as a client would, which must work with any map that passed validation.
fn route(map: &Map) {
    let cache_owners = Rendezvous::of(map);
    for hash in [0, 1, u64::MAX / 3, u64::MAX] {
        let owners = [cache_owners.owner(hash), map.primary(map.slot_of(hash))];
        assert!(owners.iter().flatten().all(|node| map.nodes[node].up));
    }
    map.report();
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    if let Ok(stored) = Map::from_stored(body) {
        route(&stored.map);
    }
    if let Ok(change) = Change::from_stored(body) {
        Map::new(1, String::new(), 4, 2).after([change]).iter().for_each(route);
    }
    if let Ok(opening) = wire::decode::<Opening>(body) {
        assert_eq!(wire::decode(&wire::to_bytes(&opening)), Ok(opening.clone()));
    }
    if let Ok(hello) = wire::decode::<Hello>(body) {
        assert!(wire::decode(&wire::to_bytes(&hello)) == Ok(hello.clone()));
        let _ = hello.check();
    }
    if let Ok(request) = wire::decode::<Request>(body) {
        assert_eq!(wire::decode(&wire::to_bytes(&request)), Ok(request.clone()));
        let _ = request.check();
    }
    if let Ok(reply) = wire::decode::<Reply>(body) {
        assert_eq!(wire::decode(&wire::to_bytes(&reply)), Ok(reply.clone()), "{reply:?}");
        match reply {
            Reply::NodeStats(json) => drop(serde_json::from_str::<NodeStats>(&json)),
            Reply::Stats(stats) => {
                stats.iter().flatten().for_each(|stat| drop(stat.layout.shape()))
            }
            _ => {}
        }
    }
});
