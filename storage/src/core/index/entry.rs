//! What the index keeps for each key.

use crate::time::Expiry;
use std::sync::atomic::{AtomicBool, Ordering};
use tensortier_common::Layout;
use tensortier_platform::pages::Block;

pub type EntryId = u32;

/// Names one generation of a namespace within this process. A clear starts a new generation.
pub type GenerationId = u32;

/// A key, the description of its value, and that value's copy in DRAM.
///
/// Readers see entries without the store's lock, so the block and the description always change
/// together. What the store knows of copies in other tiers is kept apart, by entry id.
#[derive(Debug)]
pub struct Entry {
    /// The key and then the encoded layout, in one allocation.
    label: Box<[u8]>,
    key_len: u16,
    pub generation: GenerationId,
    /// The copy in DRAM.
    pub block: Option<Block>,
    pub checksum: u32,
    pub expiry: Expiry,
    pub pins: u32,
    /// The value has come from a remote tier, and its first get counts as a hit of that tier.
    pub fetched: bool,
    /// See [`Entry::set_accessed`]. It is atomic only so that setting it takes no lock.
    accessed: AtomicBool,
}

impl Entry {
    pub fn new(
        generation: GenerationId,
        key: &[u8],
        layout: &Layout,
        checksum: u32,
        expiry: Expiry,
    ) -> Self {
        Self {
            label: [key, layout.as_bytes()].concat().into(),
            key_len: key.len().try_into().expect("keys have been checked against their limit"),
            generation,
            block: None,
            checksum,
            expiry,
            pins: 0,
            fetched: false,
            accessed: AtomicBool::new(false),
        }
    }

    /// The bytes of the key and the layout together.
    pub fn label_len(&self) -> usize {
        self.label.len()
    }

    pub fn key(&self) -> &[u8] {
        &self.label[..usize::from(self.key_len)]
    }

    pub fn layout(&self) -> Layout {
        Layout::from_bytes(&self.label[usize::from(self.key_len)..]).expect("stored from a layout")
    }

    #[inline]
    pub fn has_key(&self, generation: GenerationId, key: &[u8]) -> bool {
        self.generation == generation && self.key() == key
    }

    /// Notes an access that has not moved the entry in its namespace's eviction order.
    #[inline]
    pub fn set_accessed(&self, accessed: bool) {
        self.accessed.store(accessed, Ordering::Relaxed);
    }

    pub fn was_accessed(&self) -> bool {
        self.accessed.load(Ordering::Relaxed)
    }

    /// Reads all that a get reads beyond the entry itself, to bring it into the CPU's cache.
    #[inline]
    pub(super) fn prefetch(&self) {
        std::hint::black_box((self.key().last().copied(), self.block.as_ref().map(Block::size)));
    }
}
