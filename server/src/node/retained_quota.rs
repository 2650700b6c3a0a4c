//! Holds the replicated puts of a retained namespace to its quota in the whole cluster.
//!
//! A store counts the replicas that it keeps for other primaries too, so it cannot enforce this quota.
//! Instead each primary spends credit from the coordinator on what its puts add. A put for which the
//! quota has room waits if this node lacks the credit, and any other gets `Full`.

use super::account::Account;
use super::handler::RequestHandler;
use super::limits::Limits;
use crate::cluster::Cluster;
use std::time::Duration;
use tensortier_cluster::node::Payload;
use tensortier_common::Status;
use tensortier_platform::pages::footprint;
use tensortier_transport::Error;
use tokio::time::{Instant, timeout_at};

/// A key's new value, or `None` for its removal. `Err` has the status of a write that has been
/// decided already, and is not replicated.
pub type Change = Result<Option<Payload>, Status>;

/// This outlasts the replacement of a silent coordinator.
const MAX_CREDIT_WAIT: Duration = Duration::from_secs(5);

/// The credit of one window of puts. It must be kept until their writes have ended.
pub struct Charge<'a> {
    limits: &'a Limits,
    namespace: &'a str,
    /// What the window has added to the account's `wanted_bytes`.
    wanted_bytes: u64,
    writing_bytes: u64,
}

impl Charge<'_> {
    /// Returns which of the `growths` the quota has room for, unless the window has to wait.
    fn try_spend(&mut self, account: &mut Account, growths: &[u64]) -> Option<Vec<bool>> {
        if account.terms.limits.quota_bytes.is_none() {
            return Some(vec![true; growths.len()]);
        }
        let room = account.room_bytes()?;
        let mut needed = 0;
        let fit = |&growth: &u64| {
            let fits = growth <= room - needed;
            needed += if fits { growth } else { 0 };
            fits
        };
        let fitting = growths.iter().map(fit).collect();
        let has_credit = account.begin_write(needed);
        account.wanted_bytes = account.wanted_bytes.saturating_sub(self.wanted_bytes);
        (self.wanted_bytes, self.writing_bytes) =
            if has_credit { (0, needed) } else { (needed, 0) };
        account.wanted_bytes += self.wanted_bytes;
        has_credit.then_some(fitting)
    }

    /// Like [`Self::try_spend`], but waits until `deadline`.
    async fn spend(&mut self, growths: &[u64], deadline: Instant) -> Option<Vec<bool>> {
        let Self { limits, namespace, .. } = *self;
        let mut has_asked = false;
        loop {
            let changed = limits.shares_changed.notified();
            match limits.with_account(namespace, |account| self.try_spend(account, growths)) {
                None => return Some(vec![true; growths.len()]),
                Some(Some(fitting)) => return Some(fitting),
                Some(None) => {}
            }
            if !std::mem::replace(&mut has_asked, true) {
                limits.report_now.notify_one();
            }
            timeout_at(deadline, changed).await.ok()?;
        }
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.limits.with_account(self.namespace, |account| {
            account.wanted_bytes = account.wanted_bytes.saturating_sub(self.wanted_bytes);
            account.end_write(self.writing_bytes, Instant::now());
        });
    }
}

impl<'a> RequestHandler<'a, '_> {
    /// Refuses the changes for which the namespace's quota has no room, and charges the others to it.
    /// If no credit comes in time, those that need some are `Unavailable`.
    pub async fn charge_quota(
        &mut self,
        cluster: &Cluster,
        changes: &mut [(&[u8], Change)],
    ) -> Result<Option<Charge<'a>>, Error> {
        let namespace = self.namespace.name;
        let limits = &self.node.limits;
        match cluster.map() {
            Some(map) if map.limits.get(namespace).is_some_and(|it| it.quota_bytes.is_some()) => {
                limits.follow(&map);
            }
            _ => return Ok(None),
        }
        let growths: Vec<u64> = self.with_guard(|guard| {
            let growth = |(key, change): &(&[u8], Change)| {
                let Ok(Some(payload)) = change else { return 0 };
                let replaced = guard.stat(key).map_or(0, |stat| footprint(stat.size));
                footprint(payload.info.len).saturating_sub(replaced)
            };
            changes.iter().map(growth).collect()
        })?;
        if growths.iter().all(|&growth| growth == 0) {
            return Ok(None);
        }
        let mut charge = Charge { limits, namespace, wanted_bytes: 0, writing_bytes: 0 };
        let deadline = Instant::now() + MAX_CREDIT_WAIT.min(self.timeout / 2);
        let fitting = charge.spend(&growths, deadline).await;
        let mut refusals = 0;
        for (at, (_, change)) in changes.iter_mut().enumerate() {
            match &fitting {
                None if growths[at] > 0 => *change = Err(Status::Unavailable),
                Some(fitting) if !fitting[at] => {
                    *change = Err(Status::Full);
                    refusals += 1;
                }
                _ => {}
            }
        }
        if refusals > 0 {
            self.storage.with_store(|store| store.counters().refusals += refusals);
        }
        Ok(Some(charge))
    }
}
