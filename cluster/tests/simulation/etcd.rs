//! A mock of etcd, whose calls may be lost or take effect late. It counts the bytes that a real
//! etcd would send and receive.

use crate::etcd_state::Etcd;
use crate::world::{Flaw, NodeIo, Sim};
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::map::{Change, Map, SyncState};
use tensortier_cluster::node::{Commit, Event, MetadataStore, Snapshot, Summary, registrant_in};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

/// The overhead of etcd's JSON gateway, in both directions together: for a call, for an answer of a
/// watch, and for each key. The figures are rounded up from etcd 3.5.
const CALL_BYTES: u64 = 900;
const WATCH_ANSWER_BYTES: u64 = 170;
const KEY_BYTES: u64 = 170;

#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error("etcd does not answer")]
    NoAnswer,
    #[error("the watch has broken")]
    WatchBroken,
}

type Result<T> = std::result::Result<T, EtcdError>;

fn row_bytes(value: &[u8]) -> u64 {
    KEY_BYTES + (value.len() as u64).div_ceil(3) * 4
}

impl Etcd {
    fn publish(&mut self, sim: &Sim, event: impl FnOnce(i64) -> Event) -> i64 {
        self.data.revision += 1;
        self.events.push((self.data.revision, event(self.data.revision)));
        if !self.holds_events {
            sim.etcd_changed.notify_waiters();
        }
        self.data.revision
    }

    fn end_leases(&mut self, sim: &Sim, ended: impl Fn(i64, Instant) -> bool) {
        for (id, _) in self
            .leases
            .extract_if(.., |_, &mut (lease, until)| ended(lease, until))
            .collect::<Vec<_>>()
        {
            self.data.registrations.remove(&id);
            self.publish(sim, |_| Event::Registration { id, value: None });
        }
    }

    /// Starts again from a backup, with every lease renewed and every watch broken.
    pub fn restore(&mut self, sim: &Sim, backup: Self) {
        self.data = backup.data;
        self.map = backup.map;
        self.leases = backup.leases;
        self.leases.values_mut().for_each(|(_, until)| *until = Instant::now() + sim.shape.lease);
        self.events.clear();
        self.restarts += 1;
        sim.etcd_changed.notify_waiters();
    }

    fn commit(&mut self, sim: &Sim, commit: Commit) -> Option<i64> {
        let Commit { map_revision, checks_epoch, registration, epoch, change, checkpoint } = commit;
        let written = row_bytes(&change) + row_bytes(checkpoint.as_ref().unwrap_or(&change));
        self.traffic.other_bytes += CALL_BYTES + written;
        if map_revision != self.data.map_revision
            || (checks_epoch && self.map.as_ref().is_none_or(|map| map.epoch + 1 != epoch))
            || registration
                .is_some_and(|(id, value)| self.data.registrations.get(&id) != Some(&value))
        {
            return None;
        }
        let map = match (&checkpoint, &self.map) {
            (None, Some(old)) => old.after([Change::from_stored(&change).unwrap()]).unwrap(),
            _ => Map::from_stored(checkpoint.as_ref()?).unwrap().map,
        };
        self.observe(sim, map);
        match checkpoint {
            Some(map) => {
                self.data.checkpoint = Some(map);
                self.data.changes.clear();
            }
            None => self.data.changes.push(change.clone()),
        }
        self.traffic.changes += 1;
        self.data.map_revision = self.publish(sim, |revision| Event::Change { revision, change });
        Some(self.data.map_revision)
    }

    /// Takes a new map, and records the slots in which it accepts a loss, so that the checks can
    /// allow for that.
    fn observe(&mut self, sim: &Sim, map: Map) {
        let old = self.map.replace(Arc::new(map));
        let map = self.map.as_ref().unwrap();
        for id in
            map.slot_ids().filter(|&id| old.as_ref().is_none_or(|old| old.slot(id) != map.slot(id)))
        {
            let slot = map.slot(id);
            sim.note(format_args!("epoch {} slot {id}: {slot:?}", map.epoch));
            if slot.salvaging {
                self.salvaged.insert(id);
            }
            let Some((old, primary)) =
                old.as_ref().zip(slot.primary).filter(|_| slot.term == map.epoch)
            else {
                continue;
            };
            let has_restarted = old
                .nodes
                .get(&primary)
                .is_none_or(|it| it.incarnation != map.nodes[&primary].incarnation);
            let host = crate::world::host_of(&map.nodes[&primary]);
            let was_durable_only = old.slot(id).state_of(primary) == Some(SyncState::DurableOnly);
            if was_durable_only || (has_restarted && sim.host(host).lost_unwritten) {
                self.lossy.insert(id);
            }
        }
    }
}

impl Sim {
    pub async fn end_leases_forever(self: Arc<Self>) {
        loop {
            sleep(Duration::from_millis(250)).await;
            self.etcd.lock().end_leases(&self, |_, until| until <= Instant::now());
        }
    }

    fn lease_end(&self) -> Instant {
        let is_short = matches!(self.shape.flaw, Flaw::ShortLeases | Flaw::KnownShortLeases);
        Instant::now() + self.shape.lease / if is_short { 4 } else { 1 }
    }
}

impl NodeIo {
    fn reaches_etcd(&self) -> bool {
        let host = self.sim.host(self.host);
        !host.cut_from_etcd && !host.unplugged
    }

    /// Makes one call: `handle` runs in etcd when the request arrives, which may be after the
    /// caller has timed out.
    async fn ask<T: Send + 'static>(
        &self,
        handle: impl FnOnce(&Sim, &mut Etcd) -> T + Send + 'static,
    ) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        let io = self.clone();
        let restarts = self.sim.etcd.lock().restarts;
        tokio::spawn(async move {
            if io.sim.travel().await && io.reaches_etcd() && io.sim.etcd.lock().restarts == restarts
            {
                let result = handle(&io.sim, &mut io.sim.etcd.lock());
                if io.sim.travel().await && io.reaches_etcd() {
                    return drop(answer.send(result));
                }
            }
            sleep(io.sim.shape.lease).await;
        });
        let answer = timeout(self.sim.shape.lease / 4, answered).await;
        answer.ok().and_then(|it| it.ok()).ok_or(EtcdError::NoAnswer)
    }
}

pub struct Watch {
    revision: i64,
    restarts: u64,
}

impl MetadataStore for NodeIo {
    type Watch = Watch;
    type Error = EtcdError;

    async fn may_end_leases_early(&self) -> bool {
        self.sim.shape.flaw == Flaw::KnownShortLeases
    }

    async fn snapshot(&self) -> Result<Snapshot> {
        let read = |_: &Sim, etcd: &mut Etcd| {
            let Snapshot { checkpoint, changes, registrations, .. } = &etcd.data;
            let rows = checkpoint
                .iter()
                .chain(changes)
                .chain(changes.last())
                .chain(registrations.values());
            etcd.traffic.other_bytes += CALL_BYTES + rows.map(|row| row_bytes(row)).sum::<u64>();
            etcd.data.clone()
        };
        self.ask(read).await
    }

    async fn summary(&self) -> Result<Summary> {
        let read = |_: &Sim, etcd: &mut Etcd| {
            etcd.traffic.routine_bytes += CALL_BYTES + 3 * KEY_BYTES;
            let Snapshot { map_revision, checkpoint, registrations, .. } = &etcd.data;
            Summary {
                map_revision: *map_revision,
                has_checkpoint: checkpoint.is_some(),
                registrations: registrations.len(),
            }
        };
        self.ask(read).await
    }

    async fn commit(&self, commit: Commit) -> Result<Option<i64>> {
        self.ask(|sim, etcd| etcd.commit(sim, commit)).await
    }

    async fn watch(&self, revision: i64) -> Result<Watch> {
        let open = move |_: &Sim, etcd: &mut Etcd| {
            etcd.traffic.other_bytes += CALL_BYTES;
            Watch { revision, restarts: etcd.restarts }
        };
        self.ask(open).await
    }

    async fn events(&self, watch: &mut Watch) -> Result<Vec<Event>> {
        loop {
            let changed = self.sim.etcd_changed.notified();
            let events: Vec<_> = {
                let etcd = &mut *self.sim.etcd.lock();
                if etcd.restarts != watch.restarts {
                    return Err(EtcdError::WatchBroken);
                }
                let unseen =
                    &etcd.events[etcd.events.partition_point(|(at, _)| *at <= watch.revision)..];
                let unseen = if etcd.holds_events { &[] } else { unseen };
                for (revision, event) in unseen {
                    watch.revision = *revision;
                    etcd.traffic.other_bytes += WATCH_ANSWER_BYTES
                        + match event {
                            Event::Change { change, .. } => row_bytes(change),
                            Event::Registration { value, .. } => {
                                row_bytes(value.as_deref().unwrap_or_default())
                            }
                        };
                }
                unseen.iter().map(|(_, event)| event.clone()).collect()
            };
            if events.is_empty() {
                changed.await;
                continue;
            }
            if self.sim.travel().await && self.reaches_etcd() {
                return Ok(events);
            }
            // The connection breaks, or hangs without a sign.
            if self.sim.draw(2) != 0 {
                return Err(EtcdError::WatchBroken);
            }
            std::future::pending::<()>().await;
        }
    }

    async fn register(&self, id: &str, value: &[u8], _: Duration) -> Result<Option<i64>> {
        let id = id.to_owned();
        let value = value.to_vec();
        let key = id.clone();
        let look = move |_: &Sim, etcd: &mut Etcd| {
            etcd.traffic.other_bytes += CALL_BYTES + KEY_BYTES;
            (
                etcd.leases.get(&key).map(|&(lease, _)| lease),
                etcd.data.registrations.get(&key).cloned(),
            )
        };
        let (seen, registration) = self.ask(look).await?;
        if registration
            .is_some_and(|registration| registrant_in(&registration) != registrant_in(&value))
        {
            return Ok(None);
        }
        let take = move |sim: &Sim, etcd: &mut Etcd| {
            etcd.traffic.other_bytes += 2 * CALL_BYTES + row_bytes(&value);
            if etcd.leases.get(&id).map(|&(lease, _)| lease) != seen {
                return None;
            }
            etcd.next_lease += 1;
            etcd.leases.insert(id.clone(), (etcd.next_lease, sim.lease_end()));
            etcd.data.registrations.insert(id.clone(), value.clone());
            etcd.publish(sim, |_| Event::Registration { id, value: Some(value) });
            Some(etcd.next_lease)
        };
        self.ask(take).await
    }

    async fn keep_alive(&self, lease: i64) -> Result<bool> {
        let id = format!("tensortier-{}", self.host);
        let renew = move |sim: &Sim, etcd: &mut Etcd| {
            etcd.traffic.routine_bytes += CALL_BYTES;
            let held = etcd.leases.get_mut(&id).filter(|(held, _)| *held == lease);
            let Some((_, until)) = held else { return false };
            *until = sim.lease_end();
            true
        };
        self.ask(renew).await
    }

    async fn revoke(&self, lease: i64) -> Result<()> {
        self.ask(move |sim, etcd| etcd.end_leases(sim, |held, _| held == lease)).await
    }
}
