//! Two rings of bytes in shared memory, one for each direction between two processes.
//!
//! Neither side trusts the other. Each keeps its own position in private memory, checks the peer's
//! position before it uses it, and copies bytes out of a ring before anything parses them.

use crate::arena::{Mapping, sealed_memory};
use crate::copy::{self, Mode, Run};
use crate::{Piece, Span, SpanMut};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// The counters of both rings lie in front of their bytes.
const HEADER_BYTES: usize = 4096;
/// A large copy is published in steps of this size, so that the peer can work at the same time.
const STEP_BYTES: usize = 64 << 10;

/// A number in a pair of cache lines of its own, since CPUs fetch lines in pairs.
#[repr(C, align(128))]
struct Counter(AtomicU64);

/// What one end of a ring publishes.
#[repr(C)]
struct Published {
    /// How many bytes it has written or read in all.
    position: Counter,
    /// Set while it sleeps until the other end moves on.
    is_asleep: Counter,
}

/// One end of one ring.
#[derive(Debug)]
struct End {
    mapping: Arc<Mapping>,
    /// The ends are numbered: the first ring's writer and reader, and then the second's.
    number: usize,
    capacity: usize,
    position: u64,
    /// How far this end may go, by the last position of the other end that it has seen.
    limit: u64,
}

impl End {
    fn address(&self, offset: usize, len: usize) -> *mut u8 {
        let address = self.mapping.locate(offset as u64, len as u64);
        std::ptr::with_exposed_provenance_mut(address.expect("a forked child has no ring") as usize)
    }

    fn published(&self, number: usize) -> &Published {
        const BYTES: usize = size_of::<Published>();
        // SAFETY: the range is mapped and aligned, and any bytes are valid atomic numbers.
        unsafe { &*self.address(number * BYTES, BYTES).cast() }
    }

    /// How many bytes this end may move now. `lead` is how far it may be ahead of the other end.
    fn available(&mut self, lead: usize) -> io::Result<usize> {
        if self.limit == self.position {
            let other = self.published(self.number ^ 1).position.0.load(Ordering::Acquire);
            let limit = other.wrapping_add(lead as u64);
            if limit.wrapping_sub(self.position) > self.capacity as u64 {
                return Err(io::Error::other("the peer has damaged a ring's position"));
            }
            self.limit = limit;
        }
        Ok(self.limit.wrapping_sub(self.position) as usize)
    }

    /// Takes the next contiguous bytes, up to `len` of those that [`End::available`] has counted.
    fn take(&mut self, len: usize) -> (*mut u8, usize) {
        let offset = self.position as usize & (self.capacity - 1);
        let available = self.limit.wrapping_sub(self.position) as usize;
        let len = len.min(available).min(self.capacity - offset);
        self.position = self.position.wrapping_add(len as u64);
        (self.address(HEADER_BYTES + self.number / 2 * self.capacity + offset, len), len)
    }

    /// Publishes this end's position, and returns whether the other end must be woken.
    fn publish(&self) -> bool {
        self.published(self.number).position.0.store(self.position, Ordering::Release);
        fence(Ordering::SeqCst);
        let is_asleep = &self.published(self.number ^ 1).is_asleep.0;
        is_asleep.load(Ordering::Relaxed) != 0 && is_asleep.swap(0, Ordering::Relaxed) != 0
    }

    fn announce_sleep(&self) {
        self.published(self.number).is_asleep.0.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}

/// What one write or read has done.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Moved {
    pub bytes: usize,
    /// The other end has announced its sleep, so the caller must wake it.
    pub must_wake: bool,
}

#[derive(Debug)]
pub struct Writer(End);

#[derive(Debug)]
pub struct Reader(End);

/// Creates the rings, with `capacity` bytes each, which must be a power of two. The descriptor is for
/// the other process to [`open`].
pub fn create(capacity: usize) -> io::Result<(OwnedFd, Writer, Reader)> {
    let fd = sealed_memory("tensortier-ring", HEADER_BYTES + 2 * capacity)?;
    let (writer, reader) = ends(fd.as_fd(), [0, 3])?;
    Ok((fd, writer, reader))
}

pub fn open(fd: BorrowedFd<'_>) -> io::Result<(Writer, Reader)> {
    ends(fd, [2, 1])
}

fn ends(fd: BorrowedFd<'_>, numbers: [usize; 2]) -> io::Result<(Writer, Reader)> {
    let mapping = Arc::new(Mapping::new(fd, true)?);
    let capacity = mapping.size().saturating_sub(HEADER_BYTES) / 2;
    if !capacity.is_power_of_two() {
        return Err(io::Error::other("the memory does not have the size of a pair of rings"));
    }
    let [writer, reader] = numbers.map(|number| End {
        mapping: mapping.clone(),
        number,
        capacity,
        position: 0,
        limit: 0,
    });
    Ok((Writer(writer), Reader(reader)))
}

impl Writer {
    /// Whether a write would move a byte or fail.
    pub fn is_ready(&mut self) -> bool {
        !matches!(self.0.available(self.0.capacity), Ok(0))
    }

    /// Has the reader wake this end. Ask [`Writer::is_ready`] once more before sleeping.
    pub fn announce_sleep(&self) {
        self.0.announce_sleep();
    }

    /// Writes a prefix of the spans, which is empty if the ring is full.
    pub fn write(&mut self, spans: &[Span<'_>]) -> io::Result<Moved> {
        let end = &mut self.0;
        let mut bytes = 0;
        for mut span in spans.iter().copied() {
            while !span.is_empty() && bytes < STEP_BYTES && end.available(end.capacity)? > 0 {
                let (start, len) = end.take(span.len().min(STEP_BYTES - bytes));
                // SAFETY: the range is mapped, and only this end uses it in this process. A peer that
                // touches it anyway can only change what that peer reads.
                copy::copy(span.take_front(len), unsafe { SpanMut::from_raw(start, len) });
                bytes += len;
            }
            if !span.is_empty() {
                break;
            }
        }
        Ok(Moved { bytes, must_wake: bytes > 0 && end.publish() })
    }
}

impl Reader {
    /// Whether a read would move a byte or fail.
    pub fn is_ready(&mut self) -> bool {
        !matches!(self.0.available(0), Ok(0))
    }

    /// Has the writer wake this end. Ask [`Reader::is_ready`] once more before sleeping.
    pub fn announce_sleep(&self) {
        self.0.announce_sleep();
    }

    /// Fills a prefix of the spans, which is empty if the ring is. See [`Mode::streaming`].
    pub fn read(&mut self, spans: &mut [SpanMut<'_>], streaming: bool) -> io::Result<Moved> {
        let end = &mut self.0;
        let wanted = end.available(0)?.min(STEP_BYTES);
        let mut bytes = 0;
        for span in spans {
            let mut span = span.reborrow();
            while !span.is_empty() && bytes < wanted {
                let (start, len) = end.take(span.len().min(wanted - bytes));
                // SAFETY: the range is mapped, and the span is only copied. A peer that changes the
                // bytes meanwhile could as well have written those bytes in the first place.
                let from = unsafe { Span::from_raw(start, len) };
                let run = Run { from, to: span.take_front(len), ends_checksum: true, checksum: 0 };
                match streaming {
                    true => copy::copy_runs(&mut [run], Mode { streaming, checksum: false }),
                    false => copy::copy(run.from, run.to),
                }
                bytes += len;
            }
            if bytes == wanted {
                break;
            }
        }
        Ok(Moved { bytes, must_wake: bytes > 0 && end.publish() })
    }
}

#[cfg(all(test, not(miri)))]
mod tests {
    use super::*;

    const CAPACITY: usize = 1 << 16;

    fn one_ring() -> (Writer, Reader) {
        let (fd, writer, _) = create(CAPACITY).unwrap();
        (writer, open(fd.as_fd()).unwrap().1)
    }

    #[test]
    fn bytes_arrive_in_order_however_they_are_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(20 * CAPACITY).collect();
        let mut received = vec![0; sent.len()];
        let (mut writer, mut reader) = one_ring();
        let (mut written, mut read) = (0, 0);
        while read < sent.len() {
            let next = &sent[written..sent.len().min(written + random.usize(..2 * CAPACITY))];
            let (first, second) = next.split_at(random.usize(..=next.len()));
            written += writer.write(&[first.into(), second.into()]).unwrap().bytes;
            assert!(written - read <= CAPACITY);
            let next = &mut received[read..sent.len().min(read + random.usize(..CAPACITY))];
            let (first, second) = next.split_at_mut(random.usize(..=next.len()));
            read += reader.read(&mut [first.into(), second.into()], random.bool()).unwrap().bytes;
        }
        assert!(sent == received);
    }

    #[test]
    fn only_an_end_that_sleeps_is_woken() {
        let (mut writer, mut reader) = one_ring();
        let mut must_wake = || writer.write(&[b"x"[..].into()]).unwrap().must_wake;
        assert!(!must_wake());
        reader.announce_sleep();
        assert_eq!([must_wake(), must_wake()], [true, false]);
        writer.announce_sleep();
        let moved = reader.read(&mut [(&mut [0; 8][..]).into()], false).unwrap();
        assert_eq!(moved, Moved { bytes: 3, must_wake: true });
    }

    #[test]
    fn a_forged_position_is_refused() {
        for forged in [CAPACITY as u64 + 1, 1 << 63, u64::MAX] {
            let (writer, mut reader) = one_ring();
            writer.0.published(0).position.0.store(forged, Ordering::Relaxed);
            assert!(reader.is_ready());
            assert!(reader.read(&mut [(&mut [0; 8][..]).into()], false).is_err());
        }
        for forged in [1, 1 << 63, u64::MAX - CAPACITY as u64] {
            let (mut writer, reader) = one_ring();
            reader.0.published(1).position.0.store(forged, Ordering::Relaxed);
            assert!(writer.write(&[b"x"[..].into()]).is_err());
        }
    }

    #[test]
    fn the_peer_cannot_shrink_the_memory() {
        let (fd, ..) = create(CAPACITY).unwrap();
        assert!(rustix::fs::ftruncate(fd, 0).is_err());
    }
}
