//! What the fault-injecting tiers share.

use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use tensortier_platform::{Piece, copy};
use tensortier_storage::{Block, BlockMut};

/// Decides from a seed which operations fail.
pub struct Faults {
    rng: Mutex<fastrand::Rng>,
    percent: AtomicU32,
}

impl Faults {
    pub fn new(seed: u64, percent: u32) -> Arc<Self> {
        Arc::new(Self { rng: Mutex::new(fastrand::Rng::with_seed(seed)), percent: percent.into() })
    }

    pub fn set_percent(&self, percent: u32) {
        self.percent.store(percent, Ordering::Relaxed);
    }

    pub fn strikes(&self) -> bool {
        self.rng.lock().u32(..100) < self.percent.load(Ordering::Relaxed)
    }

    /// The bytes, with one bit flipped if a fault strikes.
    pub fn may_damage(&self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        bytes[0] ^= u8::from(self.strikes());
        bytes
    }
}

pub fn bytes_of(block: &Block) -> Vec<u8> {
    block.spans().flat_map(|span| span.with_slice(<[u8]>::to_vec)).collect()
}

pub fn fill(block: &mut BlockMut, mut bytes: &[u8]) {
    block
        .spans_mut()
        .for_each(|span| copy::copy(bytes.split_off(..span.len()).unwrap().into(), span));
}
