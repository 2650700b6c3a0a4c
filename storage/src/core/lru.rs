//! Exact least-recently-used order over entry ids, in one or more lists. An id is in at most one.
//!
//! The links are in one vector, at 8 bytes an entry. The `lru` crate would take about 70 of the
//! 200 bytes that the index may spend on an object.

use super::index::EntryId;
use super::side_table;
use foldhash::HashMap;
use std::collections::BTreeMap;

/// In a link, it stands for the list's own end.
const END: EntryId = EntryId::MAX;

#[derive(Debug, Clone, Copy)]
struct Link {
    older: EntryId,
    newer: EntryId,
}

const EMPTY: Link = Link { older: END, newer: END };

/// An entry that cannot be evicted when it is the oldest is *passed over*: it leaves the links, so
/// that later searches do not meet it again. Once it is *released*, it is older than all that are
/// linked.
#[derive(Debug, Default)]
pub struct Lru {
    links: Vec<Link>,
    /// Each list is a ring through its end. The end's `newer` is the oldest entry.
    ends: Vec<Link>,
    /// The entries that have been passed over, each with a number that keeps their order.
    passed_over: HashMap<EntryId, u64>,
    /// Those of them that have been released, by list and number.
    released: BTreeMap<(usize, u64), EntryId>,
    next_number: u64,
}

impl Lru {
    /// Adds an entry as the newest of a list, which need not exist yet.
    #[inline]
    pub fn insert(&mut self, list: usize, id: EntryId) {
        if self.ends.len() <= list {
            self.ends.resize(list + 1, EMPTY);
        }
        let link = Link { older: self.ends[list].older, newer: END };
        side_table::extend_to(&mut self.links, id, link);
        self.links[id as usize] = link;
        self.link(list, link.older).newer = id;
        self.ends[list].older = id;
    }

    pub fn make_newest(&mut self, list: usize, id: EntryId) {
        self.remove(list, id);
        self.insert(list, id);
    }

    pub fn make_oldest(&mut self, list: usize, id: EntryId) {
        self.remove(list, id);
        let link = Link { older: END, newer: self.ends[list].newer };
        self.links[id as usize] = link;
        self.link(list, link.newer).older = id;
        self.ends[list].newer = id;
    }

    #[inline]
    pub fn remove(&mut self, list: usize, id: EntryId) {
        // An entry that has been passed over links to itself.
        if self.links[id as usize].older != id {
            self.unlink(list, id);
        } else if let Some(number) = self.passed_over.remove(&id) {
            self.released.remove(&(list, number));
        }
    }

    /// The oldest entry that is not being passed over.
    pub fn oldest(&self, list: usize) -> Option<EntryId> {
        let released = self.released.range((list, 0)..(list + 1, 0)).next().map(|(_, &id)| id);
        released.or(Some(self.ends.get(list)?.newer).filter(|&id| id != END))
    }

    /// Hides the oldest entry from [`Lru::oldest`] until [`Lru::release`], without changing its age.
    pub fn pass_over(&mut self, list: usize, id: EntryId) {
        if let Some(&number) = self.passed_over.get(&id) {
            self.released.remove(&(list, number));
            return;
        }
        self.unlink(list, id);
        self.links[id as usize].older = id;
        self.passed_over.insert(id, self.next_number);
        self.next_number += 1;
    }

    /// It does nothing to an entry that is not being passed over.
    pub fn release(&mut self, list: usize, id: EntryId) {
        if let Some(&number) = self.passed_over.get(&id) {
            self.released.insert((list, number), id);
        }
    }

    fn unlink(&mut self, list: usize, id: EntryId) {
        let Link { older, newer } = self.links[id as usize];
        self.link(list, older).newer = newer;
        self.link(list, newer).older = older;
    }

    fn link(&mut self, list: usize, id: EntryId) -> &mut Link {
        if id == END { &mut self.ends[list] } else { &mut self.links[id as usize] }
    }

    /// Every entry with its list, or with `None` while it is being passed over. It is for checks, and
    /// panics if the links are broken.
    pub fn members(&self) -> BTreeMap<EntryId, Option<usize>> {
        let mut members: BTreeMap<_, _> = self.passed_over.keys().map(|&id| (id, None)).collect();
        for (&(list, _), &id) in &self.released {
            assert_eq!(members.insert(id, Some(list)), Some(None), "only {id} was released");
        }
        for (list, end) in self.ends.iter().enumerate() {
            let mut older = END;
            let mut id = end.newer;
            while id != END {
                assert_eq!(self.links[id as usize].older, older);
                assert_eq!(members.insert(id, Some(list)), None, "{id} is listed twice");
                older = id;
                id = self.links[id as usize].newer;
            }
            assert_eq!(end.older, older);
        }
        members
    }
}
