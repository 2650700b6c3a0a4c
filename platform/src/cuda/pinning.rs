//! Pins host memory, so that every device copies it by DMA and without the driver's staging.
//!
//! One registration of 512 GiB or more fails, and a smaller one takes about 0.1 s for each GB. So memory is
//! pinned in pieces, and can be used meanwhile. A copy must not cross the edge of a registration, so pieces
//! begin at multiples of their size, at which copies are cut.

use crate::cuda_driver::{Device, Error, call};
use cudarc::driver::sys;
use std::ffi::c_void;

const PIECE_BYTES: usize = 256 << 20;

/// How many bytes from this address on the host lie in one piece.
pub(super) fn bytes_to_edge(address: u64) -> usize {
    PIECE_BYTES - address as usize % PIECE_BYTES
}

/// The pinned beginning of one range of memory. Dropping this unpins it.
#[derive(Debug, Default)]
pub(crate) struct PinnedPieces {
    /// Each piece's address, and the device in whose context it was pinned.
    pieces: Vec<(usize, Device)>,
    bytes: usize,
    failure: Option<Error>,
}

impl PinnedPieces {
    /// Pins about a piece's worth more of the range, and returns whether some is left. After a failure it
    /// does not try again.
    ///
    /// # Safety
    /// The range must be the same at each call, and stay mapped and writable until this is dropped.
    pub(crate) unsafe fn pin_more(
        &mut self,
        device: Device,
        start: *mut c_void,
        len: usize,
    ) -> Result<bool, Error> {
        let goal = len.min(self.bytes + PIECE_BYTES);
        while self.bytes < goal && self.failure.is_none() {
            let piece = start.wrapping_byte_add(self.bytes);
            let piece_len = bytes_to_edge(piece.addr() as u64).min(len - self.bytes);
            let flags = sys::CU_MEMHOSTREGISTER_PORTABLE;
            // SAFETY: the caller keeps the range mapped and writable.
            match device.enter(|| unsafe { call!(cuMemHostRegister_v2(piece, piece_len, flags)) }) {
                Ok(()) => {
                    self.pieces.push((piece.addr(), device));
                    self.bytes += piece_len;
                }
                Err(error) => self.failure = Some(error),
            }
        }
        self.failure.clone().map_or(Ok(self.bytes < len), Err)
    }
}

impl Drop for PinnedPieces {
    fn drop(&mut self) {
        for &(address, device) in &self.pieces {
            // SAFETY: it is an address that was registered.
            let _ = device.enter(|| unsafe { call!(cuMemHostUnregister(address as _)) });
        }
    }
}

/// Calls `pin_more` once, and then on a thread of its own until nothing is left. A failure only costs
/// speed, and is passed to `report`.
pub fn pin_in_background(
    pin_more: impl Fn() -> Result<bool, Error> + Send + 'static,
    report: impl Fn(Error) + Send + 'static,
) {
    let step = move || pin_more().map_err(&report) == Ok(true);
    if step() {
        let _ = std::thread::Builder::new().name("tt-pin".into()).spawn(move || while step() {});
    }
}
