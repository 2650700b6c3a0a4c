//! Who owns which part of the directory, now and since it was last complete.

use super::table::Pointer;
use crate::map::{Map, Rendezvous};
use std::sync::Arc;
use tensortier_common::cache::KeyId;
use tensortier_common::cluster::NodeNumber;

/// After this many views in a row that have not settled, every key counts as having moved.
const MAX_UNSETTLED_VIEWS: usize = 8;

/// The lowest stamp that a node gives under a map of this epoch. So the stamps of a node's next
/// process are higher than those of its last.
pub fn first_stamp(epoch: u64) -> u64 {
    epoch << 36
}

/// The nodes that take part in the directory, for as long as [`Map::owners_epoch`] stays the same.
pub struct View {
    /// The first map in which this node saw the view.
    pub map: Arc<Map>,
    owners: Rendezvous,
    epoch: u64,
}

impl View {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn owner(&self, id: KeyId) -> Option<NodeNumber> {
        self.owner_of(id.short())
    }

    /// The owner of the key whose id has this short form.
    pub fn owner_of(&self, short_id: u64) -> Option<NodeNumber> {
        self.owners.owner(short_id)
    }

    pub fn members(&self) -> impl Iterator<Item = NodeNumber> + Clone {
        self.map.nodes.iter().filter(|(_, member)| member.is_reachable()).map(|(&node, _)| node)
    }

    /// The member that learns when all have announced their entries.
    pub fn collector(&self) -> Option<NodeNumber> {
        self.members().next()
    }

    /// Whether the pointer names a member of this view, and is not left from before it was away.
    pub fn is_current(&self, pointer: &Pointer) -> bool {
        self.map.nodes.get(&pointer.node).is_some_and(|member| {
            member.is_reachable() && pointer.stamp >= first_stamp(member.pointers_since)
        })
    }

    /// The key's owner with its process, since a new process starts with an empty table.
    fn owning_process(&self, id: KeyId) -> Option<(NodeNumber, u128)> {
        self.owner(id).map(|node| (node, self.map.nodes[&node].incarnation))
    }
}

/// The views that a node has gone through. A view has *settled* once every member has announced the
/// entries whose owner has changed. Until then, such an owner may not know all holders of its keys.
#[derive(Clone, Default)]
pub struct Views {
    current: Option<Arc<View>>,
    /// The latest view that settled, and those after it, without the current one. It is `None` if
    /// this node does not know them all.
    earlier: Option<Vec<Arc<View>>>,
    /// The latest view before the current one that settled, or else the one just before it.
    former: Option<Arc<View>>,
}

impl Views {
    pub fn current(&self) -> Option<&Arc<View>> {
        self.current.as_ref()
    }

    pub fn has_settled(&self) -> bool {
        self.earlier.as_ref().is_some_and(Vec::is_empty)
    }

    /// Moves on to the map's view, and returns whether that is a new one.
    pub fn adopt(&mut self, map: &Arc<Map>) -> bool {
        if self.current.as_ref().is_some_and(|view| view.epoch() == map.owners_epoch) {
            return false;
        }
        let view = Arc::new(View {
            map: map.clone(),
            owners: Rendezvous::of(map),
            epoch: map.owners_epoch,
        });
        let Some(before) = self.current.replace(view) else { return true };
        if self.has_settled() || self.former.is_none() {
            self.former = Some(before.clone());
        }
        let is_next = before.epoch() == map.previous_owners_epoch;
        self.earlier.take_if(|earlier| !is_next || earlier.len() == MAX_UNSETTLED_VIEWS);
        self.earlier.iter_mut().for_each(|earlier| earlier.push(before.clone()));
        true
    }

    pub fn settle(&mut self) {
        self.earlier = Some(Vec::new());
    }

    /// Whether the key may have had another owner since the directory was last complete.
    pub fn has_moved(&self, id: KeyId) -> bool {
        let (Some(current), Some(earlier)) = (&self.current, &self.earlier) else { return true };
        earlier.iter().any(|view| view.owning_process(id) != current.owning_process(id))
    }

    /// The member that owned the key before, while its successor may still lack its pointers.
    pub fn former_owner(&self, id: KeyId) -> Option<NodeNumber> {
        let current = self.current.as_ref().filter(|_| !self.has_settled())?;
        let former = self.former.as_ref()?.owner(id)?;
        let is_member = current.map.nodes.get(&former)?.is_reachable();
        (is_member && current.owner(id) != Some(former)).then_some(former)
    }
}
