//! Weighted rendezvous hashing, which gives each cache key its owner. `docs/cluster.md` defines it,
//! and it may never change.

use crate::map::{Drain, Map};
use tensortier_common::cluster::NodeNumber;
use xxhash_rust::xxh3::xxh3_64;

/// The nodes that cache keys may go to.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rendezvous {
    /// Apart from the rest, since every key passes over all of them.
    seeds: Vec<u64>,
    nodes: Vec<(NodeNumber, f64)>,
    heaviest: f64,
    total: f64,
}

const RANGE: f64 = u64::MAX as f64;

impl Rendezvous {
    /// Draining nodes count only if there are no others.
    pub fn of(map: &Map) -> Self {
        let reachable = map.nodes.iter().filter(|(_, member)| member.is_reachable());
        let all_draining = reachable.clone().all(|(_, member)| member.drain != Drain::No);
        let usable = reachable.filter(|(_, member)| all_draining || member.drain == Drain::No);
        Self::new(usable.map(|(&number, member)| (number, member.id.as_str(), member.weight)))
    }

    /// From each node's number, id and weight.
    pub fn new<'a>(members: impl Iterator<Item = (NodeNumber, &'a str, u64)>) -> Self {
        let describe = |(number, id, weight): (_, &str, u64)| {
            (xxh3_64(id.as_bytes()) | 1, (number, weight.max(1) as f64))
        };
        let (seeds, nodes): (_, Vec<_>) = members.map(describe).unzip();
        let weights = nodes.iter().map(|&(_, weight)| weight);
        Self { seeds, heaviest: weights.clone().fold(0.0, f64::max), total: weights.sum(), nodes }
    }

    /// A cache key's owner: the node with the lowest score.
    pub fn owner(&self, key_hash: u64) -> Option<NodeNumber> {
        // Scores come at a rate of the total weight, so 98 times in 100 one is below this.
        let likely = 4.0 / self.total;
        self.lowest_below(key_hash, likely).or_else(|| self.lowest_below(key_hash, f64::INFINITY))
    }

    fn lowest_below(&self, hash: u64, mut ceiling: f64) -> Option<NodeNumber> {
        // A score is at least its draw over its weight, so few need the logarithm.
        let mut best = None;
        let bound = (ceiling * self.heaviest * RANGE * 1.001) as u64;
        let mut score = |at: usize| {
            let (node, weight) = self.nodes[at];
            let draw = hash.wrapping_mul(self.seeds[at]) as f64 / RANGE;
            let score = if draw > ceiling * weight * 1.001 {
                ceiling
            } else {
                -libm::log1p(-draw) / weight
            };
            if score < ceiling {
                best = Some(node);
                ceiling = score;
            }
        };
        let (groups, rest) = self.seeds.as_chunks::<8>();
        for (group, seeds) in groups.iter().enumerate() {
            for (at, seed) in seeds.iter().enumerate() {
                if hash.wrapping_mul(*seed) <= bound {
                    std::hint::cold_path();
                    score(8 * group + at);
                }
            }
        }
        (self.seeds.len() - rest.len()..self.seeds.len()).for_each(score);
        best
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::cluster::key_hash;

    fn weighted(weights: &[u64]) -> Rendezvous {
        let ids: Vec<_> = (0..weights.len()).map(|number| format!("node-{number}")).collect();
        Rendezvous::new(
            (0..)
                .zip(&ids)
                .zip(weights)
                .map(|((number, id), &weight)| (number, id.as_str(), weight)),
        )
    }

    fn owners(weighted: &Rendezvous, keys: u32) -> Vec<NodeNumber> {
        (0..keys)
            .map(|key| weighted.owner(key_hash("default", key.to_string().as_bytes())).unwrap())
            .collect()
    }

    /// These come from a plain Python rendering of the definition, on the `xxhash` package.
    #[test]
    fn golden_vectors() {
        assert_eq!(key_hash("default", b"key"), 0x7c32_92d3_457a_f19c);
        assert_eq!(
            owners(&weighted(&[1, 2, 3, 4, 5]), 24),
            [4, 3, 4, 2, 2, 4, 1, 4, 4, 3, 4, 3, 3, 4, 4, 2, 2, 2, 3, 0, 2, 4, 3, 3]
        );
    }

    #[test]
    fn load_follows_weight_and_a_join_moves_keys_only_to_the_newcomer() {
        let before = owners(&weighted(&[1, 1, 2]), 40_000);
        let after = owners(&weighted(&[1, 1, 2, 4]), 40_000);
        for (node, share) in (0..).zip([5000, 5000, 10_000, 20_000]) {
            assert!(
                after.iter().filter(|owner| **owner == node).count().abs_diff(share) < share / 20
            );
        }
        assert!(before.iter().zip(&after).all(|(before, after)| before == after || *after == 3));
    }
}
