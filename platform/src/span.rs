//! Borrowed memory that a system call, another thread or another process may touch.
//!
//! Spans behave like `&[AtomicU8]`: they are `Copy`, and whoever hands them out keeps writers
//! apart. A race gives mixed bytes and nothing worse, since they are only ever copied as bytes.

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

/// Writable memory. It has the layout of `struct iovec`.
#[derive(Debug, Clone, Copy)]
#[repr(transparent)]
pub struct SpanMut<'a>(Span<'a>);

// SAFETY: a span is a borrow of plain bytes, which belong to no thread.
unsafe impl Send for Span<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span<'_> {}

impl<'a> Span<'a> {
    /// # Safety
    /// `len` bytes at `start` must stay readable for `'a`.
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        let start = if len == 0 { std::ptr::dangling() } else { start };
        Self { start, len, borrow: PhantomData }
    }

    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    pub fn address(self) -> u64 {
        self.start.expose_provenance() as u64
    }

    /// Lends the bytes to code that needs a slice. Nothing may write to them meanwhile.
    pub fn with_slice<R>(self, read: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: readable by construction, and the slice ends with the closure.
        read(unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }
}

impl<'a> SpanMut<'a> {
    /// # Safety
    /// `len` bytes at `start` must stay writable for `'a`, with no Rust reference to them in use.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        // SAFETY: writable memory is readable.
        Self(unsafe { Span::from_raw(start, len) })
    }

    pub fn as_ptr(self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// Lends the bytes to code that fills a slice. Nothing else may touch them meanwhile.
    pub fn with_buffer<R>(self, fill: impl FnOnce(&mut tokio::io::ReadBuf<'_>) -> R) -> R {
        let start = self.as_ptr().cast::<MaybeUninit<u8>>();
        // SAFETY: writable by construction, and the slice ends with the closure.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start, self.0.len) };
        fill(&mut tokio::io::ReadBuf::uninit(bytes))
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

/// What both kinds of span can do.
pub trait Piece: Copy {
    fn len(self) -> usize;

    /// Panics if `at` is past the end.
    fn split_at(self, at: usize) -> (Self, Self);

    /// Panics if it reaches past the end.
    fn part(self, offset: usize, len: usize) -> Self {
        self.split_at(offset).1.split_at(len).0
    }

    fn is_empty(self) -> bool {
        self.len() == 0
    }
}

impl Piece for Span<'_> {
    fn len(self) -> usize {
        self.len
    }

    fn split_at(self, at: usize) -> (Self, Self) {
        assert!(at <= self.len);
        let rest = Self { start: self.start.wrapping_add(at), len: self.len - at, ..self };
        (Self { len: at, ..self }, rest)
    }
}

impl Piece for SpanMut<'_> {
    fn len(self) -> usize {
        self.0.len
    }

    fn split_at(self, at: usize) -> (Self, Self) {
        let (head, rest) = self.0.split_at(at);
        (Self(head), Self(rest))
    }
}

/// Reads a list of spans as their concatenation.
#[derive(Debug, Clone)]
pub struct Cursor<'s, P> {
    spans: &'s [P],
    /// Bytes of the first span that are behind the cursor.
    taken: usize,
}

impl<'s, P: Piece> Cursor<'s, P> {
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

#[cfg(test)]
mod tests {
    use super::*;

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
}
