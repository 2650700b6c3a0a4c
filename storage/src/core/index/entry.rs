//! What the index keeps for each key.

use crate::time::Expiry;
use std::sync::atomic::{AtomicU8, Ordering};
use tensortier_common::Layout;
use tensortier_platform::pages::Block;

pub type EntryId = u32;

/// Names one generation of a namespace within this process. A clear starts a new generation.
pub type GenerationId = u32;

/// Whether an entry's last use has already counted its next get or put.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expects {
    Nothing,
    /// A match has, so the entry keeps its place in that match's run.
    Match,
    /// The get that follows a match has come. Other ranks of its engine may repeat it at once.
    Repeats,
    /// An announcement has, and the entry moves to the run of the get or the put.
    Announced,
}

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
    /// An [`Expects`]. It is atomic only so that setting it takes no lock.
    expects: AtomicU8,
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
            expects: AtomicU8::new(Expects::Nothing as u8),
        }
    }

    /// The bytes of the key and the layout together.
    pub fn label_len(&self) -> usize {
        self.label.len()
    }

    pub fn key(&self) -> &[u8] {
        &self.label[..usize::from(self.key_len)]
    }

    pub fn layout_bytes(&self) -> &[u8] {
        &self.label[usize::from(self.key_len)..]
    }

    pub fn layout(&self) -> Layout {
        Layout::from_bytes(self.layout_bytes()).expect("stored from a layout")
    }

    #[inline]
    pub fn has_key(&self, generation: GenerationId, key: &[u8]) -> bool {
        self.generation == generation && self.key() == key
    }

    #[inline]
    pub fn set_expects(&self, expects: Expects) {
        self.expects.store(expects as u8, Ordering::Relaxed);
    }

    #[inline]
    pub fn expects(&self) -> Expects {
        let all = [Expects::Nothing, Expects::Match, Expects::Repeats, Expects::Announced];
        all[usize::from(self.expects.load(Ordering::Relaxed))]
    }

    /// Reads all that a get reads beyond the entry itself, to bring it into the CPU's cache.
    #[inline]
    pub(super) fn prefetch(&self) {
        std::hint::black_box((self.key().last().copied(), self.block.as_ref().map(Block::size)));
    }
}
