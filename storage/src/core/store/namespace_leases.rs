//! The time that is left of each namespace's lease. The node decides when to drop a namespace.
//!
//! A clear ends a lease, and so does a restart that loses DRAM. In both cases the next renewal restores it.

use super::state::Store;
use crate::core::namespaces::NamespaceLease;
use std::time::Duration;

impl Store {
    /// Starts the lease of a namespace, or starts its `ttl` again. It does nothing if there is no such
    /// namespace.
    pub fn renew_namespace_lease(&mut self, name: &str, ttl: Duration) {
        self.namespaces.renew_lease(name, ttl);
    }

    pub fn namespace_lease(&self, name: &str) -> Option<NamespaceLease> {
        self.namespaces.leases.get(name).map(|&(lease, _)| lease)
    }

    /// Counts one tick against every lease, and returns the namespaces whose leases have expired, or
    /// `None` if there is no lease. A tick may come just after a renewal, so the tick that uses up a
    /// lease does not end it yet.
    pub fn age_namespace_leases(&mut self, elapsed: Duration) -> Option<Vec<String>> {
        let mut expired = Vec::new();
        for (name, (lease, _)) in &mut self.namespaces.leases {
            match lease {
                NamespaceLease::Held(left) if !left.is_zero() => {
                    *left = left.saturating_sub(elapsed)
                }
                _ => {
                    *lease = NamespaceLease::Expired;
                    expired.push(name.clone());
                }
            }
        }
        (!self.namespaces.leases.is_empty()).then_some(expired)
    }
}
