//! Chooses each slot's targets in proportion to the nodes' capacities, and moves as few slots as it
//! can.
//!
//! Hashing would need no state in the map. But with only a few slots for each of 1,000 nodes, it
//! gives some nodes twice their share and others none.

use super::cluster_map::Map;
use super::member::{Drain, Member};
use super::slot::SlotId;
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::cluster::NodeNumber;
use xxhash_rust::xxh3::xxh3_64;

/// A node that may be given slots. A [`Plan`] refers to it by its index in `candidates`.
struct Candidate {
    node: NodeNumber,
    weight: f64,
    slots: Vec<usize>,
    /// How many of those slots have this node as their first target.
    primaries: usize,
}

impl Candidate {
    /// Slots per byte of capacity, if the node had `more` additional slots.
    fn load(&self, more: usize) -> f64 {
        (self.slots.len() + more) as f64 / self.weight
    }
}

/// An assignment of slots to candidates, which the methods improve step by step.
struct Plan {
    candidates: Vec<Candidate>,
    /// For each slot, the candidates that it is assigned to.
    targets: Vec<Vec<usize>>,
    /// For each slot, the candidates that already have some of its data.
    holders: Vec<Vec<usize>>,
}

/// A pseudo-random number that breaks ties. It makes a node share its slots with many other nodes,
/// so that a repair draws on all of them.
fn scatter(slot: usize, node: NodeNumber) -> u64 {
    xxh3_64(&((slot as u64) << 16 | u64::from(node)).to_le_bytes())
}

impl Plan {
    fn assign(&mut self, slot: usize, candidate: usize) {
        self.targets[slot].push(candidate);
        self.candidates[candidate].slots.push(slot);
    }

    fn reassign(&mut self, slot: usize, from: usize, to: usize) {
        for target in &mut self.targets[slot] {
            if *target == from {
                *target = to;
            }
        }
        self.candidates[from].slots.retain(|&other| other != slot);
        self.candidates[to].slots.push(slot);
    }

    /// Whether moving one slot would lower the higher of the two nodes' loads.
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
                let busiest = *busiest.expect("the slot has too many targets");
                self.targets[slot].retain(|&other| other != busiest);
                self.candidates[busiest].slots.retain(|&other| other != slot);
            }
            while self.targets[slot].len() < copies {
                let is_free = |it: &usize| !self.targets[slot].contains(it);
                let mut holders = self.holders[slot].iter().copied().filter(is_free);
                let holder = holders.find(|&it| self.candidates[it].load(0) < even_load);
                let tie_breaker = |it: usize| scatter(slot, self.candidates[it].node);
                let emptiest = || {
                    let free = (0..self.candidates.len()).filter(is_free);
                    free.min_by(|&a, &b| {
                        self.by_load(a, b, 1).then_with(|| tie_breaker(a).cmp(&tie_breaker(b)))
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
                // The most recently added target is the one that replaced the holder.
                let mut targets = self.targets[slot].iter().rev().copied();
                let donor = targets.find(|&donor| self.evens_out(donor, holder));
                if let Some(donor) = donor.filter(|_| !self.targets[slot].contains(&holder)) {
                    self.reassign(slot, donor, holder);
                }
            }
        }
    }

    /// Moves slots from the most loaded nodes to the least loaded, for as long as that helps.
    fn even_out(&mut self) {
        let mut receivers: Vec<usize> = (0..self.candidates.len()).collect();
        while let Some(&to) = receivers.iter().min_by(|&&a, &&b| self.by_load(a, b, 1)) {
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
                let mut rotated = slots[start..].iter().chain(&slots[..start]);
                rotated.find(|&&slot| !self.targets[slot].contains(&to)).map(|&slot| (slot, from))
            };
            match donors.iter().find_map(movable) {
                Some((slot, from)) => self.reassign(slot, from, to),
                // This node already has every slot that the others could give it.
                None => receivers.retain(|&other| other != to),
            }
        }
    }

    /// Reorders each slot's targets, so that the primaries are spread too.
    fn spread_primaries(&mut self) {
        for first in self.targets.iter().filter_map(|targets| targets.first()) {
            self.candidates[*first].primaries += 1;
        }
        let mut changed = true;
        while changed {
            changed = false;
            for targets in &mut self.targets {
                for place in 1..targets.len() {
                    let first = &self.candidates[targets[0]];
                    let other = &self.candidates[targets[place]];
                    if (other.primaries + 1) as f64 / other.weight
                        < first.primaries as f64 / first.weight
                    {
                        self.candidates[targets[0]].primaries -= 1;
                        self.candidates[targets[place]].primaries += 1;
                        targets.swap(0, place);
                        changed = true;
                    }
                }
            }
        }
    }
}

impl Map {
    /// The nodes that may be given slots. Draining nodes count only if there are too few others.
    fn candidates(&self) -> Vec<Candidate> {
        let select = |is_eligible: &dyn Fn(&Member) -> bool| -> Vec<_> {
            let members = self.nodes.iter().filter(|(_, member)| is_eligible(member));
            let describe = |(&node, member): (&NodeNumber, &Arc<Member>)| Candidate {
                node,
                weight: member.weight.max(1) as f64,
                slots: Vec::new(),
                primaries: 0,
            };
            members.map(describe).collect()
        };
        let staying = select(&|member| !member.replaced && member.drain == Drain::No);
        if staying.len() >= self.replicas.into() {
            return staying;
        }
        let unforced = select(&|member| !member.replaced && member.drain != Drain::Forced);
        if unforced.is_empty() { select(&|member| member.up) } else { unforced }
    }

    /// Recomputes the targets of all slots, starting from the current ones.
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
            for &candidate in slot.targets.iter().filter_map(|node| index.get(node)) {
                plan.assign(id, candidate);
            }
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
