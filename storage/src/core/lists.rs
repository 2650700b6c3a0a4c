//! Queues of entry ids. An id is in at most one.
//!
//! The links are in one vector, at 8 bytes an entry.

use super::index::EntryId;
use super::side_table;
use std::collections::BTreeMap;

/// In a link, it stands for the list's own end.
const END: EntryId = EntryId::MAX;

#[derive(Debug, Clone, Copy)]
struct Link {
    older: EntryId,
    newer: EntryId,
}

const EMPTY: Link = Link { older: END, newer: END };

#[derive(Debug, Default)]
pub struct Lists {
    links: Vec<Link>,
    /// Each list is a ring through its end. The end's `newer` is the oldest entry.
    ends: Vec<Link>,
}

impl Lists {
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

    pub fn make_oldest(&mut self, list: usize, id: EntryId) {
        self.remove(list, id);
        let link = Link { older: END, newer: self.ends[list].newer };
        self.links[id as usize] = link;
        self.link(list, link.newer).older = id;
        self.ends[list].newer = id;
    }

    pub fn oldest(&self, list: usize) -> Option<EntryId> {
        Some(self.ends.get(list)?.newer).filter(|&id| id != END)
    }

    #[inline]
    pub fn remove(&mut self, list: usize, id: EntryId) {
        let Link { older, newer } = self.links[id as usize];
        self.link(list, older).newer = newer;
        self.link(list, newer).older = older;
    }

    fn link(&mut self, list: usize, id: EntryId) -> &mut Link {
        if id == END { &mut self.ends[list] } else { &mut self.links[id as usize] }
    }

    /// Every entry with its list. It is for checks, and panics if the links are broken.
    pub fn members(&self) -> BTreeMap<EntryId, Option<usize>> {
        let mut members = BTreeMap::new();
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
