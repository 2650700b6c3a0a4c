//! Exact least-recently-used order over entry ids.
//!
//! The links sit in one vector, at 8 bytes an entry. The `lru` crate would take about 70 of the
//! 200 bytes that the index may spend on an object.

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
    oldest: EntryId,
    newest: EntryId,
    /// Entries that were pinned when their turn came, each with its place in line.
    set_aside: HashMap<EntryId, u64>,
    /// Those of them that have been unpinned since. They are older than all in the list.
    overdue: BTreeMap<u64, EntryId>,
    next_place: u64,
}

impl Default for Lru {
    fn default() -> Self {
        Self {
            links: Vec::new(),
            oldest: NONE,
            newest: NONE,
            set_aside: HashMap::default(),
            overdue: BTreeMap::new(),
            next_place: 0,
        }
    }
}

impl Lru {
    pub fn insert(&mut self, id: EntryId) {
        let link = Link { older: self.newest, newer: NONE };
        if self.links.len() <= id as usize {
            self.links.resize(id as usize + 1, link);
        }
        self.links[id as usize] = link;
        *self.newer_than(link.older) = id;
        self.newest = id;
    }

    pub fn touch(&mut self, id: EntryId) {
        self.remove(id);
        self.insert(id);
    }

    pub fn remove(&mut self, id: EntryId) {
        // An entry that is set aside links to itself.
        if self.links[id as usize].older != id {
            self.unlink(id);
        } else if let Some(place) = self.set_aside.remove(&id) {
            self.overdue.remove(&place);
        }
    }

    /// The next entry to evict.
    pub fn candidate(&self) -> Option<EntryId> {
        self.overdue.values().next().copied().or((self.oldest != NONE).then_some(self.oldest))
    }

    /// Passes over a pinned candidate until [`Lru::unpinned`], without changing its age.
    pub fn pass_over(&mut self, id: EntryId) {
        if let Some(place) = self.set_aside.get(&id) {
            self.overdue.remove(place);
            return;
        }
        self.unlink(id);
        self.links[id as usize].older = id;
        self.set_aside.insert(id, self.next_place);
        self.next_place += 1;
    }

    pub fn unpinned(&mut self, id: EntryId) {
        if let Some(&place) = self.set_aside.get(&id) {
            self.overdue.insert(place, id);
        }
    }

    fn unlink(&mut self, id: EntryId) {
        let Link { older, newer } = self.links[id as usize];
        *self.newer_than(older) = newer;
        *self.older_than(newer) = older;
    }

    fn newer_than(&mut self, id: EntryId) -> &mut EntryId {
        if id == NONE { &mut self.oldest } else { &mut self.links[id as usize].newer }
    }

    fn older_than(&mut self, id: EntryId) -> &mut EntryId {
        if id == NONE { &mut self.newest } else { &mut self.links[id as usize].older }
    }
}
