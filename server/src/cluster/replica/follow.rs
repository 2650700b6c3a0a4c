//! What a node does with its peers' messages, and with the slots that it has lost.

use super::{Replica, State, Value, World};
use crate::cluster::ports::{Answer, Apply, Content, Holdings, Message, Numbering, Write};
use std::convert::Infallible;
use tensortier_common::cluster::{Map, SlotId};

impl State {
    /// Whether a message is neither a repeat nor one that its sender has given up on.
    fn take_turn<V>(&mut self, apply: &Apply<V>) -> bool {
        let (epoch, incarnation, seen) = self.received.entry(apply.from).or_default();
        if *incarnation != apply.incarnation {
            if apply.epoch <= *epoch {
                return false;
            }
            (*epoch, *incarnation, *seen) = (apply.epoch, apply.incarnation, Numbering::default());
        }
        let Numbering { call, running } = &apply.numbering;
        if *call > seen.call {
            let unseen =
                running.iter().copied().filter(|&other| !seen.is_over(other) && other != seen.call);
            *seen = Numbering { call: *call, running: unseen.collect() };
            return true;
        }
        seen.running
            .iter()
            .position(|other| other == call)
            .map(|at| seen.running.remove(at))
            .is_some()
    }

    /// Why this node may not take a message about these slots, if it may not.
    fn objection<V>(
        &mut self,
        apply: &Apply<V>,
        slots: impl Fn(&Map) -> Vec<SlotId>,
    ) -> Option<Answer> {
        let (Some(map), Some(me), false) = (self.map.clone(), self.me, self.stopped) else {
            return Some(Answer::Failed);
        };
        if !self.take_turn(apply) {
            return Some(Answer::Failed);
        }
        if map.epoch < apply.epoch {
            return Some(Answer::NotYet(map.epoch));
        }
        let slots = slots(&map);
        let is_current = |&id: &SlotId| {
            let Some(slot) = map.slots.get(usize::from(id)) else { return false };
            map.primary(id) == Some(apply.from)
                && slot.term <= apply.epoch
                && slot.holder(me).is_some_and(|own| own.since <= apply.epoch)
        };
        if !slots.iter().all(is_current) {
            return Some(Answer::Outdated((*map).clone()));
        }
        slots.iter().any(|slot| self.dirty.contains(slot)).then_some(Answer::NotYet(map.epoch))
    }
}

impl<W: World> Replica<W> {
    pub async fn receive(&self, message: Message<Value<W>>) -> Answer {
        match message {
            Message::Ping => {}
            Message::Adopt(map) => self.adopt(map),
            Message::Apply(apply) => return self.follow(apply).await,
        }
        Answer::Done(Vec::new())
    }

    async fn follow(&self, apply: Apply<Value<W>>) -> Answer {
        let (caller, writes) = match &apply.content {
            Content::Writes(caller, writes) => (caller, writes),
            Content::Outcomes(slots, outcomes) => {
                let mut state = self.state.write();
                return state.objection(&apply, |_| slots.clone()).unwrap_or_else(|| {
                    state.outcomes.merge(outcomes.clone());
                    Answer::Done(Vec::new())
                });
            }
        };
        let mut statuses = self.holdings.vet(writes).await;
        let taken: Vec<usize> =
            (0..writes.len()).filter(|&at| !statuses[at].is_failure()).collect();
        let accepted: Vec<_> = taken.iter().map(|&at| writes[at].clone()).collect();
        {
            // Nothing may come between the checks and the change.
            let mut state = self.state.write();
            let slots = |map: &Map| {
                writes.iter().map(|write| map.slot_of(write.name.hash())).collect::<Vec<_>>()
            };
            if let Some(objection) = state.objection(&apply, slots) {
                return objection;
            }
            let slots = slots(state.map().expect("there was no objection"));
            taken
                .iter()
                .zip(self.holdings.apply(&accepted))
                .for_each(|(&at, status)| statuses[at] = status);
            if let Some(caller) = caller {
                state.outcomes.record(
                    caller,
                    taken.iter().map(|&at| (writes[at].index, slots[at], statuses[at])),
                );
            }
        }
        if self.holdings.settle(&accepted).await { Answer::Done(statuses) } else { Answer::Failed }
    }

    /// Nothing is written to a dirty slot, so one pass empties it.
    pub(super) async fn wipe_forever(&self) -> Infallible {
        loop {
            let (map, slots) = self
                .until(|state| {
                    state.map.clone().zip((!state.dirty.is_empty()).then(|| state.dirty.clone()))
                })
                .await;
            let mut cursor = Some(0);
            while let Some((names, next)) = cursor.map(|cursor| self.holdings.scan(cursor)) {
                let stale =
                    names.into_iter().filter(|(name, _)| slots.contains(&map.slot_of(name.hash())));
                let removals: Vec<_> =
                    stale.map(|(name, _)| Write { name, value: None, index: 0 }).collect();
                self.holdings.apply(&removals);
                cursor = next;
                tokio::task::yield_now().await;
            }
            let mut state = self.state.write();
            state.outcomes.keep_slots(|slot| !slots.contains(&slot));
            state.dirty.retain(|slot| !slots.contains(slot));
            self.changed.notify_waiters();
        }
    }
}
