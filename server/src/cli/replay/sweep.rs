//! Simulates the hit ratio at several capacities. It runs the node's own index and eviction code,
//! with empty values and no network.

use super::optimum::Optimum;
use crate::cli::progress::Steps;
use crate::trace::BlockId;
use std::fmt;
use tensortier_common::ByteSize;
use tensortier_storage::{CacheModel, Policy};

#[derive(serde::Serialize)]
pub struct Sweep {
    requests: usize,
    blocks: usize,
    distinct_blocks: usize,
    pub nodes: u32,
    pub rows: Vec<Row>,
}

/// The hit ratio of each policy at one capacity.
#[derive(serde::Serialize)]
pub struct Row {
    pub capacity_blocks: u32,
    capacity_bytes: Option<u64>,
    pub lru: f64,
    pub adaptive: f64,
    pub optimum: f64,
}

impl Sweep {
    /// Each capacity is divided among `nodes`, and must be at least that number. If `capacities` is
    /// empty, round numbers are chosen.
    pub fn run(
        requests: &[Vec<BlockId>],
        mut capacities: Vec<u32>,
        nodes: u32,
        block_size: Option<ByteSize>,
    ) -> Self {
        let optimum = Optimum::of(requests);
        let blocks = requests.iter().map(Vec::len).sum();
        if capacities.is_empty() {
            capacities = round_capacities(optimum.distinct() as u32, nodes);
        }
        capacities.sort_unstable();
        capacities.dedup();
        let progress = Steps::new(capacities.len());
        let ratio = |hits| hits as f64 / blocks as f64;
        let row = |capacity: u32| {
            let [lru, adaptive] = [Policy::Lru, Policy::Adaptive]
                .map(|policy| ratio(count_hits(requests, policy, capacity, nodes)));
            progress.advance(|| "capacities".into());
            Row {
                capacity_blocks: capacity,
                capacity_bytes: block_size.map(|size| size.0.saturating_mul(capacity.into())),
                lru,
                adaptive,
                optimum: ratio(optimum.hits(capacity as usize)),
            }
        };
        let rows = capacities.into_iter().map(row).collect();
        Self { requests: requests.len(), blocks, distinct_blocks: optimum.distinct(), nodes, rows }
    }
}

/// Returns up to seven capacities from the series 1, 2, 5, 10, 20 and so on. The last is the first
/// that holds all `distinct` blocks.
fn round_capacities(distinct: u32, least: u32) -> Vec<u32> {
    let series = (0..=9).flat_map(|decade| [1, 2, 5].map(|step| step * 10u64.pow(decade)));
    let series = series.filter_map(|capacity| u32::try_from(capacity).ok());
    let series: Vec<u32> = series.filter(|&capacity| capacity >= least).collect();
    let end = series.len().min(series.partition_point(|&capacity| capacity < distinct) + 1);
    series[end.saturating_sub(7)..end].to_vec()
}

/// The requests go to the nodes in turn.
fn count_hits(requests: &[Vec<BlockId>], policy: Policy, capacity: u32, nodes: u32) -> usize {
    let mut cache = CacheModel::new(policy, capacity, nodes);
    let serve = |(number, blocks): (usize, &Vec<BlockId>)| {
        cache.serve(&Vec::from_iter(blocks.iter().map(AsRef::as_ref)), number)
    };
    requests.iter().enumerate().map(serve).sum()
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requests, blocks, distinct_blocks, nodes, rows } = self;
        write!(f, "{requests} requests name {blocks} blocks, {distinct_blocks} of them distinct")?;
        if *nodes > 1 {
            write!(f, ", on {nodes} nodes")?;
        }
        let sized = rows.iter().any(|row| row.capacity_bytes.is_some());
        let (size, width) = if sized { ("size", 12) } else { ("", 0) };
        writeln!(f, "\n    blocks{size:>width$}      lru  adaptive  over lru   optimum")?;
        for Row { capacity_blocks, capacity_bytes, lru, adaptive, optimum } in rows {
            let size = capacity_bytes.map_or(String::new(), |bytes| ByteSize(bytes).to_string());
            let gain = if *lru > 0.0 { format!("{:.2}x", adaptive / lru) } else { "-".into() };
            let [lru, adaptive, optimum] = [lru, adaptive, optimum].map(|ratio| 100.0 * ratio);
            writeln!(
                f,
                "{capacity_blocks:10}{size:>width$}{lru:8.2}%{adaptive:9.2}%{gain:>10}{optimum:9.2}%"
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_capacities_up_to_one_that_holds_everything() {
        let usual = [2000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000];
        assert_eq!(round_capacities(182_790, 1), usual);
        assert_eq!(round_capacities(5, 1), [1, 2, 5]);
        assert_eq!(round_capacities(1, 3), [5]);
    }
}
