//! The event stream of a cache namespace: what a node has gained and lost, and where a subscriber is
//! in that record.

use crate::cache::Loss;
use bincode::{Decode, Encode};
use std::time::Duration;

/// The longest that a node holds back its answer while nothing happens.
pub const MAX_WAIT: Duration = Duration::from_secs(60);

/// What has happened at one node.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
#[non_exhaustive]
pub enum EventKind {
    /// The node has the key now, in any of its own tiers.
    Stored { key: Vec<u8> },
    /// The node no longer has the key.
    Lost { key: Vec<u8>, cause: Loss },
    /// The namespace has been cleared or dropped, so the node has no keys.
    Cleared,
    /// The subscriber is new to the node, or has missed events. It must forget the node's keys. A
    /// `Stored` follows for each key that the node has, and then `Synced`.
    Reset,
    /// Every key that the node had at the `Reset`, and still has, has been told.
    Synced,
    /// The node answers for the first time, or again after `NodeDown`. A `Reset` follows.
    NodeUp,
    /// The node is down or does not answer, so its keys cannot be used.
    NodeDown,
    /// The node is no longer in the cluster.
    NodeLeft,
}

impl EventKind {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Stored { .. } => "stored",
            Self::Lost { .. } => "lost",
            Self::Cleared => "cleared",
            Self::Reset => "reset",
            Self::Synced => "synced",
            Self::NodeUp => "node_up",
            Self::NodeDown => "node_down",
            Self::NodeLeft => "node_left",
        }
    }

    pub fn key(&self) -> Option<&[u8]> {
        match self {
            Self::Stored { key } | Self::Lost { key, .. } => Some(key),
            _ => None,
        }
    }

    /// The name of the cause of a `Lost`.
    pub fn cause_name(&self) -> Option<&'static str> {
        let Self::Lost { cause, .. } = self else { return None };
        Some(match cause {
            Loss::Evicted => "evicted",
            Loss::Expired => "expired",
            Loss::Removed => "removed",
            Loss::Cleared => "cleared",
            Loss::Damaged => "damaged",
            Loss::Moved => "moved",
        })
    }

    /// Whether the subscriber must forget all keys of the node.
    pub fn forgets_keys(&self) -> bool {
        matches!(self, Self::Cleared | Self::Reset | Self::NodeDown | Self::NodeLeft)
    }

    /// What the event counts against the size of a page: no less than it takes in a frame or in memory.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.key().map_or(0, <[u8]>::len)
    }
}

/// How far a subscriber has read at one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Position {
    /// The random id of an unbroken recording of one namespace, in one run of the node.
    pub recording: u64,
    /// The number of the next record in the node's journal.
    pub record: u64,
    /// Between `Reset` and `Synced`, the id of the next entry to list.
    pub listing: Option<u32>,
}

/// A node's answer to a request for events.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct EventPage {
    /// The node's id.
    pub node: String,
    /// The epoch of the node's map, or 0 outside a cluster.
    pub epoch: u64,
    pub events: Vec<EventKind>,
    pub next: Position,
}
