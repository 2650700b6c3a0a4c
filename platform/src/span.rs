//! A span is a borrowed range of host memory, laid out so that a list of spans can go straight to a
//! system call.
//!
//! A [`Span`] follows the rules of `&[u8]`, and a [`SpanMut`] those of `&mut [u8]`: nothing writes
//! to the bytes of a span, and nothing but its owner touches the bytes of a writable one.

use crate::cuda_driver::Device;
use std::io::IoSlice;
use std::marker::PhantomData;
use std::mem::MaybeUninit;

/// Readable memory. It has the layout of `struct iovec`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Exclusive access to writable memory. It has the layout of `struct iovec`.
///
/// A writable span cannot be copied:
///
/// ```compile_fail,E0382
/// # use tensortier_platform::SpanMut;
/// let mut bytes = [0; 4];
/// let span = SpanMut::from(&mut bytes[..]);
/// let _both = [span, span];
/// ```
///
/// Its bytes cannot be borrowed twice at once:
///
/// ```compile_fail,E0499
/// # use tensortier_platform::SpanMut;
/// let mut bytes = [0; 4];
/// let mut span = SpanMut::from(&mut bytes[..]);
/// span.with_buffer(|_outer| span.with_buffer(|_inner| {}));
/// ```
///
/// They cannot be written while they are borrowed as a slice:
///
/// ```compile_fail,E0502
/// # use tensortier_platform::SpanMut;
/// let mut bytes = [0; 4];
/// let mut span = SpanMut::from(&mut bytes[..]);
/// span.as_span().with_slice(|_read| span.with_buffer(|_written| {}));
/// ```
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct SpanMut<'a>(Span<'a>);

// SAFETY: a span is a borrow of plain bytes, which belong to no thread. Writing needs `&mut`.
unsafe impl Send for Span<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    /// # Safety
    /// `len` bytes at `start` must stay readable and unchanged for as long as the span is used.
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        let start = if len == 0 { std::ptr::dangling() } else { start };
        Self { start, len, borrow: PhantomData }
    }

    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// Calls `read` with the bytes as a slice.
    pub fn with_slice<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: the bytes are readable, and nothing writes to them while a span of them is used.
        read(unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }

    /// Calls `read` with the spans as slices.
    pub fn with_io_slices<R>(spans: &[Self], read: impl FnOnce(&[IoSlice<'_>]) -> R) -> R {
        // SAFETY: both types have the layout of `struct iovec`, and the bytes are as in `with_slice`.
        read(unsafe { std::slice::from_raw_parts(spans.as_ptr().cast(), spans.len()) })
    }
}

impl SpanMut<'_> {
    /// # Safety
    /// `len` bytes at `start` must stay writable, and nothing else may read or write them, for as
    /// long as the span is used. Bytes that are uninitialised must be written before they are read.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        // SAFETY: writable memory is readable.
        Self(unsafe { Span::from_raw(start, len) })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    pub fn as_span(&self) -> Span<'_> {
        self.0
    }

    /// The same bytes for a shorter time, as `&mut *slice` gives for a slice.
    pub fn reborrow(&mut self) -> SpanMut<'_> {
        SpanMut(self.0)
    }

    /// Writes one byte. Panics if `offset` is not within the span.
    #[inline]
    pub fn set(&mut self, offset: usize, byte: u8) {
        assert!(offset < self.0.len);
        // SAFETY: the byte is within the span, which is writable and is borrowed exclusively.
        unsafe { self.as_ptr().add(offset).write(byte) }
    }

    /// Calls `fill` with the bytes as an empty buffer.
    pub fn with_buffer<R>(&mut self, fill: impl FnOnce(&mut tokio::io::ReadBuf<'_>) -> R) -> R {
        let start = self.as_ptr().cast::<MaybeUninit<u8>>();
        // SAFETY: the bytes are writable, and `self` is borrowed exclusively while the slice lives.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, self.0.len) };
        fill(&mut tokio::io::ReadBuf::uninit(bytes))
    }
}

impl Default for Span<'_> {
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow lasts for `'a`.
        unsafe { Self::from_raw(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the exclusive borrow lasts for `'a`.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}

impl<'a> From<SpanMut<'a>> for Span<'a> {
    fn from(span: SpanMut<'a>) -> Self {
        span.0
    }
}

/// A contiguous range of bytes: any kind of span or segment. The default value is empty.
pub trait Piece: Default {
    fn len(&self) -> usize;

    fn address(&self) -> u64;

    /// The GPU that the bytes are on, or `None` on the host.
    fn device(&self) -> Option<Device> {
        None
    }

    /// Splits the piece into its first `at` bytes and the rest. Panics if `at` is past the end.
    fn split_at(self, at: usize) -> (Self, Self);

    /// Removes the first `len` bytes and returns them. Panics if there are fewer.
    fn take_front(&mut self, len: usize) -> Self {
        let (front, rest) = std::mem::take(self).split_at(len);
        *self = rest;
        front
    }

    /// The `len` bytes from `offset`. Panics if they reach past the end.
    fn part(self, offset: usize, len: usize) -> Self {
        self.split_at(offset).1.split_at(len).0
    }

    fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Piece for Span<'_> {
    #[inline]
    fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    #[inline]
    fn split_at(self, at: usize) -> (Self, Self) {
        assert!(at <= self.len);
        let rest = Self { start: self.start.wrapping_add(at), len: self.len - at, ..self };
        (Self { len: at, ..self }, rest)
    }
}

impl Piece for SpanMut<'_> {
    #[inline]
    fn len(&self) -> usize {
        self.0.len
    }

    #[inline]
    fn address(&self) -> u64 {
        self.0.address()
    }

    #[inline]
    fn split_at(self, at: usize) -> (Self, Self) {
        let (head, rest) = self.0.split_at(at);
        (Self(head), Self(rest))
    }
}

/// Reads a list of read-only pieces as their concatenation.
#[derive(Debug, Clone)]
pub struct Cursor<'s, P> {
    spans: &'s [P],
    /// How many bytes of the first span have been read.
    taken: usize,
}

impl<'s, P: Piece + Copy> Cursor<'s, P> {
    pub fn new(spans: &'s [P]) -> Self {
        Self { spans, taken: 0 }
    }

    /// The next contiguous piece, of 1 to `max_bytes` bytes.
    pub fn next_piece(&mut self, max_bytes: usize) -> Option<P> {
        while self.spans.first()?.len() == self.taken {
            self.spans = &self.spans[1..];
            self.taken = 0;
        }
        let rest = self.spans[0].split_at(self.taken).1;
        let piece = rest.split_at(rest.len().min(max_bytes)).0;
        self.taken += piece.len();
        (!piece.is_empty()).then_some(piece)
    }

    /// The pieces that make up the next `bytes` bytes.
    pub fn pieces(&mut self, mut bytes: usize) -> impl Iterator<Item = P> {
        std::iter::from_fn(move || self.next_piece(bytes).inspect(|piece| bytes -= piece.len()))
    }

    pub fn advance(&mut self, bytes: usize) {
        self.pieces(bytes).for_each(drop);
    }
}

/// A [`Cursor`] that owns its pieces and hands out each byte once, so that it can cut writable ones.
#[derive(Debug)]
pub struct CursorMut<P> {
    pieces: Vec<P>,
    /// The pieces before this index have been handed out.
    next: usize,
}

impl<P: Piece> CursorMut<P> {
    pub fn new(pieces: impl IntoIterator<Item = P>) -> Self {
        Self { pieces: pieces.into_iter().collect(), next: 0 }
    }

    /// The next contiguous piece, of 1 to `max_bytes` bytes.
    pub fn next_piece(&mut self, max_bytes: usize) -> Option<P> {
        while self.pieces.get(self.next)?.is_empty() {
            self.next += 1;
        }
        let rest = &mut self.pieces[self.next];
        let len = rest.len().min(max_bytes);
        (len > 0).then(|| rest.take_front(len))
    }

    /// The pieces that make up the next `bytes` bytes.
    pub fn pieces(&mut self, mut bytes: usize) -> impl Iterator<Item = P> {
        std::iter::from_fn(move || self.next_piece(bytes).inspect(|piece| bytes -= piece.len()))
    }
}

impl CursorMut<SpanMut<'_>> {
    /// Borrows up to `max_spans` spans from the next `max_bytes` bytes, without moving the cursor.
    pub fn peek(&mut self, mut max_bytes: usize, max_spans: usize) -> Vec<SpanMut<'_>> {
        let rest = &mut self.pieces[self.next..];
        let mut spans = Vec::with_capacity(rest.len().min(max_spans));
        for span in rest.iter_mut().filter(|span| !span.is_empty()) {
            if max_bytes == 0 || spans.len() == max_spans {
                break;
            }
            let len = span.len().min(max_bytes);
            spans.push(span.reborrow().part(0, len));
            max_bytes -= len;
        }
        spans
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::copy::copy;

    #[test]
    fn cursor_crosses_spans_and_skips_empty_ones() {
        let spans = [&b""[..], b"abc", b"", b"defg"].map(Span::from);
        let mut cursor = Cursor::new(&spans);
        let mut take =
            |n| cursor.pieces(n).map(|p| p.with_slice(<[u8]>::to_vec)).collect::<Vec<_>>();
        assert_eq!(take(2), [b"ab"]);
        assert!(take(0).is_empty());
        assert_eq!(take(3), [&b"c"[..], b"de"]);
        assert_eq!(take(9), [b"fg"]);
        assert!(take(1).is_empty());
    }

    #[test]
    fn a_writable_cursor_hands_out_each_byte_once() {
        let mut bytes = [0; 7];
        let (head, tail) = SpanMut::from(&mut bytes[..]).split_at(3);
        let mut cursor = CursorMut::new([head, SpanMut::default(), tail]);
        assert_eq!(cursor.peek(5, 9).iter().map(Piece::len).collect::<Vec<_>>(), [3, 2]);
        assert_eq!(cursor.peek(5, 1).len(), 1);
        let mut pieces: Vec<_> = cursor.pieces(2).collect();
        pieces.extend(cursor.pieces(9));
        assert!(cursor.next_piece(1).is_none() && cursor.peek(1, 1).is_empty());
        std::thread::scope(|scope| {
            for (number, piece) in (1..).zip(pieces) {
                scope.spawn(move || copy(vec![number; piece.len()][..].into(), piece));
            }
        });
        assert_eq!(bytes, [1, 1, 2, 3, 3, 3, 3]);
    }

    #[test]
    fn a_span_is_usable_again_after_a_reborrow() {
        let mut bytes = [0; 2];
        let mut span = SpanMut::from(&mut bytes[..]);
        span.reborrow().part(1, 1).with_buffer(|buffer| buffer.put_slice(b"b"));
        span.with_buffer(|buffer| buffer.put_slice(b"a"));
        span.as_span().with_slice(|read| assert_eq!(read, b"ab"));
    }
}
