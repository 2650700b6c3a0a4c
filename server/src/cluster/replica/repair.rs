//! A primary brings each of its slots to the nodes that should have it.

use super::lead::Delivery;
use super::membership::RETRY;
use super::{Replica, Value, World};
use crate::cluster::ports::{Content, Holdings, Message, Name, Write};
use futures_util::future::join_all;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use tensortier_common::Status;
use tensortier_common::cluster::{Holder, Map, NodeNumber, Ring, SlotId};
use tokio::time::{Instant, sleep};

/// One message of a copy, during which writes to its keys wait.
const BATCH_BYTES: u64 = 8 << 20;
const BATCH_KEYS: usize = 1024;

/// The slots that one learner is being given, each with its term and the learner's place.
type Lesson = BTreeMap<SlotId, (u64, Holder)>;

impl<W: World> Replica<W> {
    pub(super) async fn repair_forever(&self) -> Infallible {
        // Nodes that a copy has failed on, and until when they are left alone.
        let mut resting = BTreeMap::<NodeNumber, Instant>::new();
        loop {
            let (map, me) = self.until(|state| state.map.clone().zip(state.me)).await;
            resting.retain(|_, until| Instant::now() < *until);
            let able = {
                let state = self.state();
                state.has_lease(Instant::now())
                    && !state.dirty.iter().any(|&slot| state.leads(slot))
            };
            if able && self.repair(&map, me, &mut resting).await {
                self.until(|state| {
                    state.map().is_some_and(|latest| latest.epoch > map.epoch).then_some(())
                })
                .await;
            } else if !able || self.map().is_some_and(|latest| latest.epoch == map.epoch) {
                sleep(2 * RETRY).await;
            }
        }
    }

    /// Takes one step. Returns whether none was needed.
    async fn repair(
        &self,
        map: &Map,
        me: NodeNumber,
        resting: &mut BTreeMap<NodeNumber, Instant>,
    ) -> bool {
        let (ring, own) = (Ring::of(map), map.led_by(me));
        let absent = |&slot: &SlotId| {
            ring.targets(slot, map.replicas)
                .into_iter()
                .filter(move |&node| map.slot(slot).holder(node).is_none())
        };
        let wanted: BTreeSet<NodeNumber> = own.iter().flat_map(absent).collect();
        // A learner that cannot be reached would hold up writes.
        let ping = async |node| self.call(map, node, Message::Ping).await.and(Some(node));
        let pings: Vec<_> = wanted
            .iter()
            .filter(|node| !resting.contains_key(node))
            .map(|&node| ping(node))
            .collect();
        let reachable = join_all(pings).await;
        let replan = |map: &mut Map, me| map.replan(me, |node| reachable.contains(&Some(node)));
        let mut planned = map.clone();
        replan(&mut planned, me);
        if planned != *map {
            self.update_own(replan).await;
            return false;
        }

        let mut lessons = BTreeMap::<NodeNumber, Lesson>::new();
        for &id in &own {
            for holder in map.slot(id).chain.iter().filter(|holder| !holder.is_in_sync()) {
                lessons.entry(holder.node).or_default().insert(id, (map.slot(id).term, *holder));
            }
        }
        let taught =
            join_all(lessons.iter().map(|(&node, lesson)| self.teach(map, me, node, lesson))).await;
        for ((&node, lesson), taught) in lessons.iter().zip(taught) {
            let (whole, failed): (Lesson, Lesson) =
                lesson.clone().into_iter().partition(|(slot, _)| {
                    taught.as_ref().is_some_and(|damaged| !damaged.contains(slot))
                });
            if !whole.is_empty() {
                self.update_own(|map, _| {
                    whole
                        .iter()
                        .for_each(|(&slot, &(term, holder))| map.promote(slot, term, holder))
                })
                .await;
            }
            if !failed.is_empty() {
                self.eject(node, |slot| failed.contains_key(&slot)).await;
                resting.insert(node, Instant::now() + self.settings.lease);
            }
        }
        let moving: Vec<_> =
            own.into_iter().filter(|&slot| map.heir(&ring, slot).is_some()).collect();
        if !moving.is_empty() {
            self.hand_over(map, &moving).await;
        }
        wanted.is_empty() && lessons.is_empty() && moving.is_empty()
    }

    /// Copies slots to a learner, which gets every new write meanwhile. Returns those that a
    /// damaged value has left incomplete, or `None` if the whole copy fails.
    async fn teach(
        &self,
        map: &Map,
        me: NodeNumber,
        node: NodeNumber,
        lesson: &Lesson,
    ) -> Option<BTreeSet<SlotId>> {
        let mut damaged = Vec::new();
        let (mut cursor, mut batch, mut bytes) = (Some(0), Vec::new(), 0);
        while let Some((names, next)) = cursor.map(|cursor| self.holdings.scan(cursor)) {
            for (name, size) in
                names.into_iter().filter(|(name, _)| lesson.contains_key(&map.slot_of(name.hash())))
            {
                if bytes + size > BATCH_BYTES.min(map.nodes[&me].max_value_bytes / 16)
                    || batch.len() == BATCH_KEYS
                {
                    damaged.extend(self.copy(me, node, lesson, std::mem::take(&mut batch)).await?);
                    bytes = 0;
                }
                batch.push(name);
                bytes += size;
            }
            cursor = next;
            tokio::task::yield_now().await;
        }
        damaged.extend(self.copy(me, node, lesson, batch).await?);
        let mut outcomes = self.state().outcomes.clone();
        outcomes.keep_slots(|slot| lesson.contains_key(&slot));
        self.send_lesson(
            me,
            node,
            lesson,
            Content::Outcomes(lesson.keys().copied().collect(), outcomes),
        )
        .await?;
        let report = |name: Name| {
            tracing::error!(
                namespace = name.namespace,
                key = crate::text::printable(&name.key),
                "a value cannot be read, so its slot cannot be copied until it is removed or put again"
            );
            map.slot_of(name.hash())
        };
        Some(damaged.into_iter().map(report).collect())
    }

    /// Returns the keys whose values are damaged.
    async fn copy(
        &self,
        me: NodeNumber,
        node: NodeNumber,
        lesson: &Lesson,
        names: Vec<Name>,
    ) -> Option<Vec<Name>> {
        let _keys = self.lock_keys(names.iter().map(Name::hash).collect()).await;
        let values = join_all(names.iter().map(|name| self.holdings.export(name))).await;
        let (mut writes, mut damaged) = (Vec::with_capacity(names.len()), Vec::new());
        for (name, value) in names.into_iter().zip(values) {
            match value {
                Ok(None) => {}
                Ok(value) => writes.push(Write { name, value, index: 0 }),
                Err(_) => damaged.push(name),
            }
        }
        if writes.is_empty() {
            return Some(damaged);
        }
        let statuses =
            self.send_lesson(me, node, lesson, Content::Writes(None, writes.clone())).await?;
        for (write, status) in
            writes.into_iter().zip(statuses).filter(|(_, status)| status.is_failure())
        {
            damaged.push(Some(write.name).filter(|_| status == Status::Corrupt)?);
        }
        Some(damaged)
    }

    async fn send_lesson(
        &self,
        me: NodeNumber,
        node: NodeNumber,
        lesson: &Lesson,
        content: Content<Value<W>>,
    ) -> Option<Vec<Status>> {
        loop {
            let unchanged = |map: &Map, slot, &(term, holder): &(u64, Holder)| {
                map.slot(slot).term == term && map.slot(slot).holder(node) == Some(&holder)
            };
            let map = self
                .map()
                .filter(|map| lesson.iter().all(|(&slot, place)| unchanged(map, slot, place)))?;
            match self.deliver(&map, me, node, content.clone()).await {
                Delivery::Answered(statuses) => return Some(statuses),
                Delivery::Again => {}
                Delivery::Uncertain => return None,
            }
        }
    }

    /// The slots stay paused until it is certain whether the map has changed.
    async fn hand_over(&self, map: &Map, slots: &[SlotId]) {
        self.state.write().paused.extend(slots);
        loop {
            let unlocked = self.unlocked.notified();
            let busy = {
                let state = self.state();
                state.locked.iter().any(|&hash| state.paused.contains(&map.slot_of(hash)))
            };
            if !busy {
                break;
            }
            unlocked.await;
        }
        self.update_own(|map, me| map.hand_over(me, slots)).await;
        self.state.write().paused.clear();
    }
}
