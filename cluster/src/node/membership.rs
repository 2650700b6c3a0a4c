//! Holding a lease, joining and leaving, and marking down the nodes whose lease has ended.

use super::marker::CleanShutdown;
use super::ports::{MetadataStore, World, incarnation_in};
use super::state::State;
use super::update::Rejection;
use super::{RETRY, Replica};
use crate::map::{Continuity, Drain, Map, Member};
use anyhow::{Error, Result, anyhow};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::cluster::{NodeNumber, missing_disks};
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// How long each step of a stop may wait for etcd or for other nodes.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

impl State {
    fn is_live(&self, member: &Member) -> bool {
        self.mirror.live.get(&member.id).and_then(|it| incarnation_in(it))
            == Some(member.incarnation)
    }

    /// The members that are up in `map`, and are known to have lost their lease.
    fn dead_members<'a>(&'a self, map: &'a Map) -> impl Iterator<Item = NodeNumber> {
        let is_dead =
            |it: &Member| it.up && it.since <= self.mirror.live_epoch && !self.is_live(it);
        map.nodes.iter().filter(move |(_, member)| is_dead(member)).map(|(&node, _)| node)
    }

    /// The first release writes the map without regard to this one, so none of its nodes may run.
    fn has_released_nodes(&self) -> bool {
        let members = self.mirror.map.iter().flat_map(|map| map.nodes.values());
        self.mirror.migrated && members.into_iter().any(|member| self.is_live(member))
    }
}

/// Which of the members that have lost their lease are sure to have stopped serving.
enum Fenced {
    All,
    /// Each with the epoch at which it had joined.
    Only(Vec<(NodeNumber, u64)>),
}

impl Fenced {
    fn among_dead(&self, state: &State, map: &Map) -> Vec<NodeNumber> {
        let is_fenced = |node: &NodeNumber| match self {
            Self::All => true,
            Self::Only(members) => members.contains(&(*node, map.nodes[node].since)),
        };
        state.dead_members(map).filter(is_fenced).collect()
    }
}

impl<W: World> Replica<W> {
    pub(super) async fn hold_membership(&self) -> Error {
        // The map must never have a later start of this node than its disks do.
        if let Err(error) = self.save_marker().await {
            return error;
        }
        self.until(|state| state.mirror.is_loaded.then_some(())).await;
        loop {
            let registration = self.registration();
            let lease = match self.register(&registration).await {
                Ok(lease) => lease,
                Err(error) => return error,
            };
            tokio::select! {
                biased;
                () = self.keep_alive(lease) => tracing::warn!("this node's lease has ended, so it joins again"),
                left = self.stay(&registration) => if let Err(error) = left { return error },
            }
            self.state.write().joined = None;
        }
    }

    /// Joins, and returns when the node has to register again.
    async fn stay(&self, registration: &[u8]) -> Result<()> {
        if registration != self.registration() {
            return Ok(());
        }
        if self.state().refusal.is_some() {
            self.until(|state| state.refusal.is_none().then_some(())).await;
            return Ok(());
        }
        if self.state().has_released_nodes() {
            tracing::warn!(
                "waiting for the nodes of the earlier release to stop, since they speak protocol 1"
            );
            self.until(|state| (!state.has_released_nodes()).then_some(())).await;
        }
        // After a change of the token, the leases of the nodes' earlier processes may still be running.
        let agrees = |state: &State| {
            let mut members = state.mirror.map.iter().flat_map(|map| map.nodes.values());
            members.all(|it| !self.has_another_token(it) || !state.is_live(it))
        };
        let _ = timeout(
            self.settings.lease + FAREWELL_TIMEOUT,
            self.until(|state| agrees(state).then_some(())),
        )
        .await;
        match self.join(registration).await {
            Err(_) if self.state().refusal.is_some() => return Ok(()),
            joined => joined?,
        }
        self.until(|state| (!state.is_member()).then_some(())).await;
        Ok(())
    }

    /// A tenth of the lease allows for clocks that run at different rates.
    fn extend_lease(&self, sent: Instant) {
        let until = sent + self.settings.lease * 9 / 10;
        let before = self.state.write().valid_until.replace(until);
        if before.is_none_or(|before| before <= Instant::now()) {
            self.changed.notify_waiters();
        }
    }

    /// The id of a node that has crashed is free within a lease. That of a running one never is.
    async fn register(&self, registration: &[u8]) -> Result<i64> {
        let id = &self.settings.member.id;
        let ttl = self.settings.lease;
        let mut held_since = None;
        loop {
            let sent = Instant::now();
            match self.metadata.register(id, registration, ttl).await {
                Ok(Some(lease)) => {
                    self.state.write().lease = Some(lease);
                    self.extend_lease(sent);
                    return Ok(lease);
                }
                Ok(None)
                    if held_since.get_or_insert(sent).elapsed() > 2 * ttl + FAREWELL_TIMEOUT =>
                {
                    return Err(anyhow!(
                        "another running node of cluster {:?} has the id {id:?}; give each its own node.id",
                        self.settings.name,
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
        let period = self.settings.lease / 5;
        let mut aged = Instant::now();
        sleep(period).await;
        loop {
            let sent = Instant::now();
            self.state.write().dedup.age(sent - std::mem::replace(&mut aged, sent));
            match self.metadata.keep_alive(lease).await {
                Ok(true) => self.extend_lease(sent),
                Ok(false) => return,
                Err(_) => {
                    sleep(RETRY).await;
                    continue;
                }
            }
            sleep_until(sent + period).await;
        }
    }

    /// A member whose lease etcd has ended early serves for up to one more lease.
    async fn wait_for_fence(&self) -> Fenced {
        if !self.metadata.may_end_leases_early().await {
            return Fenced::All;
        }
        let dead = |state: &State| {
            let map = state.mirror.map.as_ref()?;
            Some(state.dead_members(map).map(|node| (node, map.nodes[&node].since)).collect())
        };
        let dead: Vec<_> = dead(&self.state()).unwrap_or_default();
        if !dead.is_empty() {
            sleep(self.settings.lease).await;
        }
        Fenced::Only(dead)
    }

    /// Writing the map defeats any failover that was decided before this lease.
    async fn join(&self, registration: &[u8]) -> Result<(), Rejection> {
        let own = &self.settings.member;
        let fenced = self.wait_for_fence().await;
        let join = |map: &mut Map| {
            let is_new = self.state().map.is_none();
            let continuity = if is_new { self.admit_self(map)? } else { Continuity::Whole };
            let dead = fenced.among_dead(&self.state(), map);
            dead.into_iter().for_each(|node| map.mark_down(node));
            if let Some(other) = map.nodes.values().find(|it| it.up && self.has_another_token(it)) {
                return Err(Rejection::Conflict(format!(
                    "node {:?} has another token, or only one of the two has any; give all nodes the \
                     same security.token_file, and stop them all to change it",
                    other.id
                )));
            }
            map.join(own.clone(), continuity);
            Ok(())
        };
        let _alone = self.changing.lock().await;
        self.rewrite(&format!("node {}", own.id), Some(registration), join).await?;
        self.state.write().joined = Some(Instant::now());
        self.changed.notify_waiters();
        Ok(())
    }

    fn has_another_token(&self, member: &Member) -> bool {
        let own = &self.settings.member;
        member.id != own.id && member.token_fingerprint != own.token_fingerprint
    }

    /// Refuses a start that would harm the cluster or this node's data. Otherwise says how much of its
    /// copies the node still has.
    fn admit_self(&self, map: &Map) -> Result<Continuity, Rejection> {
        let own = &self.settings.member;
        if let Some(replicas) = self.settings.replicas.filter(|&it| it != map.replicas) {
            return Err(Rejection::Conflict(format!(
                "cluster.replicas is {replicas} here, but the cluster keeps {} copies; remove the \
                 setting, or change the cluster with `tensortier cluster set-replicas`",
                map.replicas
            )));
        }
        let shares_disks = |it: &&Arc<Member>| {
            it.id != own.id && it.disks.iter().any(|disk| own.disks.contains(disk))
        };
        if let Some(owner) = map.nodes.values().find(shares_disks).filter(|_| map.has_retained()) {
            return Err(Rejection::Conflict(format!(
                "file.paths hold the copies of node {:?}, and this node's id is {:?}; set node.id to the \
                 former, or mount this node's own disks",
                owner.id, own.id
            )));
        }
        let node = map.number_of(&own.id);
        let known = node.map(|node| &*map.nodes[&node]);
        let old_disks = known.map_or(&[][..], |known| &known.disks);
        let (present, missing): (Vec<u64>, Vec<u64>) =
            old_disks.iter().partition(|it| own.disks.contains(it));
        let marker = self.state().marker.clone();
        if marker.cluster.is_none()
            && present.is_empty()
            && self.storage().with_store(|it| it.has_retained())
        {
            return Err(Rejection::Conflict(
                "file.paths hold retained values of a node that was in no cluster, which joining would \
                 delete; copy them out first, or use empty paths".into(),
            ));
        }
        let Some((node, known)) = node.zip(known) else { return Ok(Continuity::Empty) };
        let has_copies =
            map.has_retained() && map.slots.iter().any(|slot| slot.copy(node).is_some());
        if has_copies && !missing.iter().all(|disk| self.settings.without_disks.contains(disk)) {
            let hint = format!("the cluster has copies on the disks of node {:?}", own.id);
            return Err(Rejection::Conflict(missing_disks(&missing, &[hint])));
        }
        if own.disks.is_empty() || !known.may_have_disks() {
            return Ok(Continuity::Empty);
        }
        let is_older_backup = own.starts <= known.starts;
        if marker.cluster.is_none() && present.is_empty()
            || marker.detached
            || is_older_backup
            || !missing.is_empty()
            || self.crash_flags.damaged
        {
            if has_copies {
                tracing::error!(
                    "this node's files are not as it left them, so its copies are not complete"
                );
            }
            return Ok(Continuity::Damaged);
        }
        let crashed_in_format_1 = known.starts == 0
            && marker.format_1.is_none_or(|it| it.stopped != Some(known.incarnation));
        Ok(match self.crash_flags.unwritten || crashed_in_format_1 {
            true => Continuity::DurableOnly,
            false => Continuity::Whole,
        })
    }

    pub(super) async fn mark_down_forever(&self) -> Infallible {
        let has_dead = |state: &State| {
            state.place().filter(|(map, _)| state.dead_members(map).next().is_some())
        };
        loop {
            let (map, me) = self.until(has_dead).await;
            let fenced = self.wait_for_fence().await;
            sleep(self.turn_delay(&map, me)).await;
            let Some((map, _)) = has_dead(&self.state()) else { continue };
            self.update_own(|map, me| {
                let dead = fenced.among_dead(&self.state(), map);
                dead.into_iter().filter(|&node| node != me).for_each(|node| map.mark_down(node));
            })
            .await;
            self.until_later(map.epoch, Some(RETRY)).await;
        }
    }

    /// Whether an operator has drained this node.
    pub fn is_draining(&self) -> bool {
        self.state().place().is_some_and(|(map, me)| map.nodes[&me].drain != Drain::No)
    }

    /// For a node without disks: returns once no slot has its only copy here, or no other node could
    /// take one. Returns false in that case. The node must be running meanwhile.
    pub async fn evacuate(&self) -> bool {
        let sole_copies = |state: &State| state.place().map_or(0, |(map, me)| map.sole_copies(me));
        let drain = self.update_own(|map, me| map.member_mut(me).drain = Drain::Forced);
        if self.map().is_some_and(|map| map.has_retained()) {
            let has_successor =
                |map: &Map| map.nodes.values().any(|it| it.is_healthy() && it.drain == Drain::No);
            let is_over = |state: &State| {
                sole_copies(state) == 0 || !state.map().is_some_and(|it| has_successor(it))
            };
            let over = || self.until(|state| is_over(state).then_some(()));
            // A busy or absent etcd is waited for only while a copy depends on the drain.
            let needless = async {
                sleep(FAREWELL_TIMEOUT).await;
                over().await;
            };
            tokio::select! {
                biased;
                () = drain => over().await,
                () = needless => {}
            }
        }
        sole_copies(&self.state()) == 0
    }

    /// Ends service to clients, and tells the followers that all writes are over. So they take over
    /// without passing this node by. The node must be running meanwhile.
    pub async fn stop_serving(&self) {
        self.state.write().stopping = true;
        let finish = async {
            let is_idle = |state: &State| state.locked.is_empty() && state.unsettled.is_empty();
            let idle = self.until_notified(&self.released, |state| is_idle(state).then_some(()));
            let _ = timeout(FAREWELL_TIMEOUT / 2, idle).await;
            self.confirm().await;
        };
        let _ = timeout(FAREWELL_TIMEOUT, finish).await;
    }

    /// Leaves the cluster, once [`Replica::run`] has been dropped. With `for_good`, the map forgets the
    /// node if it holds nothing.
    pub async fn leave(&self, for_good: bool) {
        let lease = {
            let mut state = self.state.write();
            state.stopped = true;
            let dedup =
                state.map.is_some().then(|| state.dedup.clone()).or(state.saved_dedup.take());
            state.marker.clean_shutdown = dedup.map(|dedup| CleanShutdown { dedup });
            state.lease
        };
        let farewell = async {
            let lease = lease?;
            self.update_own(|map, me| {
                map.mark_down(me);
                if for_good && map.slots.iter().all(|slot| slot.copy(me).is_none()) {
                    map.forget(me);
                }
            })
            .await;
            self.metadata.revoke(lease).await.ok()
        };
        let _ = timeout(FAREWELL_TIMEOUT, farewell).await;
        // Without the marker, the next start only refuses the writes that are resent across this stop.
        let _ = timeout(FAREWELL_TIMEOUT, self.save_marker()).await;
    }
}
