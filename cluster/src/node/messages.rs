//! What nodes say to each other. It grows by the rules of `tensortier_common::wire`.

use super::dedup::DedupTable;
use super::store::{Name, Payload};
use crate::map::{Edit, SlotId};
use bincode::{Decode, Encode};
use std::time::Duration;
use tensortier_common::Status;
use tensortier_common::cluster::NodeNumber;

#[derive(Debug, Clone, Encode, Decode)]
pub struct Write {
    pub name: Name,
    /// `None` removes the key.
    pub value: Option<Payload>,
    /// In its caller's batch. `None` for a copy of a value that the primary already has.
    pub index: Option<u32>,
}

/// Numbers a sender's calls. Those before `call` that are not `running` are over.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Sequence {
    pub call: u64,
    pub running: Vec<u64>,
}

impl Sequence {
    pub fn is_over(&self, call: u64) -> bool {
        call < self.call && !self.running.contains(&call)
    }
}

/// The client's call that some writes belong to.
#[derive(Debug, Clone, Encode, Decode)]
pub struct Caller {
    pub client: u128,
    pub sequence: Sequence,
    /// Of the client's map when it first sent a write that may have applied.
    pub first_epoch: u64,
    /// For how long it may resend.
    pub memory: Duration,
}

/// Who sends a message as a primary.
#[derive(Debug, Clone, Encode, Decode)]
pub struct Header {
    pub from: NodeNumber,
    pub incarnation: u128,
    /// Of the map in which the sender is the primary of every slot that the message concerns.
    pub epoch: u64,
    pub sequence: Sequence,
}

/// A range of positions, and the digest of the sender's keys and versions in it.
#[derive(Debug, Clone, Copy, Encode, Decode)]
pub struct RangeDigest {
    pub first: u64,
    pub last: u64,
    pub digest: u128,
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct KeyVersion {
    pub name: Name,
    pub version: u64,
    pub checksum: u32,
    pub size: u64,
}

/// A node's keys in a range whose digest differs, up to the position `last`.
#[derive(Debug, Clone, Encode, Decode)]
pub struct Listing {
    pub keys: Vec<KeyVersion>,
    pub last: u64,
}

/// What a primary sends.
#[derive(Debug, Clone, Encode, Decode)]
pub enum Content {
    Writes(Caller, Vec<Write>),
    Compare(Vec<RangeDigest>),
    /// Writes that make the receiver's copy equal to the primary's.
    Backfill(Vec<Write>),
    /// Ends a backfill, or precedes a hand-over, with what clients' writes to these slots came to.
    Complete(Vec<SlotId>, DedupTable),
    /// All copies have what the primary has sent for these slots, up to its message `last_call`.
    Confirm {
        slots: Vec<SlotId>,
        last_call: u64,
    },
}

#[derive(Debug, Clone, Encode, Decode)]
pub enum Message {
    Ping,
    /// Asks to be pinged, to learn whether the sender's data port works.
    Probe {
        from: NodeNumber,
    },
    /// Is answered once the receiver's map has this epoch.
    Sync {
        epoch: u64,
    },
    /// Asks the receiver to write these to the map, together with those of other nodes.
    Propose(Vec<Edit>),
    /// Asks for an `Offer` of these keys.
    Fetch {
        from: NodeNumber,
        names: Vec<Name>,
    },
    /// Values that may replace damaged ones, or that have survived a loss.
    Offer(Vec<Write>),
    /// Asks for the newest map that the receiver has recorded.
    RecordedMap,
    FromPrimary(Header, Content),
}

#[derive(Debug, Clone, Encode, Decode)]
pub enum Answer {
    /// With one status for each write or key. A failure has changed nothing.
    Done(Vec<Status>),
    /// The receiver has not got the sender's epoch, and has changed nothing.
    Behind,
    /// The map of this epoch makes the message void, or has its edits.
    Epoch(u64),
    /// It may have been applied.
    Failed,
    /// For the first ranges of a `Compare`, with `None` where the digests are equal.
    Compared {
        listings: Vec<Option<Listing>>,
        room_bytes: u64,
    },
    Map(Vec<u8>),
}

impl Message {
    /// Their payloads follow the message, in this order.
    pub fn writes_mut(&mut self) -> &mut [Write] {
        match self {
            Self::Offer(writes)
            | Self::FromPrimary(_, Content::Writes(_, writes) | Content::Backfill(writes)) => {
                writes
            }
            _ => &mut [],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::wire::to_bytes;

    /// Nodes of other releases send and expect these.
    #[test]
    fn messages_keep_their_bytes() {
        let sequence = Sequence { call: 4, running: vec![5] };
        let memory = Duration::from_secs(7);
        let caller = Caller { client: 6, sequence: sequence.clone(), first_epoch: 9, memory };
        let name = Name { namespace: "n".into(), generation: 8, key: b"k".into() };
        let content = Content::Writes(caller, vec![Write { name, value: None, index: Some(10) }]);
        let header = Header { from: 1, incarnation: 2, epoch: 3, sequence };
        let golden =
            [7, 1, 2, 3, 4, 1, 5, 0, 6, 4, 1, 5, 9, 7, 0, 1, 1, b'n', 8, 1, b'k', 0, 1, 10];
        assert_eq!(to_bytes(&Message::FromPrimary(header, content)), golden);
        let answers = [Answer::Done(vec![Status::Full]), Answer::Epoch(4), Answer::Failed];
        assert_eq!(to_bytes(&answers), [0, 1, 3, 2, 4, 3]);
    }
}
