//! The messages between nodes that concern caches.

use super::store::Write;
use crate::directory::Pointer;
use bincode::{Decode, Encode};
use tensortier_common::cache::{KeyId, Loss, MissCause, Ranks, ReuseCounts, Room, Usage, Use};
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::Sequence;
use tensortier_common::{NamespaceKind, Stat, Status};
use tensortier_storage::Namespace;

/// One generation of a cache.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Cache {
    pub name: String,
    pub generation: u64,
}

impl Cache {
    pub fn namespace(&self) -> Namespace<'_> {
        Namespace { name: &self.name, kind: NamespaceKind::Cache }
    }

    pub fn id(&self, key: &[u8]) -> KeyId {
        KeyId::new(self.generation, key)
    }
}

#[derive(Debug, Clone, Encode, Decode)]
pub struct Keys {
    pub cache: Cache,
    pub keys: Vec<Vec<u8>>,
}

impl Keys {
    /// The keys at `positions`.
    pub fn pick(cache: &Cache, keys: &[&[u8]], positions: &[usize]) -> Self {
        Self { cache: cache.clone(), keys: positions.iter().map(|&at| keys[at].into()).collect() }
    }

    pub fn slices(&self) -> Vec<&[u8]> {
        self.keys.iter().map(Vec::as_slice).collect()
    }

    pub fn ids(&self) -> Vec<KeyId> {
        self.keys.iter().map(|key| self.cache.id(key)).collect()
    }
}

/// The client's call that a put or a removal belongs to. A client may change nodes between two calls,
/// so it is the key's owner that refuses a write which the client has given up.
#[derive(Debug, Clone, Encode, Decode)]
pub struct CacheCall {
    pub client: u128,
    pub sequence: Sequence,
    /// The epoch of the client's map.
    pub epoch: u64,
}

/// Why a node asks to become a holder.
#[derive(Debug, Clone, Encode, Decode)]
pub enum Reason {
    /// It has a value from a client, or without a call from the object tier. No other may exist.
    First(Option<CacheCall>),
    /// It has the value that this holder had at this stamp.
    Copy(Pointer),
    /// It had the value before it went away, at this epoch.
    Return { away_since: u64 },
}

/// An owner's answer to a claim.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum Verdict {
    Granted,
    /// These other nodes may hold the key.
    Held(Vec<NodeNumber>),
    /// The key is being removed, or its holders are not all known yet.
    Busy,
    Refused(Status),
}

/// What an owner knows of a key.
#[derive(Debug, Clone, Default, Encode, Decode)]
pub struct Known {
    pub holders: Vec<NodeNumber>,
    /// Whether no holder can be unknown to this node.
    pub is_complete: bool,
    pub history: Option<(Usage, MissCause)>,
}

/// Why a node is sent values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum Transfer {
    /// The sender is going to drop its own.
    Move,
    /// The receiver's clients keep reading them, and its copies are the surplus ones.
    Copy,
    /// The receiver's clients are about to read them, and the sender's become the surplus ones.
    Prefetch,
}

#[derive(Debug, Clone, Encode, Decode)]
pub enum Question {
    /// To an owner: who holds these keys? Unless `all` is set, a few holders of each will do.
    Find { ids: Vec<KeyId>, all: bool },
    /// To an owner: may the sender hold these keys?
    Claim { stamp: u64, reason: Reason, ids: Vec<KeyId> },
    /// To a new owner: the sender holds these keys.
    Announce { stamp: u64, ids: Vec<KeyId> },
    /// To the collector: the sender has announced all. It is answered once every member has.
    Announced,
    /// To an owner: the entries that the sender has lost, each with its stamp, and its clients' uses.
    Report { losses: Vec<(KeyId, u64, Loss)>, uses: Vec<Use> },
    /// To an owner: remove these keys everywhere. The map of `epoch` has the removal for absent nodes.
    Remove { call: CacheCall, epoch: u64, keys: Keys },
    /// To a holder: describe these keys. If a lookup is using them, each has a usage.
    Describe { keys: Keys, usages: Vec<Usage> },
    /// To a holder: `Exists` for a key that it has, and `NotFound` once it is no longer listed for it.
    Verify(Keys),
    /// To a holder: drop these keys for good.
    Drop(Keys),
    /// To a holder: send these values to the sender.
    Send(Keys, Transfer),
    /// To any member: how much of this could it take, and in place of what?
    Room(Room),
    /// To any member: take these values of one cache, which the sender had at `stamp`.
    Take { stamp: u64, transfer: Transfer, writes: Vec<Write>, usages: Vec<Usage> },
    /// To any member: has it lost etcd too, and does it still count this process as a member?
    Confirm { incarnation: u128 },
    /// To one member: which ranks follow from all members' counts, with these of the sender?
    Ranks(ReuseCounts),
}

#[derive(Debug, Clone, Encode, Decode)]
pub enum Response {
    Done,
    /// The receiver is in another view, or cannot answer at present.
    NotNow,
    /// The receiver has a later map, in which the sender is down.
    MarkedDown,
    Found(Vec<Known>),
    Verdicts(Vec<Verdict>),
    Statuses(Vec<Status>),
    Described(Vec<Option<Stat>>),
    Dropped {
        stamp: u64,
        statuses: Vec<Status>,
    },
    /// The receiver's free room, and then its coldest entries, each with its bytes.
    Room {
        free: Room,
        coldest: Vec<(Usage, u64)>,
    },
    Ranks(Ranks),
}

#[derive(Debug, Clone, Encode, Decode)]
pub struct CacheMessage {
    pub from: NodeNumber,
    /// The epoch of the sender's view.
    pub view: u64,
    /// The eviction policy's clock, which all nodes keep in step.
    pub clock: u64,
    pub question: Question,
}

#[derive(Debug, Clone, Encode, Decode)]
pub struct CacheAnswer {
    pub clock: u64,
    /// Tells the sender where it might hand entries over.
    pub free_bytes: u64,
    pub response: Response,
}
