//! Holding a lease, following the map, and changing it.

use super::{Legacy, Replica, World};
use crate::cluster::ports::{Directory, Snapshot};
use anyhow::{Error, Result, anyhow, bail};
use std::collections::BTreeMap;
use std::time::Duration;
use tensortier_common::cluster::{Map, NodeNumber, Ring};
use tensortier_common::{limits, wire};
use tokio::time::{Instant, sleep, timeout};

pub const RETRY: Duration = Duration::from_millis(100);
/// Nodes take turns at marking a dead one down, so that they do not all write at once.
const STAGGER: Duration = Duration::from_millis(200);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

impl<W: World> Replica<W> {
    /// Reads etcd until it answers. An error is one that no retry would get past.
    async fn snapshot(&self) -> Result<Snapshot> {
        // Read first, since this node may found the cluster while an answer is on its way.
        let (ours, name) = (self.state().cluster, &self.settings.name);
        let known = self.map().map_or(0, |map| map.epoch);
        let snapshot = loop {
            match self.directory.snapshot().await {
                Ok(snapshot) => break snapshot,
                Err(error) if error.is::<wire::WireError>() => return Err(error),
                Err(_) => sleep(RETRY).await,
            }
        };
        let remedy =
            "check cluster.etcd and cluster.name, or start this node with empty file.paths";
        match (ours, &snapshot.map) {
            (Some(ours), None) => bail!(
                "this node belongs to cluster {ours:032x}, but etcd has no cluster {name:?}; {remedy}"
            ),
            (Some(ours), Some(Map { cluster, .. })) if ours != *cluster => {
                bail!(
                    "this node belongs to cluster {ours:032x}, but {name:?} in etcd has the identity {cluster:032x}; {remedy}"
                )
            }
            (_, Some(Map { epoch, .. })) if *epoch < known => {
                bail!(
                    "etcd has gone back from epoch {known} to {epoch}, as after a restore, and no longer says which copies are complete"
                )
            }
            _ => snapshot.map.iter().for_each(|map| self.adopt(map.clone())),
        }
        Ok(snapshot)
    }

    /// Applies `change` to the latest map, until that is known to have been written or to change
    /// nothing. With `force`, it is written even then. If dropped, it may still take effect.
    async fn rewrite<T>(
        &self,
        force: bool,
        mut change: impl FnMut(&mut Map, &BTreeMap<String, u128>) -> Result<T>,
    ) -> Result<T> {
        let (_alone, settings) = (self.changing.lock().await, &self.settings);
        loop {
            let Snapshot { map, map_revision, live, .. } = self.snapshot().await?;
            let mut old = map.unwrap_or_else(|| {
                Map::new(settings.member.incarnation, settings.name.clone(), settings.slots)
            });
            old.epoch += 1;
            let mut new = old.clone();
            let result = change(&mut new, &live)?;
            if new == old && !force {
                return Ok(result);
            }
            if Ring::of(&new) != Ring::of(&old) {
                new.ring_epoch = new.epoch;
            }
            limits::check_map_growth(&old, &new)?;
            match self.directory.swap(map_revision, &new).await {
                Ok(true) => {
                    self.state.write().cluster = Some(new.cluster);
                    self.adopt(new);
                    return Ok(result);
                }
                Ok(false) => {}
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    /// Changes the map. See [`Replica::rewrite`].
    pub async fn update<T>(&self, mut change: impl FnMut(&mut Map) -> Result<T>) -> Result<T> {
        self.rewrite(false, |map, _| change(map)).await
    }

    /// Changes the map as this incarnation, if the map still has it up.
    pub(super) async fn update_own(&self, mut change: impl FnMut(&mut Map, NodeNumber)) {
        let own = &self.settings.member;
        let updated = self.update(|map| {
            let me = map
                .number_of(&own.id)
                .filter(|me| map.nodes[me].up && map.nodes[me].incarnation == own.incarnation);
            me.into_iter().for_each(|me| change(map, me));
            Ok(())
        });
        if let Err(error) = updated.await {
            tracing::error!("cannot change the map: {error:#}");
            sleep(self.settings.lease).await;
        }
    }

    pub(super) async fn hold_membership(&self) -> Error {
        loop {
            let lease = match self.register().await {
                Ok(lease) => lease,
                Err(error) => return error,
            };
            let stay = async {
                self.join().await?;
                self.until(|state| {
                    state.me.zip(state.map()).is_none_or(|(me, map)| !map.is_up(me)).then_some(())
                })
                .await;
                Ok(())
            };
            tokio::select! {
                biased;
                () = self.keep_alive(lease) => {}
                left = stay => if let Err(error) = left { return error },
            }
            tracing::warn!("this node's lease has ended, so it joins again");
            self.state.write().joined = false;
        }
    }

    /// A tenth of the lease allows for clocks that run at different rates.
    fn extend_lease(&self, sent: Instant) {
        self.state.write().valid_until = Some(sent + self.settings.lease * 9 / 10);
    }

    /// The id of a node that has crashed is free within a lease. That of a running one never is.
    async fn register(&self) -> Result<i64> {
        let (own, ttl, mut held_since) = (&self.settings.member, self.settings.lease, None);
        loop {
            self.snapshot().await?;
            let sent = Instant::now();
            match self.directory.register(&own.id, own.incarnation, ttl).await {
                Ok(Some(lease)) => {
                    self.state.write().lease = Some(lease);
                    self.extend_lease(sent);
                    return Ok(lease);
                }
                Ok(None)
                    if held_since.get_or_insert(sent).elapsed() > 2 * ttl + FAREWELL_TIMEOUT =>
                {
                    return Err(anyhow!(
                        "another running node of cluster {:?} has the id {:?}; give each its own node.id",
                        self.settings.name,
                        own.id
                    ));
                }
                Ok(None) => {}
                // etcd renews every lease when it restarts.
                Err(_) => held_since = None,
            }
            sleep(RETRY).await;
        }
    }

    /// Returns once the lease is known to have ended.
    async fn keep_alive(&self, lease: i64) {
        let (mut aged, period) = (Instant::now(), self.settings.lease / 5);
        sleep(period).await;
        loop {
            let sent = Instant::now();
            self.state.write().outcomes.age(sent - std::mem::replace(&mut aged, sent));
            match self.directory.keep_alive(lease).await {
                Ok(true) => self.extend_lease(sent),
                Ok(false) => return,
                Err(_) => {
                    sleep(RETRY).await;
                    continue;
                }
            }
            tokio::time::sleep_until(sent + period).await;
        }
    }

    /// Writing the map, even unchanged, defeats any failover that was decided before this lease.
    async fn join(&self) -> Result<()> {
        let own = &self.settings.member;
        let join = |map: &mut Map, live: &BTreeMap<String, u128>| {
            let registered = live.get(&own.id) == Some(&own.incarnation);
            if registered {
                map.replicas = self.settings.replicas;
                map.join(own.clone(), self.resumes);
                map.observe(live);
            }
            Ok(registered)
        };
        if !self.rewrite(true, join).await? {
            // The next keep-alive finds the lease gone.
            return std::future::pending().await;
        }
        self.state.write().joined = true;
        self.changed.notify_waiters();
        Ok(())
    }

    pub(super) async fn watch(&self) -> Error {
        loop {
            let Snapshot { revision, map, live, .. } = match self.snapshot().await {
                Ok(snapshot) => snapshot,
                Err(error) => return error,
            };
            let members = map.iter().flat_map(|map| map.nodes.values());
            if members
                .filter(|member| member.up)
                .all(|member| live.get(&member.id) == Some(&member.incarnation))
            {
                self.directory.changed(revision).await;
                continue;
            }
            let turn = live.keys().take(5).take_while(|id| **id != self.settings.member.id).count();
            sleep(STAGGER * turn as u32).await;
            let observe = |map: &mut Map, live: &BTreeMap<String, u128>| {
                map.observe(live);
                Ok(())
            };
            if let Err(error) = self.rewrite(false, observe).await {
                return error;
            }
        }
    }

    /// Whether an operator has drained this node.
    pub fn is_draining(&self) -> bool {
        let state = self.state();
        state.me.zip(state.map()).is_some_and(|(me, map)| map.nodes[&me].draining)
    }

    /// Returns once no slot has its only lasting copy here. The node must be running meanwhile.
    pub async fn hand_off(&self) {
        let drain = self
            .update_own(|map, me| map.nodes.get_mut(&me).expect("it is a member").draining = true);
        if self.map().is_some_and(|map| map.has_retained())
            && timeout(FAREWELL_TIMEOUT, drain).await.is_ok()
        {
            self.until(|state| {
                state.me.zip(state.map()).is_none_or(|(me, map)| !map.depends_on(me)).then_some(())
            })
            .await;
        }
    }

    /// Ends all service, once [`Replica::run`] has been dropped. With `for_good`, the map forgets
    /// the node if it holds nothing.
    pub async fn leave(&self, for_good: bool) -> Option<Legacy> {
        let (lease, me, outcomes) = {
            let mut state = self.state.write();
            state.stopped = true;
            // Stale keys of a slot that it has been given would count as complete later.
            let clean = state.dirty.iter().all(|&slot| {
                !state.me.zip(state.map()).is_some_and(|(me, map)| map.slot(slot).has_in_sync(me))
            });
            (state.lease, state.me.filter(|_| clean), std::mem::take(&mut state.outcomes))
        };
        let farewell = async {
            let leave = |map: &mut Map, me| {
                map.nodes.get_mut(&me).expect("it is a member").up = false;
                map.fail_over();
                let _ = for_good && map.forget(me);
            };
            let lease = lease?;
            self.update_own(leave).await;
            self.directory.revoke(lease).await.ok()
        };
        let _ = timeout(FAREWELL_TIMEOUT, farewell).await;
        // One that never joined has changed nothing since its predecessor stopped.
        let never_joined = self.state().map.is_none();
        let incarnation = if never_joined {
            self.resumes?
        } else {
            me.and(Some(self.settings.member.incarnation))?
        };
        Some(Legacy { incarnation, outcomes })
    }
}
