//! What a match of a prefix means for eviction.
//!
//! A match uses all the keys that it names, as one run. The gets and puts that follow it are linked
//! to it by their keys, so they may come from any client, in any number of calls. A get of an entry
//! that it has used is no further use, and the put of a key that it has missed takes that key's place
//! in its run.

use super::store_guard::StoreGuard;
use crate::core::eviction::class::Prompt;
use crate::core::eviction::{Run, UsageFields};
use crate::core::index::{EntryId, Expects, LOOKUP_GROUP};
use crate::core::store::learning::namespace_hash;
use tensortier_common::Tier;
use tensortier_common::cache::{MissCause, Usage, Use};

/// The plans of this many keys take 2 MiB.
const MAX_PLANS: u64 = 5 << 15;

/// A key of a match.
#[derive(Clone, Copy)]
enum Named {
    Here(EntryId),
    /// With its hash.
    Absent(u64),
}

impl StoreGuard<'_> {
    /// Makes the next matches, gets and puts part of a run that earlier store calls have begun.
    pub fn continue_run(&mut self, run: Run) {
        self.run = run;
    }

    /// The run so far, for the next store call of the same client's call.
    pub fn run(&self) -> Run {
        self.run.clone()
    }

    /// The last use of an entry of this store.
    pub fn usage(&mut self, key: &[u8]) -> Option<Usage> {
        self.find(key).map(|id| self.store.usage(id))
    }

    /// Why a lone store lacks a key.
    pub fn miss_cause(&self, key: &[u8]) -> MissCause {
        let hash = self.generation.map(|generation| self.store.history_hash(generation, key));
        let recalled = hash.and_then(|hash| self.store.recall(hash));
        recalled.map_or(MissCause::NeverStored, |(_, cause)| cause)
    }

    /// Counts a match of up to 1,024 keys, with those after its first miss, and returns each key's new
    /// usage. A longer match takes several store calls with one [`Run`].
    ///
    /// `elsewhere` is empty on a lone node. In a cluster it has, at the position of each key that is
    /// not here, what that key's owner has recalled. It may be shorter than `keys`.
    ///
    /// A match does not create its namespace. If there is none, or if it is not a cache, nothing is
    /// counted and the usages are the default.
    pub fn use_prefix(&mut self, keys: &[&[u8]], elsewhere: &[Option<Usage>]) -> Vec<Usage> {
        let Some(generation) = self.generation.filter(|_| self.is_cache() && !keys.is_empty())
        else {
            return vec![Usage::default(); keys.len()];
        };
        let mut named = Vec::with_capacity(keys.len());
        for group in keys.chunks(LOOKUP_GROUP) {
            self.prefetch(group.iter().copied());
            for key in group {
                named.push(match self.find(key) {
                    Some(id) => Named::Here(id),
                    None => Named::Absent(self.store.history_hash(generation, key)),
                });
            }
        }
        let store = &mut *self.store;
        store.learning.has_matches = true;
        let last_use = |(position, &key): (usize, &Named)| match key {
            Named::Here(id) => Some(store.usage(id)),
            Named::Absent(_) if store.is_history_shared() => *elsewhere.get(position)?,
            Named::Absent(hash) => store.recall(hash).map(|(usage, _)| usage),
        };
        let before: Vec<_> = named.iter().enumerate().map(last_use).collect();
        before.iter().flatten().for_each(|&usage| store.learning.history.catch_up_with(usage));
        let prompt = Prompt::new(&before, store.clock() + 1, self.run.matched_class);
        let asked_in = Some(namespace_hash(self.namespace.name));
        let (time, first_depth) = store.next_in(&mut self.run, None);
        let mut usages = Vec::with_capacity(keys.len());
        for (position, (key, before)) in named.into_iter().zip(before).enumerate() {
            let count = before.map_or(0, Usage::count) + 1;
            let depth = first_depth.saturating_add(position as u32);
            let usage = Usage::new(time, depth, count, prompt.class(position, count));
            match key {
                Named::Here(id) => {
                    store.use_entry(id, usage, asked_in, Tier::Gpu);
                    store.index[id].set_expects(Expects::Match);
                }
                Named::Absent(hash) => {
                    store.use_absent(Use { hash, usage, asked_in });
                    store.learning.plans.insert(hash, usage, 1, MAX_PLANS);
                }
            }
            usages.push(usage);
        }
        self.run = Run::after(usages[keys.len() - 1], store.clock());
        store.end_epoch_if_over();
        usages
    }

    /// [`Self::use_prefix`] for keys that continue `run`, which it advances past them.
    pub fn use_prefix_in(
        &mut self,
        run: &mut Run,
        keys: &[&[u8]],
        elsewhere: &[Option<Usage>],
    ) -> Vec<Usage> {
        self.continue_run(run.clone());
        let usages = self.use_prefix(keys, elsewhere);
        *run = self.run();
        usages
    }

    /// Gives an entry the usage that another node's match has chosen for it. That node reports the use,
    /// and the get that follows is none. Returns whether the key is here.
    pub fn use_as(&mut self, key: &[u8], usage: Usage) -> bool {
        let Some(id) = self.find(key).filter(|_| self.is_cache()) else { return false };
        self.store.learning.history.catch_up_with(usage);
        if self.store.usage(id).is_older_than(usage) {
            self.store.move_use(id, usage, Tier::Gpu);
        }
        self.store.index[id].set_expects(Expects::Match);
        true
    }
}
