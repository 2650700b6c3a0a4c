//! Entries in line for eviction, in one or more scopes that each have a policy.

use super::Policy;
use super::adaptive::Adaptive;
use super::recency::Recency;
use super::rule::{CLASSES, KeyHash, Mark, Rule, Use};
use crate::heap;
use crate::index::EntryId;
use crate::lru::Lru;

#[derive(Debug)]
struct Scope {
    policy: Policy,
    rule: Box<dyn Rule>,
    len: u64,
    /// A bit for each class that may have a candidate.
    occupied: u32,
}

/// An entry is in at most one scope.
#[derive(Debug)]
pub struct Order {
    lists: Lru,
    /// It grows only for marks that are not plain.
    marks: Vec<Mark>,
    scopes: Vec<Scope>,
    /// The entry whose removal will be an eviction.
    victim: Option<EntryId>,
}

fn list(scope: usize, class: usize) -> usize {
    scope * CLASSES + class
}

impl Order {
    /// With the scope 0, under LRU.
    pub fn new() -> Self {
        let mut order =
            Self { lists: Lru::new(0), marks: Vec::new(), scopes: Vec::new(), victim: None };
        order.set_policy(0, Policy::Lru);
        order
    }

    /// Opens the scope if it is new. No entry moves: the new policy ranks the old one's marks.
    pub fn set_policy(&mut self, scope: usize, policy: Policy) {
        while self.scopes.len() <= scope {
            let rule = Box::new(Recency::default());
            self.scopes.push(Scope { policy: Policy::Lru, rule, len: 0, occupied: 0 });
        }
        let scope = &mut self.scopes[scope];
        if std::mem::replace(&mut scope.policy, policy) != policy {
            let since = scope.rule.now();
            scope.rule = match policy {
                Policy::Lru => Box::new(Recency { since }),
                Policy::Adaptive => Box::new(Adaptive::after(since)),
            };
        }
    }

    pub fn insert(&mut self, scope: usize, id: EntryId, cause: Use, key: KeyHash<'_>) {
        let Scope { rule, len, .. } = &mut self.scopes[scope];
        *len += 1;
        let mark = rule.add(key, cause, *len);
        self.link(scope, id, mark);
    }

    pub fn touch(&mut self, scope: usize, id: EntryId, cause: Use) {
        let before = self.unlink(scope, id);
        let mark = self.scopes[scope].rule.touch(id, before, cause);
        self.link(scope, id, mark);
    }

    /// Says that the entry is about to be removed for want of room, and might have had more uses.
    pub fn condemn(&mut self, id: EntryId) {
        self.victim = Some(id);
    }

    pub fn remove(&mut self, scope: usize, id: EntryId, key: KeyHash<'_>) {
        let mark = self.unlink(scope, id);
        let evicted = self.victim.take() == Some(id);
        let Scope { rule, len, .. } = &mut self.scopes[scope];
        *len -= 1;
        rule.remove(id, mark, evicted.then_some(key));
    }

    /// The entry that should go next, of those that have not been passed over. One that is
    /// `unready` to go is picked only if the oldest of every class is.
    pub fn candidate(
        &mut self,
        scope: usize,
        unready: impl Fn(EntryId) -> bool,
    ) -> Option<EntryId> {
        let mut left = self.scopes[scope].occupied;
        let mut best = None;
        if left == 1 {
            return self.lists.candidate(list(scope, 0));
        }
        while left != 0 {
            let class = left.trailing_zeros() as usize;
            left &= left - 1;
            let Some(id) = self.lists.candidate(list(scope, class)) else {
                self.scopes[scope].occupied &= !(1 << class);
                continue;
            };
            let ranked = (unready(id), self.scopes[scope].rule.rank(self.mark(id)), class, id);
            best = Some(best.map_or(ranked, |best| ranked.min(best)));
        }
        best.map(|(.., id)| id)
    }

    /// Passes over a candidate until [`Order::release`], without changing its age.
    pub fn pass_over(&mut self, scope: usize, id: EntryId) {
        self.lists.pass_over(list(scope, self.mark(id).class()), id);
    }

    pub fn release(&mut self, scope: usize, id: EntryId) {
        let class = self.mark(id).class();
        self.lists.release(list(scope, class), id);
        self.scopes[scope].occupied |= 1 << class;
    }

    fn mark(&self, id: EntryId) -> Mark {
        self.marks.get(id as usize).copied().unwrap_or(Mark::PLAIN)
    }

    #[inline]
    fn link(&mut self, scope: usize, id: EntryId, mark: Mark) {
        if mark != Mark::PLAIN {
            heap::extend_to(&mut self.marks, id, Mark::PLAIN);
        }
        if let Some(own) = self.marks.get_mut(id as usize) {
            *own = mark;
        }
        self.lists.insert(list(scope, mark.class()), id);
        self.scopes[scope].occupied |= 1 << mark.class();
    }

    #[inline]
    fn unlink(&mut self, scope: usize, id: EntryId) -> Mark {
        let mark = self.mark(id);
        self.lists.remove(list(scope, mark.class()), id);
        mark
    }
}
