//! Moves each stripe's bytes, on this thread and on idle helper threads.
//!
//! The helpers work in short turns, and only while the future is being polled. They can therefore borrow
//! the caller's memory, and dropping the future stops them.

use super::Stripe;
use super::deal::UNIT_BYTES;
use crate::checksums::Checksums;
use crate::stream::Connection;
use crate::{Activity, Error};
use parking_lot::Mutex;
use std::io;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};
use tensortier_platform::{Cursor, CursorMut, Piece, Socket, Span, SpanMut, ZeroCopy, parallel};
use tokio::io::Interest;

pub fn tune(name: &str, default: usize) -> usize {
    std::env::var(name).ok().and_then(|it| it.parse().ok()).unwrap_or(default)
}
use std::sync::LazyLock;
static TURN_WITH_HELPERS: LazyLock<Duration> = LazyLock::new(|| Duration::from_micros(tune("X_TURN", 1000) as u64));
static LONGEST_BLOCK: LazyLock<Duration> = LazyLock::new(|| Duration::from_micros(tune("X_BLOCK", 250) as u64));
static LOWAT: LazyLock<usize> = LazyLock::new(|| tune("X_LOWAT", 1));
static CHUNK: LazyLock<usize> = LazyLock::new(|| tune("X_CHUNK", 512 << 10));
static SPIN: LazyLock<usize> = LazyLock::new(|| tune("X_SPIN", 0));
static ONE: LazyLock<usize> = LazyLock::new(|| tune("X_ONE", 0));
pub static UNIT: LazyLock<usize> = LazyLock::new(|| tune("X_UNIT", 128 << 10));
const TURN_ALONE: Duration = Duration::from_micros(250);
/// Waking a helper thread costs about as much as moving half of this.
const BYTES_PER_THREAD: usize = 512 << 10;
/// A stripe's last bytes are always copied. Whole packets then follow those that are not, so the peer
/// acknowledges them without delay.
const COPIED_TAIL_BYTES: usize = UNIT_BYTES;

/// One stripe's share of a payload.
pub trait Flow: Send {
    fn bytes_left(&self) -> usize;

    fn is_done(&self) -> bool;

    /// Moves up to `max_bytes`. It fails with `WouldBlock` instead of waiting.
    fn advance(&mut self, max_bytes: usize) -> io::Result<()>;

    /// What to wait for after a `WouldBlock`.
    fn awaited(&self) -> (&Socket, Interest);
}

pub struct Sending<'a> {
    connection: &'a Connection,
    sends_without_copy: &'a mut bool,
    unsent: Cursor<'a, Span<'a>>,
    left: usize,
    sums: Checksums<'a>,
    zero_copy: ZeroCopy<'a>,
    is_done: bool,
}

impl<'a> Sending<'a> {
    pub(super) fn new(stripe: &'a mut Stripe, spans: &'a [Span<'a>], lens: &'a [usize]) -> Self {
        let Stripe { connection, sends_without_copy, .. } = stripe;
        let left = spans.iter().map(Piece::len).sum();
        Self {
            connection,
            sends_without_copy,
            unsent: Cursor::new(spans),
            left,
            sums: Checksums::new(lens),
            zero_copy: ZeroCopy::new(connection.socket()),
            is_done: left == 0,
        }
    }

    pub fn into_sums(self) -> Vec<u32> {
        self.sums.into_sums()
    }
}

impl Flow for Sending<'_> {
    fn bytes_left(&self) -> usize {
        self.left
    }

    fn is_done(&self) -> bool {
        self.is_done
    }

    fn advance(&mut self, mut max_bytes: usize) -> io::Result<()> {
        let kernel_has_let_go = self.zero_copy.is_finished();
        *self.sends_without_copy &= !self.zero_copy.has_copied();
        if self.left == 0 {
            self.connection.try_flush()?;
            self.is_done = kernel_has_let_go;
            if self.is_done {
                return Ok(());
            }
            // A failed socket stays ready for errors, so waiting for it would spin.
            let failure = self.connection.socket().options().take_error()?;
            return Err(failure.unwrap_or(io::ErrorKind::WouldBlock.into()));
        }
        let copies = !*self.sends_without_copy || self.left <= COPIED_TAIL_BYTES;
        if !copies {
            max_bytes = max_bytes.min(self.left - COPIED_TAIL_BYTES);
        }
        let next: Vec<_> = self.unsent.clone().pieces(max_bytes).take(Socket::MAX_SPANS).collect();
        let sent =
            if copies { self.connection.try_write(&next) } else { self.zero_copy.try_write(&next) }?;
        self.sums.add(self.unsent.pieces(sent));
        self.left -= sent;
        Ok(())
    }

    fn awaited(&self) -> (&Socket, Interest) {
        let awaits_report = self.left == 0 && matches!(self.connection, Connection::Plain(_));
        (self.connection.socket(), if awaits_report { Interest::ERROR } else { Interest::WRITABLE })
    }
}

pub struct Receiving<'a> {
    connection: &'a Connection,
    unfilled: CursorMut<SpanMut<'a>>,
    left: usize,
    sums: Checksums<'a>,
}

impl<'a> Receiving<'a> {
    pub(super) fn new(stripe: &'a Stripe, spans: Vec<SpanMut<'a>>, lens: &'a [usize]) -> Self {
        let left = spans.iter().map(Piece::len).sum();
        let unfilled = CursorMut::new(spans);
        Self { connection: &stripe.connection, unfilled, left, sums: Checksums::new(lens) }
    }

    pub fn into_sums(self) -> Vec<u32> {
        self.sums.into_sums()
    }
}

impl Flow for Receiving<'_> {
    fn bytes_left(&self) -> usize {
        self.left
    }

    fn is_done(&self) -> bool {
        self.left == 0
    }

    fn advance(&mut self, max_bytes: usize) -> io::Result<()> {
        let filled = self.connection.try_read(&mut self.unfilled.peek(max_bytes, Socket::MAX_SPANS))?;
        if filled == 0 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
        }
        self.sums.add(self.unfilled.pieces(filled));
        self.left -= filled;
        Ok(())
    }

    fn awaited(&self) -> (&Socket, Interest) {
        self.connection.socket().wake_after(if self.left >= *LOWAT { *LOWAT } else { 1 });
        (self.connection.socket(), Interest::READABLE)
    }
}

/// Moves the flows to their ends.
pub async fn run(
    flows: &mut [impl Flow],
    chunk_bytes: NonZeroUsize,
    activity: &Activity,
) -> Result<(), Error> {
    loop {
        let mut open: Vec<_> = flows.iter_mut().filter(|flow| !flow.is_done()).collect();
        let left: usize = open.iter().map(|flow| flow.bytes_left()).sum();
        let is_stalled = Mutex::new(Ok(true));
        let helpers = (left / BYTES_PER_THREAD).saturating_sub(1);
        parallel::in_groups(&mut open, helpers, |group, threads| {
            let outcome = take_turn(group, chunk_bytes.get().min(*CHUNK), threads > 1);
            let mut all = is_stalled.lock();
            if all.is_ok() && !matches!(outcome, Ok(true)) {
                *all = outcome;
            }
        });
        let is_stalled = is_stalled.into_inner()?;
        if open.iter().map(|flow| flow.bytes_left()).sum::<usize>() < left {
            activity.note();
        }
        open.retain(|flow| !flow.is_done());
        if open.is_empty() {
            return Ok(());
        } else if is_stalled {
            let awaited: Vec<_> = open.iter().map(|flow| flow.awaited()).collect();
            Socket::until_any(&awaited).await?;
        } else {
            tokio::task::yield_now().await;
        }
    }
}

/// Moves the flows in turn for a short while. Returns whether all that are left have to wait.
fn take_turn(flows: &mut [&mut impl Flow], chunk_bytes: usize, has_helpers: bool) -> io::Result<bool> {
    // Without idle helpers the process is busy, so this thread has other tasks to run.
    let end = Instant::now() + if has_helpers { *TURN_WITH_HELPERS } else { TURN_ALONE };
    loop {
        let mut has_advanced = false;
        for flow in flows.iter_mut().filter(|flow| !flow.is_done()) {
            match flow.advance(chunk_bytes) {
                Ok(()) => has_advanced = true,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        if *ONE == 1 && has_helpers { std::thread::yield_now(); }
        let mut awaited = flows.iter().filter(|it| !it.is_done()).map(|it| it.awaited()).peekable();
        if !has_advanced
            && (!has_helpers
                || awaited.peek().is_none()
                || if *SPIN == 1 { std::thread::yield_now(); false } else { !Socket::block_until_any(awaited, *LONGEST_BLOCK) })
        {
            return Ok(true);
        }
        if Instant::now() >= end {
            return Ok(false);
        }
    }
}
