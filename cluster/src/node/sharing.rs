//! The rules that divide a namespace's limits among the nodes, by where its bytes are. They are pure
//! functions, and return one share for each node that they are given, in the same order.
//!
//! A cache can evict an excess, so each node may at once use all the room that the others leave. A
//! retained namespace cannot, so no byte of its room is ever given to two nodes.

use bincode::{Decode, Encode};
use tensortier_common::without_replicas;

/// What one node has of a namespace.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct Holding {
    pub bytes: u64,
    /// Whether clients have lately used the namespace at this node.
    pub is_active: bool,
}

/// Caps the largest of some amounts at one common level, which is max-min fairness.
struct Levels {
    /// For each amount in rising order: itself, and the sum of all amounts when capped at it.
    steps: Vec<(u128, u128)>,
}

impl Levels {
    fn new(amounts: impl Iterator<Item = u64>) -> Self {
        let mut amounts: Vec<u128> = amounts.map(u128::from).collect();
        amounts.sort_unstable();
        let mut steps = Vec::with_capacity(amounts.len());
        let mut smaller = 0;
        for (at, &amount) in amounts.iter().enumerate() {
            steps.push((amount, smaller + amount * (amounts.len() - at) as u128));
            smaller += amount;
        }
        Self { steps }
    }

    fn total(&self) -> u64 {
        self.steps.last().map_or(0, |&(_, sum)| sum.try_into().unwrap_or(u64::MAX))
    }

    /// The highest level at which the capped amounts fit `budget`, together with `endless` further
    /// amounts that reach any level. It is `budget` if nothing has to be capped.
    fn level(&self, budget: u64, endless: u128) -> u64 {
        let fits = |&(amount, sum): &(u128, u128)| sum + amount * endless <= budget.into();
        let whole = self.steps.partition_point(fits);
        let (level, sum) = whole.checked_sub(1).map_or((0, 0), |last| self.steps[last]);
        let rising = (self.steps.len() - whole) as u128 + endless;
        let spare = u128::from(budget) - sum - level * endless;
        spare.checked_div(rising).map_or(budget, |rise| (level + rise) as u64)
    }
}

/// The most that each node may hold of a cache.
///
/// While the cache is over its quota, the nodes that have to evict get what they may keep. Idle nodes
/// evict before active ones, and within each group those that hold the most. Every other node gets
/// what it could keep by that rule, if it alone went on writing.
pub fn cache_quotas(quota: u64, holdings: &[Holding]) -> Vec<u64> {
    let group = |is_active| {
        Levels::new(holdings.iter().filter(|it| it.is_active == is_active).map(|it| it.bytes))
    };
    let active = group(true);
    let active_keep = active.level(quota, 0);
    let idle_keep = group(false).level(quota.saturating_sub(active.total()), 0);
    let share = |&Holding { bytes, is_active }: &Holding| match is_active {
        true if bytes > active_keep => active_keep,
        false if bytes > idle_keep => idle_keep,
        // The node's own bytes are among the amounts already, and must not count twice.
        true => active.level(quota.saturating_add(bytes), 1),
        false => active.level(quota, 1),
    };
    holdings.iter().map(share).collect()
}

/// The bytes of a cache that other namespaces may not evict from a node, which is the same for all.
///
/// A cache within its reserve has all of it on every node, so that its next puts are safe wherever
/// they go. Above the reserve, the nodes that hold the most are exposed first. Evictions down to this
/// level do not change it, so reports of different ages cannot take the cache below its reserve.
pub fn cache_reserve(reserve: u64, holdings: &[Holding]) -> u64 {
    Levels::new(holdings.iter().map(|it| it.bytes)).level(reserve, 0)
}

/// What one node has of a retained namespace, and what it may still add to it as a primary.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RetainedHolding {
    /// The bytes of the node's replicas, and the number of slots that they come from.
    pub bytes: u64,
    pub slots: u64,
    /// What the node has admitted so lately that other nodes' reports may lack it.
    pub unsettled_bytes: u64,
    /// What the node may still admit.
    pub credit_bytes: u64,
    /// What the puts that wait at the node need.
    pub wanted_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RetainedShares {
    /// The quota, less the values that are stored.
    pub room_bytes: u64,
    /// What each node may admit from now on.
    pub credits: Vec<u64>,
}

/// Divides the room of a retained namespace, in a cluster of `all_slots` slots.
///
/// A node's credit rises only by room that no other node may still be using. Waiting puts get all that
/// they need or nothing, so that two of them never block each other with a part each. The rest is
/// divided equally, so that most puts need not wait.
pub fn retained_credits(
    quota: u64,
    all_slots: u64,
    holdings: &[RetainedHolding],
) -> RetainedShares {
    let sum = |field: fn(&RetainedHolding) -> u64| {
        holdings.iter().map(field).fold(0, u64::saturating_add)
    };
    let stored = without_replicas(sum(|it| it.bytes), sum(|it| it.slots), all_slots);
    let room_bytes = quota.saturating_sub(stored);
    let mut free = room_bytes.saturating_sub(sum(|it| it.unsettled_bytes));
    let mut unassigned = free.saturating_sub(sum(|it| it.credit_bytes));
    let mut wanted = Vec::with_capacity(holdings.len());
    for holding in holdings {
        let fitting = if holding.wanted_bytes <= free { holding.wanted_bytes } else { 0 };
        free -= fitting;
        wanted.push(fitting);
    }
    let equal_part = free / holdings.len().max(1) as u64;
    let credit = |(holding, wanted): (&RetainedHolding, u64)| {
        let rise = (wanted + equal_part).saturating_sub(holding.credit_bytes).min(unassigned);
        unassigned -= rise;
        (holding.credit_bytes + rise).min(wanted + equal_part)
    };
    RetainedShares { room_bytes, credits: holdings.iter().zip(wanted).map(credit).collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn active(bytes: u64) -> Holding {
        Holding { bytes, is_active: true }
    }

    fn idle(bytes: u64) -> Holding {
        Holding { bytes, is_active: false }
    }

    fn random_holdings(rng: &mut fastrand::Rng) -> Vec<Holding> {
        let nodes = rng.usize(1..8);
        (0..nodes).map(|_| Holding { bytes: rng.u64(..400), is_active: rng.bool() }).collect()
    }

    #[test]
    fn one_writer_may_use_the_whole_quota_and_a_later_one_gets_half() {
        assert_eq!(cache_quotas(100, &[idle(0), idle(0)]), [100, 100]);
        assert_eq!(cache_quotas(100, &[active(100), idle(0), idle(0)]), [100, 50, 50]);
        assert_eq!(cache_quotas(100, &[active(100), active(20), idle(0)]), [80, 50, 40]);
        assert_eq!(cache_quotas(100, &[active(80), active(50), idle(0)]), [50, 50, 33]);
    }

    #[test]
    fn an_idle_node_evicts_only_as_much_as_the_writers_add() {
        assert_eq!(cache_quotas(100, &[idle(100), active(0)]), [100, 100]);
        assert_eq!(cache_quotas(100, &[idle(100), active(70)]), [30, 100]);
        assert_eq!(cache_quotas(100, &[idle(60), idle(10), active(70)]), [20, 50, 100]);
    }

    #[test]
    fn one_round_of_evictions_brings_a_cache_down_to_its_quota_and_no_further() {
        let rng = &mut fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let holdings = random_holdings(rng);
            let quota = rng.u64(1..1500);
            let shares = cache_quotas(quota, &holdings);
            let kept: u64 =
                holdings.iter().zip(&shares).map(|(it, &share)| it.bytes.min(share)).sum();
            let expected = quota.min(holdings.iter().map(|it| it.bytes).sum());
            assert!(
                kept <= expected && kept + holdings.len() as u64 > expected,
                "{quota} {holdings:?}"
            );
            assert!(shares.iter().all(|&share| share <= quota));
        }
    }

    #[test]
    fn evictions_reported_in_any_order_leave_a_cache_its_reserve() {
        let rng = &mut fastrand::Rng::with_seed(2);
        for _ in 0..2000 {
            let mut holdings = random_holdings(rng);
            let mut reported = holdings.clone();
            let reserve = rng.u64(1..1500);
            let expected = reserve.min(holdings.iter().map(|it| it.bytes).sum());
            for _ in 0..20 {
                let node = rng.usize(..holdings.len());
                reported[node] = holdings[node];
                holdings[node].bytes = holdings[node].bytes.min(cache_reserve(reserve, &reported));
            }
            let kept: u64 = holdings.iter().map(|it| it.bytes).sum();
            assert!(kept + holdings.len() as u64 > expected, "{reserve} {holdings:?}");
        }
        assert_eq!(cache_reserve(100, &[active(60), idle(0)]), 100);
        assert_eq!(cache_reserve(100, &[active(200), idle(30)]), 70);
    }

    #[test]
    fn a_retained_value_counts_once_and_a_waiting_put_gets_the_others_credit() {
        let node = RetainedHolding { bytes: 20, slots: 4, ..RetainedHolding::default() };
        let mut nodes = [node; 4];
        let shares = retained_credits(100, 8, &nodes);
        assert_eq!((shares.room_bytes, &shares.credits[..]), (60, &[15; 4][..]));
        nodes[2].wanted_bytes = 60;
        nodes[3].wanted_bytes = 60;
        let mut credits = shares.credits;
        for expected in [[0, 0, 15, 0], [0, 0, 60, 0]] {
            nodes.iter_mut().zip(credits).for_each(|(node, credit)| node.credit_bytes = credit);
            credits = retained_credits(100, 8, &nodes).credits;
            assert_eq!(credits, expected);
        }
    }

    #[test]
    fn no_room_of_a_retained_namespace_is_given_out_twice() {
        let rng = &mut fastrand::Rng::with_seed(3);
        for _ in 0..5000 {
            let nodes = rng.usize(1..6);
            let holding = |_| RetainedHolding {
                bytes: rng.u64(..100),
                slots: 4,
                unsettled_bytes: rng.u64(..30),
                credit_bytes: rng.u64(..100),
                wanted_bytes: rng.u64(..300),
            };
            let holdings: Vec<_> = (0..nodes).map(holding).collect();
            let RetainedShares { room_bytes, credits } = retained_credits(500, 8, &holdings);
            let unsettled: u64 = holdings.iter().map(|it| it.unsettled_bytes).sum();
            let before: u64 = holdings.iter().map(|it| it.credit_bytes).sum();
            // A node may use its old credit until the new one arrives.
            let usable: u64 =
                holdings.iter().zip(credits).map(|(it, new)| it.credit_bytes.max(new)).sum();
            assert!(usable <= before.max(room_bytes.saturating_sub(unsettled)), "{holdings:?}");
        }
    }
}
