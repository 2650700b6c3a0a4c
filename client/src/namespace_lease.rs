//! A namespace that lasts as long as any client that has leased it.

use crate::client::WeakClient;
use crate::{Client, Error};
use futures_util::future::join_all;
use std::time::Duration;
use tensortier_common::limits;
use tensortier_common::wire::{Capabilities, Request};
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

/// A silence can start just before a renewal is due, and end just after one has failed. So a lease
/// is sure to outlast only a silence of its `ttl` less two periods, which this keeps close to `ttl`.
const MAX_RENEWAL_PERIOD: Duration = Duration::from_secs(15);

fn renewal_period(ttl: Duration) -> Duration {
    MAX_RENEWAL_PERIOD.min(ttl / 4)
}

impl Client {
    /// Leases the namespace. Several clients may do so. Once all of them have been dropped or cut off
    /// for `ttl`, a node drops the namespace with every client's values.
    ///
    /// The namespace must exist, and the lease ends if it is dropped. The client renews the lease in
    /// the background, also at a node that has restarted. If the future is cancelled, some nodes may
    /// have the lease already, and nothing renews it.
    pub async fn lease_namespace(&self, ttl: Duration) -> Result<(), Error> {
        limits::check_lease_ttl(ttl)?;
        let seed = self.router().seed.clone();
        seed.check_usable()?;
        if !seed.peer.welcome().capabilities.has(Capabilities::NAMESPACE_LEASES) {
            return Err(Error::Refused("the node's release has no namespace leases".into()));
        }
        self.renew_namespace(ttl).await;
        tensortier_transport::background().spawn(keep_renewing(self.downgrade(), ttl));
        Ok(())
    }

    /// Renews at every node, since any of them may come to count the lease's time. A failure is
    /// left to the next renewal.
    async fn renew_namespace(&self, ttl: Duration) {
        let router = self.router();
        let callers: Vec<_> = match router.routes() {
            None => vec![router.seed.clone()],
            Some(routes) => (routes.map.nodes.iter())
                .filter(|(_, member)| member.capabilities.has(Capabilities::NAMESPACE_LEASES))
                .filter_map(|(&node, _)| router.caller(&routes.map, node).ok())
                .collect(),
        };
        let limit = Some(renewal_period(ttl));
        let renewals =
            callers.iter().map(|caller| caller.ask(Request::RenewNamespace { ttl }, limit));
        join_all(renewals.collect::<Vec<_>>()).await;
    }
}

async fn keep_renewing(client: WeakClient, ttl: Duration) {
    let period = renewal_period(ttl);
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let Some(client) = client.upgrade() else { return };
        // The map is refreshed so that nodes that have joined get the lease too.
        let router = client.router();
        let refresh = timeout(period, router.refresh(None, &[]));
        let _ = tokio::join!(client.renew_namespace(ttl), refresh);
    }
}
