//! Weighted rendezvous hashing. `docs/cluster.md` defines it, and it may never change.

use super::{Map, NodeNumber, SlotId};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

pub fn key_hash(namespace: &str, key: &[u8]) -> u64 {
    xxh3_64_with_seed(key, xxh3_64(namespace.as_bytes()))
}

/// The nodes that new data may go to.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ring {
    /// Apart from the rest, since every key passes over all of them.
    seeds: Vec<u64>,
    nodes: Vec<(NodeNumber, f64)>,
    heaviest: f64,
    total: f64,
}

const RANGE: f64 = u64::MAX as f64;

impl Ring {
    /// Draining nodes count only if there are no others.
    pub fn of(map: &Map) -> Self {
        let all_draining = map.nodes.values().all(|member| !member.up || member.draining);
        let usable =
            map.nodes.iter().filter(|(_, member)| member.up && (all_draining || !member.draining));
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
        self.lowest_above(key_hash, f64::NEG_INFINITY).map(|(_, node)| node)
    }

    /// The nodes that should hold a slot, its primary first.
    pub fn targets(&self, slot: SlotId, replicas: u8) -> Vec<NodeNumber> {
        let hash = xxh3_64(&slot.to_le_bytes());
        let first = self.lowest_above(hash, f64::NEG_INFINITY);
        let ranked = std::iter::successors(first, |&(score, _)| self.lowest_above(hash, score));
        ranked.take(replicas.into()).map(|(_, node)| node).collect()
    }

    fn lowest_above(&self, hash: u64, floor: f64) -> Option<(f64, NodeNumber)> {
        // Scores come at a rate of the total weight, so 98 times in 100 one is below this.
        let likely = floor.max(0.0) + 4.0 / self.total;
        self.lowest_between(hash, floor, likely)
            .or_else(|| self.lowest_between(hash, floor, f64::INFINITY))
    }

    fn lowest_between(&self, hash: u64, floor: f64, mut ceiling: f64) -> Option<(f64, NodeNumber)> {
        // A score is at least its draw over its weight, so few need the logarithm.
        let (mut best, bound) = (None, (ceiling * self.heaviest * RANGE * 1.001) as u64);
        let mut score = |at: usize| {
            let ((node, weight), draw) =
                (self.nodes[at], hash.wrapping_mul(self.seeds[at]) as f64 / RANGE);
            let score = if draw > ceiling * weight * 1.001 {
                ceiling
            } else {
                -libm::log1p(-draw) / weight
            };
            if floor < score && score < ceiling {
                (best, ceiling) = (Some((score, node)), score);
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

    fn ring(weights: &[u64]) -> Ring {
        let ids: Vec<_> = (0..weights.len()).map(|number| format!("node-{number}")).collect();
        Ring::new(
            (0..)
                .zip(&ids)
                .zip(weights)
                .map(|((number, id), &weight)| (number, id.as_str(), weight)),
        )
    }

    fn owners(ring: &Ring, keys: u32) -> Vec<NodeNumber> {
        (0..keys)
            .map(|key| ring.owner(key_hash("default", key.to_string().as_bytes())).unwrap())
            .collect()
    }

    /// These come from a plain Python rendering of the definition, on the `xxhash` package.
    #[test]
    fn golden_vectors() {
        assert_eq!(key_hash("default", b"key"), 0x7c32_92d3_457a_f19c);
        assert_eq!(
            owners(&ring(&[1, 2, 3, 4, 5]), 24),
            [4, 3, 4, 2, 2, 4, 1, 4, 4, 3, 4, 3, 3, 4, 4, 2, 2, 2, 3, 0, 2, 4, 3, 3]
        );
        assert_eq!(
            [0, 1, 4095].map(|slot| ring(&[1; 20]).targets(slot, 3)),
            [[6, 12, 17], [18, 0, 6], [9, 12, 13]]
        );
    }

    #[test]
    fn load_follows_weight_and_a_join_moves_keys_only_to_the_newcomer() {
        let (before, after) =
            (owners(&ring(&[1, 1, 2]), 40_000), owners(&ring(&[1, 1, 2, 4]), 40_000));
        for (node, share) in (0..).zip([5000, 5000, 10_000, 20_000]) {
            assert!(
                after.iter().filter(|owner| **owner == node).count().abs_diff(share) < share / 20
            );
        }
        assert!(before.iter().zip(&after).all(|(before, after)| before == after || *after == 3));
    }
}
