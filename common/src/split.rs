//! Values that are too large for one node, which a client therefore splits.
//!
//! Such a value's bytes are stored as *fragments*, under internal keys that no other value ever uses.
//! Its own key has an empty value, the *head*, whose layout names the fragments. The head is written last,
//! so the value appears, is replaced and is removed as a whole.

use crate::LeaseId;
use bincode::{Decode, Encode};
use std::ops::Range;

/// Keys that begin with these bytes belong to the store itself, and listings leave them out. No text in
/// UTF-8 begins with them.
const INTERNAL_PREFIX: &[u8] = b"\xfftensortier\xff";

/// The fewest and the most bytes of a fragment, as powers of two.
pub const FRAGMENT_BITS: Range<u8> = 12..25;
/// The fragments of one value.
pub const MAX_FRAGMENTS: u64 = 1 << 20;

pub fn is_internal(key: &[u8]) -> bool {
    key.starts_with(INTERNAL_PREFIX)
}

/// What an internal key holds. The numbers are part of the stored format.
#[derive(Debug, Clone, Copy)]
pub enum Internal {
    Fragment = 0,
    /// See [`crate::binding`].
    Record = 1,
    /// The description of one rank's shard of a model's weights.
    Manifest = 2,
    /// How a fragment of weights differs from that of the version before.
    Delta = 3,
}

impl Internal {
    pub fn key(self, id: u128, number: u32) -> Vec<u8> {
        [INTERNAL_PREFIX, &[self as u8], &id.to_le_bytes(), &number.to_le_bytes()].concat()
    }
}

/// The fragments of one value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Split {
    /// A random number. In a retained namespace, its lower half is the fragments' bound lease.
    pub id: u128,
    pub size: u64,
    /// Every fragment but the last has two to this power bytes.
    pub fragment_bits: u8,
}

impl Split {
    pub fn fragment_bytes(self) -> u64 {
        1 << self.fragment_bits
    }

    pub fn fragments(self) -> u64 {
        self.size.div_ceil(self.fragment_bytes())
    }

    /// Which of the value's bytes a fragment has.
    pub fn bytes_of(self, fragment: u64) -> Range<u64> {
        let start = fragment << self.fragment_bits;
        start..self.size.min(start + self.fragment_bytes())
    }

    pub fn key_of(self, fragment: u64) -> Vec<u8> {
        Internal::Fragment.key(self.id, fragment as u32)
    }

    pub fn keys(self) -> impl Iterator<Item = Vec<u8>> {
        (0..self.fragments()).map(move |fragment| self.key_of(fragment))
    }

    /// It has a meaning only in a retained namespace.
    pub fn lease(self) -> Option<LeaseId> {
        LeaseId::from_bits(self.id as u64)
    }

    pub fn is_valid(self) -> bool {
        FRAGMENT_BITS.contains(&self.fragment_bits) && self.fragments() <= MAX_FRAGMENTS
    }

    pub(crate) fn to_bytes(self) -> Vec<u8> {
        [&self.id.to_le_bytes()[..], &self.size.to_le_bytes(), &[self.fragment_bits]].concat()
    }

    /// Reads the bytes of a head's layout that follow its tag, and returns the rest of them too.
    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (id, rest) = bytes.split_first_chunk()?;
        let (size, rest) = rest.split_first_chunk()?;
        let (&fragment_bits, layout) = rest.split_first()?;
        let split =
            Self { id: u128::from_le_bytes(*id), size: u64::from_le_bytes(*size), fragment_bits };
        split.is_valid().then_some((split, layout))
    }
}
