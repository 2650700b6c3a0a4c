//! Entries in eviction order, in one or more scopes that each have a policy.

use super::adaptive::Adaptive;
use super::policy::{Access, CLASSES, EvictionPolicy, KeyHash, Mark, Policy};
use super::recency::Recency;
use crate::core::index::EntryId;
use crate::core::lru::Lru;
use crate::core::side_table;
use std::collections::BTreeMap;

#[derive(Debug)]
struct Scope {
    setting: Policy,
    policy: Box<dyn EvictionPolicy>,
    len: u64,
    /// A bit for each class that may have a candidate.
    occupied: u32,
}

/// Entries compete only with those of their own scope. An entry is in at most one.
#[derive(Debug)]
pub struct Order {
    /// One list for each class of each scope.
    lists: Lru,
    /// By entry id. It grows only for marks that are not plain.
    marks: Vec<Mark>,
    scopes: Vec<Scope>,
}

fn list(scope: usize, class: usize) -> usize {
    scope * CLASSES + class
}

impl Default for Order {
    /// It has the scope 0, under LRU.
    fn default() -> Self {
        let mut order = Self { lists: Lru::default(), marks: Vec::new(), scopes: Vec::new() };
        order.set_policy(0, Policy::Lru);
        order
    }
}

impl Order {
    /// Creates the scope if it is new. No entry moves, since the new policy ranks the old one's marks.
    pub fn set_policy(&mut self, scope: usize, setting: Policy) {
        while self.scopes.len() <= scope {
            let policy = Box::new(Recency::default());
            self.scopes.push(Scope { setting: Policy::Lru, policy, len: 0, occupied: 0 });
        }
        let scope = &mut self.scopes[scope];
        if std::mem::replace(&mut scope.setting, setting) != setting {
            let since = scope.policy.now();
            scope.policy = match setting {
                Policy::Lru => Box::new(Recency { since }),
                Policy::Adaptive => Box::new(Adaptive::after(since)),
            };
        }
    }

    pub fn insert(&mut self, scope: usize, id: EntryId, access: Access, key: KeyHash<'_>) {
        let Scope { policy, len, .. } = &mut self.scopes[scope];
        *len += 1;
        let mark = policy.add(key, access, *len);
        self.link(scope, id, mark);
    }

    pub fn touch(&mut self, scope: usize, id: EntryId, access: Access) {
        let before = self.unlink(scope, id);
        let mark = self.scopes[scope].policy.touch(id, before, access);
        self.link(scope, id, mark);
    }

    /// Tells the policy that the entry is evicted. The caller then removes it like any other entry.
    pub fn note_eviction(&mut self, scope: usize, id: EntryId, key: KeyHash<'_>) {
        let mark = self.mark(id);
        self.scopes[scope].policy.remove(id, mark, Some(key));
        if mark != Mark::PLAIN {
            // With a plain mark, the policy is not told of the entry's removal a second time.
            self.unlink(scope, id);
            self.link(scope, id, Mark::PLAIN);
        }
    }

    pub fn remove(&mut self, scope: usize, id: EntryId) {
        let mark = self.unlink(scope, id);
        let scope = &mut self.scopes[scope];
        scope.len -= 1;
        if mark != Mark::PLAIN {
            scope.policy.remove(id, mark, None);
        }
    }

    /// The entry to evict next, of those that are not being passed over. One that `is_costly` to evict
    /// is picked only if the oldest entry of every class is.
    pub fn candidate(
        &mut self,
        scope: usize,
        is_costly: impl Fn(EntryId) -> bool,
    ) -> Option<EntryId> {
        let mut left = self.scopes[scope].occupied;
        let mut best = None;
        if left == 1 {
            return self.lists.oldest(list(scope, 0));
        }
        while left != 0 {
            let class = left.trailing_zeros() as usize;
            left &= left - 1;
            let Some(id) = self.lists.oldest(list(scope, class)) else {
                self.scopes[scope].occupied &= !(1 << class);
                continue;
            };
            let ranked = (is_costly(id), self.scopes[scope].policy.rank(self.mark(id)), class, id);
            best = Some(best.map_or(ranked, |best| ranked.min(best)));
        }
        best.map(|(.., id)| id)
    }

    /// Hides a candidate until [`Order::release`], without changing its age.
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
            side_table::extend_to(&mut self.marks, id, Mark::PLAIN);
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

    /// Every entry with its scope, or with `None` while it is being passed over. It is for checks, and
    /// panics if an entry could never become a candidate.
    pub fn members(&self) -> BTreeMap<EntryId, Option<usize>> {
        let mut members = self.lists.members();
        assert_eq!(members.len() as u64, self.scopes.iter().map(|scope| scope.len).sum::<u64>());
        for (&id, list) in &mut members {
            let Some(list) = list else { continue };
            let scope = *list / CLASSES;
            assert_eq!(*list % CLASSES, self.mark(id).class());
            assert_ne!(self.scopes[scope].occupied & 1 << self.mark(id).class(), 0);
            *list = scope;
        }
        members
    }
}
