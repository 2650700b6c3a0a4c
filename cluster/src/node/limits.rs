//! Changing a namespace's quota and reserve. A node in no cluster makes the same checks.

use std::collections::BTreeMap;
use tensortier_common::ByteSize;
use tensortier_common::cache::NamespaceLimits;
use tensortier_common::limits::{LimitError, check_namespace, check_range};

/// Every node reports on each of these several times a second, and the map holds their names.
const MAX_LIMITED_NAMESPACES: usize = 256;
pub const MAX_LIMIT_BYTES: u64 = 1 << 60;

/// The arguments of `namespace set`. `None` leaves a limit as it is, and `Some(None)` lifts it.
#[derive(Debug, Clone)]
pub struct LimitsChange {
    pub namespace: String,
    pub quota_bytes: Option<Option<u64>>,
    pub reserve_bytes: Option<Option<u64>>,
}

#[derive(Debug, thiserror::Error)]
pub enum LimitsError {
    #[error(transparent)]
    OutOfRange(#[from] LimitError),
    #[error("limits are set for one namespace, and `*` is no pattern here; give the whole name")]
    Pattern,
    #[error("{MAX_LIMITED_NAMESPACES} namespaces have limits already; lift those of another first")]
    TooMany,
    #[error("a reserve of {reserve} is above the namespace's quota of {quota}")]
    ReserveAboveQuota { reserve: ByteSize, quota: ByteSize },
    #[error(
        "the reserves would add up to {total}, but the nodes hold only {capacity}; lower a \
         reserve, or add capacity"
    )]
    ReservesAboveCapacity { total: ByteSize, capacity: ByteSize },
}

impl LimitsChange {
    /// Makes the checks that do not depend on the limits in force.
    pub fn check(&self) -> Result<(), LimitsError> {
        check_namespace(&self.namespace)?;
        let sizes =
            [("a quota in bytes", self.quota_bytes), ("a reserve in bytes", self.reserve_bytes)];
        for (what, size) in sizes {
            if let Some(Some(bytes)) = size {
                check_range(what, bytes, 1, MAX_LIMIT_BYTES)?;
            }
        }
        if self.namespace.contains('*') { Err(LimitsError::Pattern) } else { Ok(()) }
    }

    /// Changes `all`, unless the change is refused. `capacity_bytes` is that of all nodes together.
    pub fn apply(
        &self,
        all: &mut BTreeMap<String, NamespaceLimits>,
        capacity_bytes: u64,
    ) -> Result<(), LimitsError> {
        self.check()?;
        let old = all.get(&self.namespace).copied().unwrap_or_default();
        let new = NamespaceLimits {
            quota_bytes: self.quota_bytes.unwrap_or(old.quota_bytes),
            reserve_bytes: self.reserve_bytes.unwrap_or(old.reserve_bytes),
        };
        if new == NamespaceLimits::default() {
            all.remove(&self.namespace);
            return Ok(());
        }
        if all.len() >= MAX_LIMITED_NAMESPACES && !all.contains_key(&self.namespace) {
            return Err(LimitsError::TooMany);
        }
        let reserve = new.reserve_bytes.unwrap_or(0);
        if let Some(quota) = new.quota_bytes.filter(|&quota| reserve > quota) {
            let reserve = ByteSize(reserve);
            return Err(LimitsError::ReserveAboveQuota { reserve, quota: ByteSize(quota) });
        }
        // Only a rise is checked, so that a cluster which has shrunk can lower reserves one by one.
        if new.reserve_bytes > old.reserve_bytes {
            let others = all.iter().filter(|(name, _)| **name != self.namespace);
            let total =
                others.filter_map(|(_, it)| it.reserve_bytes).fold(reserve, u64::saturating_add);
            if total > capacity_bytes {
                let capacity = ByteSize(capacity_bytes);
                return Err(LimitsError::ReservesAboveCapacity {
                    total: ByteSize(total),
                    capacity,
                });
            }
        }
        all.insert(self.namespace.clone(), new);
        Ok(())
    }
}

/// Logs each namespace whose limits differ. `by` is the author of the change.
pub fn log_limits(
    old: &BTreeMap<String, NamespaceLimits>,
    new: &BTreeMap<String, NamespaceLimits>,
    by: &str,
) {
    for namespace in old.keys().filter(|name| !new.contains_key(*name)) {
        tracing::warn!(namespace, by, "a namespace's limits are lifted");
    }
    for (namespace, limits) in new.iter().filter(|(name, it)| old.get(*name) != Some(it)) {
        let NamespaceLimits { quota_bytes, reserve_bytes } = limits;
        tracing::warn!(namespace, quota_bytes, reserve_bytes, by, "a namespace's limits are set");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(
        namespace: &str,
        quota: Option<Option<u64>>,
        reserve: Option<Option<u64>>,
    ) -> LimitsChange {
        LimitsChange { namespace: namespace.into(), quota_bytes: quota, reserve_bytes: reserve }
    }

    #[test]
    fn a_reserve_must_fit_its_quota_and_the_nodes() {
        let all = &mut BTreeMap::new();
        change("a", Some(Some(80)), Some(Some(60))).apply(all, 100).unwrap();
        let refusal = change("a", Some(Some(59)), None).apply(all, 100);
        assert!(matches!(refusal, Err(LimitsError::ReserveAboveQuota { .. })));
        let refusal = change("b", None, Some(Some(41))).apply(all, 100);
        assert!(matches!(refusal, Err(LimitsError::ReservesAboveCapacity { .. })));
        change("b", None, Some(Some(40))).apply(all, 100).unwrap();
        change("a", None, Some(Some(50))).apply(all, 10).unwrap();
        assert_eq!(all["a"], NamespaceLimits { quota_bytes: Some(80), reserve_bytes: Some(50) });
    }

    #[test]
    fn lifting_all_limits_of_a_namespace_makes_room_for_another() {
        let all = &mut BTreeMap::new();
        let limit = |name: &str| change(name, Some(Some(1)), None);
        for number in 0..MAX_LIMITED_NAMESPACES {
            limit(&number.to_string()).apply(all, 0).unwrap();
        }
        assert!(matches!(limit("new").apply(all, 0), Err(LimitsError::TooMany)));
        limit("0").apply(all, 0).unwrap();
        change("0", Some(None), None).apply(all, 0).unwrap();
        limit("new").apply(all, 0).unwrap();
    }
}
