//! Chooses each slot's targets: in proportion to the nodes' capacities, and changing as few as it can.
//!
//! Hashing would need no state, but with a few slots for each of 1,000 nodes it leaves some nodes
//! twice their share and others none.

use super::{Drain, Map, Member, SlotId};
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::cluster::NodeNumber;
use xxhash_rust::xxh3::xxh3_64;

/// A node that slots may go to. Others refer to it by its index.
struct Candidate {
    node: NodeNumber,
    weight: f64,
    slots: Vec<usize>,
    /// How many of them have it as their first target.
    leads: usize,
}

impl Candidate {
    fn load(&self, more: usize) -> f64 {
        (self.slots.len() + more) as f64 / self.weight
    }
}

struct Plan {
    candidates: Vec<Candidate>,
    /// By slot.
    targets: Vec<Vec<usize>>,
    /// By slot, the candidates that have some of its data already.
    holders: Vec<Vec<usize>>,
}

/// Mixes slots and nodes, so that a node shares its slots with many others and repairs from all.
fn scatter(slot: usize, node: NodeNumber) -> u64 {
    xxh3_64(&((slot as u64) << 16 | u64::from(node)).to_le_bytes())
}

impl Plan {
    fn assign(&mut self, slot: usize, candidate: usize) {
        self.targets[slot].push(candidate);
        self.candidates[candidate].slots.push(slot);
    }

    fn reassign(&mut self, slot: usize, from: usize, to: usize) {
        self.targets[slot].iter_mut().filter(|it| **it == from).for_each(|it| *it = to);
        self.candidates[from].slots.retain(|&other| other != slot);
        self.candidates[to].slots.push(slot);
    }

    fn evens_out(&self, from: usize, to: usize) -> bool {
        self.candidates[to].load(1) < self.candidates[from].load(0)
    }

    fn by_load(&self, a: usize, b: usize, more: usize) -> std::cmp::Ordering {
        self.candidates[a].load(more).total_cmp(&self.candidates[b].load(more))
    }

    /// Gives each slot exactly `copies` targets.
    fn fill(&mut self, copies: usize) {
        let total_weight: f64 = self.candidates.iter().map(|it| it.weight).sum();
        let even_load = (self.targets.len() * copies) as f64 / total_weight;
        for slot in 0..self.targets.len() {
            while self.targets[slot].len() > copies {
                let busiest = self.targets[slot].iter().max_by(|&&a, &&b| self.by_load(a, b, 0));
                let busiest = *busiest.expect("there are some");
                self.targets[slot].retain(|&other| other != busiest);
                self.candidates[busiest].slots.retain(|&other| other != slot);
            }
            while self.targets[slot].len() < copies {
                let is_free = |it: &usize| !self.targets[slot].contains(it);
                let mut holders = self.holders[slot].iter().copied().filter(is_free);
                let holder = holders.find(|&it| self.candidates[it].load(0) < even_load);
                let mixed = |it: usize| scatter(slot, self.candidates[it].node);
                let emptiest = || {
                    let free = (0..self.candidates.len()).filter(is_free);
                    free.min_by(|&a, &b| {
                        self.by_load(a, b, 1).then_with(|| mixed(a).cmp(&mixed(b)))
                    })
                };
                self.assign(slot, holder.or_else(emptiest).expect("there are enough candidates"));
            }
        }
    }

    /// Gives slots back to nodes that still have their data, where that evens the load out.
    fn return_to_holders(&mut self) {
        for slot in 0..self.targets.len() {
            for holder in self.holders[slot].clone() {
                // The latest target is the one that replaced it.
                let mut targets = self.targets[slot].iter().rev().copied();
                let donor = targets.find(|&donor| self.evens_out(donor, holder));
                if let Some(donor) = donor.filter(|_| !self.targets[slot].contains(&holder)) {
                    self.reassign(slot, donor, holder);
                }
            }
        }
    }

    /// Moves slots from the fullest nodes to the emptiest, for as long as that helps.
    fn even_out(&mut self) {
        let mut takers: Vec<usize> = (0..self.candidates.len()).collect();
        while let Some(&to) = takers.iter().min_by(|&&a, &&b| self.by_load(a, b, 1)) {
            let mut donors: Vec<_> =
                (0..self.candidates.len()).filter(|&from| self.evens_out(from, to)).collect();
            if donors.is_empty() {
                return;
            }
            donors.sort_by(|&a, &b| self.by_load(b, a, 0));
            let node = self.candidates[to].node;
            let movable = |&from: &usize| {
                let slots = &self.candidates[from].slots;
                let start = scatter(slots.len(), node) as usize % slots.len();
                let mut in_turn = slots[start..].iter().chain(&slots[..start]);
                in_turn.find(|&&slot| !self.targets[slot].contains(&to)).map(|&slot| (slot, from))
            };
            match donors.iter().find_map(movable) {
                Some((slot, from)) => self.reassign(slot, from, to),
                // It has every slot that the others could give.
                None => takers.retain(|&other| other != to),
            }
        }
    }

    /// Reorders each slot's targets, so that the primaries are spread too.
    fn spread_primaries(&mut self) {
        for first in self.targets.iter().filter_map(|targets| targets.first()) {
            self.candidates[*first].leads += 1;
        }
        let mut changed = true;
        while std::mem::take(&mut changed) {
            for targets in &mut self.targets {
                for place in 1..targets.len() {
                    let first = &self.candidates[targets[0]];
                    let other = &self.candidates[targets[place]];
                    if (other.leads + 1) as f64 / other.weight < first.leads as f64 / first.weight {
                        self.candidates[targets[0]].leads -= 1;
                        self.candidates[targets[place]].leads += 1;
                        targets.swap(0, place);
                        changed = true;
                    }
                }
            }
        }
    }
}

impl Map {
    /// The nodes that slots may go to. Draining ones count only where there are too few others.
    fn candidates(&self) -> Vec<Candidate> {
        let pick = |admits: &dyn Fn(&Member) -> bool| -> Vec<_> {
            let members = self.nodes.iter().filter(|(_, member)| admits(member));
            let describe = |(&node, member): (&NodeNumber, &Arc<Member>)| Candidate {
                node,
                weight: member.weight.max(1) as f64,
                slots: Vec::new(),
                leads: 0,
            };
            members.map(describe).collect()
        };
        let staying = pick(&|member| !member.replaced && member.drain == Drain::No);
        if staying.len() >= self.replicas.into() {
            return staying;
        }
        let unforced = pick(&|member| !member.replaced && member.drain != Drain::Forced);
        if unforced.is_empty() { pick(&|member| member.up) } else { unforced }
    }

    pub(super) fn place_slots(&mut self) {
        let candidates = self.candidates();
        let index: BTreeMap<NodeNumber, usize> =
            candidates.iter().map(|it| it.node).zip(0..).collect();
        let copies = candidates.len().min(self.replicas.into());
        let holders = self.slots.iter().map(|slot| {
            slot.copies.iter().filter_map(|copy| index.get(&copy.node).copied()).collect()
        });
        let targets = vec![Vec::new(); self.slots.len()];
        let mut plan = Plan { candidates, targets, holders: holders.collect() };
        for (id, slot) in self.slots.iter().enumerate() {
            slot.targets
                .iter()
                .filter_map(|node| index.get(node))
                .for_each(|&it| plan.assign(id, it));
        }
        plan.fill(copies);
        plan.return_to_holders();
        plan.even_out();
        plan.spread_primaries();
        for (id, targets) in (0..).zip(&plan.targets) {
            let targets = targets.iter().map(|&it| plan.candidates[it].node);
            if !targets.clone().eq(self.slot(id as SlotId).targets.iter().copied()) {
                self.slot_mut(id).targets = targets.collect();
            }
        }
    }
}
