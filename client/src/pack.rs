//! Packs the keys of a batch into requests, within limits on each request's bytes and keys.

use std::collections::VecDeque;
use tensortier_common::limits::{self, LimitError, aligned, check_range};

/// How many of the latest groups a value may join. A small number keeps packing linear in time.
const OPEN_GROUPS: usize = 8;

/// The most payload, and the most keys, that one request may have.
#[derive(Debug, Clone, Copy)]
pub struct RequestLimits {
    bytes: u64,
    items: usize,
}

impl RequestLimits {
    pub fn new(bytes: u64, items: usize) -> Result<Self, LimitError> {
        check_range("request_bytes", bytes, 1, u64::MAX)?;
        check_range("request_items", items, 1, limits::MAX_REQUEST_KEYS)?;
        Ok(Self { bytes, items })
    }

    pub fn with_bytes_times(self, factor: u64) -> Self {
        Self { bytes: self.bytes.saturating_mul(factor), ..self }
    }

    /// Lowers the limit on keys, if need be, so that a request with keys of this length fits into
    /// one frame of the protocol.
    pub fn for_keys_up_to(self, key_bytes: usize) -> Self {
        // These are upper bounds for the other fields of a request, and of each of its items.
        const FIXED_BYTES: usize = 2048;
        const FIXED_ITEM_BYTES: usize = 20;
        let item_bytes = key_bytes + limits::MAX_LAYOUT_BYTES + FIXED_ITEM_BYTES;
        Self { items: self.items.min((limits::MAX_FRAME_BYTES - FIXED_BYTES) / item_bytes), ..self }
    }
}

/// The values of one request, by their index in the batch.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Group {
    pub indices: Vec<u32>,
    pub bytes: u64,
}

/// Puts each value, given as its index and size, into the first open group that has room. A value
/// over the limit gets a group to itself. With `keep_order`, no value overtakes another.
pub fn pack(
    sizes: impl Iterator<Item = (u32, u64)>,
    limits: RequestLimits,
    keep_order: bool,
) -> Vec<Group> {
    let mut groups: Vec<Group> = Vec::new();
    let mut open: VecDeque<usize> = VecDeque::new();
    let most_open = if keep_order { 1 } else { OPEN_GROUPS };
    for (index, size) in sizes {
        let bytes = aligned(size);
        let fits = |&at: &usize| {
            groups[at].indices.len() < limits.items
                && groups[at].bytes.saturating_add(bytes) <= limits.bytes
        };
        let at = open.iter().copied().find(fits).unwrap_or_else(|| {
            if open.len() == most_open {
                open.pop_front();
            }
            open.push_back(groups.len());
            groups.push(Group::default());
            groups.len() - 1
        });
        groups[at].indices.push(index);
        groups[at].bytes += bytes;
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn indices(sizes: &[u64], bytes: u64, items: usize, keep_order: bool) -> Vec<Vec<u32>> {
        let groups = pack(
            (0..).zip(sizes.iter().copied()),
            RequestLimits::new(bytes, items).unwrap(),
            keep_order,
        );
        groups.into_iter().map(|group| group.indices).collect()
    }

    #[test]
    fn small_values_travel_together_and_oversized_ones_alone() {
        assert_eq!(indices(&[200, 900, 200, 200], 1024, 100, false), [vec![0, 2, 3], vec![1]]);
        assert_eq!(indices(&[200, 900, 200, 200], 1024, 100, true), [vec![0], vec![1], vec![2, 3]]);
        assert_eq!(indices(&[5000, 0, 1], 1024, 100, false), [vec![0], vec![1, 2]]);
        assert_eq!(indices(&[1; 5], 1024, 100, false), [vec![0, 1, 2, 3], vec![4]]);
    }

    #[test]
    fn a_limit_of_zero_is_refused() {
        assert!(RequestLimits::new(0, 1).unwrap_err().to_string().contains("request_bytes"));
        assert!(RequestLimits::new(1, 0).unwrap_err().to_string().contains("request_items"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn every_index_appears_once_within_the_limits(
            sizes in prop::collection::vec(prop_oneof![0..600u64, 0..6000u64], 0..300),
            bytes in 1..5000u64,
            items in 1..20usize,
            keep_order: bool,
        ) {
            let groups = indices(&sizes, bytes, items, keep_order);
            for group in &groups {
                let total: u64 = group.iter().map(|&at| sizes[at as usize].next_multiple_of(256)).sum();
                prop_assert!((1..=items).contains(&group.len()));
                prop_assert!(total <= bytes || group.len() == 1);
            }
            let mut all = groups.concat();
            if !keep_order {
                all.sort();
            }
            prop_assert_eq!(all, (0..sizes.len() as u32).collect::<Vec<_>>());
        }
    }
}
