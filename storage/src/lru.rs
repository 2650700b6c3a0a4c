//! Exact least-recently-used order over entry ids, in one or more lists. An id is in at most one.
//!
//! The links sit in one vector, at 8 bytes an entry. The `lru` crate would take about 70 of the
//! 200 bytes that the index may spend on an object.

use crate::heap;
use crate::index::EntryId;
use foldhash::HashMap;
use std::collections::BTreeMap;

const NONE: EntryId = EntryId::MAX;

#[derive(Debug, Clone, Copy)]
struct Link {
    older: EntryId,
    newer: EntryId,
}

#[derive(Debug)]
pub struct Lru {
    links: Vec<Link>,
    /// Each list is a ring through its end: newer than that is the oldest entry.
    ends: Vec<Link>,
    /// Entries that could not be evicted when their turn came, each with its place in line.
    set_aside: HashMap<EntryId, u64>,
    /// Those of them that can again, by list and place. They are older than all in their list.
    overdue: BTreeMap<(usize, u64), EntryId>,
    next_place: u64,
}

impl Lru {
    pub fn new(lists: usize) -> Self {
        Self {
            links: Vec::new(),
            ends: vec![Link { older: NONE, newer: NONE }; lists],
            set_aside: HashMap::default(),
            overdue: BTreeMap::new(),
            next_place: 0,
        }
    }

    /// The list may be a new one.
    #[inline]
    pub fn insert(&mut self, list: usize, id: EntryId) {
        if self.ends.len() <= list {
            self.ends.resize(list + 1, Link { older: NONE, newer: NONE });
        }
        let link = Link { older: self.ends[list].older, newer: NONE };
        heap::extend_to(&mut self.links, id, link);
        self.links[id as usize] = link;
        self.link(list, link.older).newer = id;
        self.ends[list].older = id;
    }

    pub fn touch(&mut self, list: usize, id: EntryId) {
        self.remove(list, id);
        self.insert(list, id);
    }

    #[inline]
    pub fn remove(&mut self, list: usize, id: EntryId) {
        // An entry that is set aside links to itself.
        if self.links[id as usize].older != id {
            self.unlink(list, id);
        } else if let Some(place) = self.set_aside.remove(&id) {
            self.overdue.remove(&(list, place));
        }
    }

    /// The oldest entry that has not been passed over.
    pub fn candidate(&self, list: usize) -> Option<EntryId> {
        let overdue = self.overdue.range((list, 0)..(list + 1, 0)).next().map(|(_, &id)| id);
        overdue.or(Some(self.ends.get(list)?.newer).filter(|&id| id != NONE))
    }

    /// Passes over a candidate until [`Lru::release`], without changing its age.
    pub fn pass_over(&mut self, list: usize, id: EntryId) {
        if let Some(&place) = self.set_aside.get(&id) {
            self.overdue.remove(&(list, place));
            return;
        }
        self.unlink(list, id);
        self.links[id as usize].older = id;
        self.set_aside.insert(id, self.next_place);
        self.next_place += 1;
    }

    pub fn release(&mut self, list: usize, id: EntryId) {
        if let Some(&place) = self.set_aside.get(&id) {
            self.overdue.insert((list, place), id);
        }
    }

    fn unlink(&mut self, list: usize, id: EntryId) {
        let Link { older, newer } = self.links[id as usize];
        self.link(list, older).newer = newer;
        self.link(list, newer).older = older;
    }

    fn link(&mut self, list: usize, id: EntryId) -> &mut Link {
        if id == NONE { &mut self.ends[list] } else { &mut self.links[id as usize] }
    }
}
