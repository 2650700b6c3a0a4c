//! Busy-polls for a peer that has been answering quickly. Waking a thread costs both sides more
//! than a small request does, above all in a virtual machine.

use parking_lot::Mutex;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

/// The longest wait that spins by yielding, so that other threads and tasks run meanwhile.
const LIMIT: Duration = Duration::from_micros(500);
/// The longest wait that spins on memory alone, which keeps everything else from its core.
const TIGHT_LIMIT: Duration = Duration::from_micros(100);
/// The fewest short waits in a row that it takes to spin. A wasted spin doubles that number.
const MIN_REQUIRED_WAITS: u32 = 2;

/// The recent waits for one peer. It never takes more than `MAX_REQUIRED_WAITS` short ones to spin.
#[derive(Debug)]
struct History<const MAX_REQUIRED_WAITS: u32> {
    /// How many short waits there have been in a row.
    short_waits: u32,
    /// How many it takes to start spinning.
    required_waits: u32,
}

impl<const MAX_REQUIRED_WAITS: u32> Default for History<MAX_REQUIRED_WAITS> {
    fn default() -> Self {
        Self { short_waits: 0, required_waits: MIN_REQUIRED_WAITS }
    }
}

impl<const MAX_REQUIRED_WAITS: u32> History<MAX_REQUIRED_WAITS> {
    fn favours_spinning(&self) -> bool {
        self.short_waits >= self.required_waits
    }

    fn record(&mut self, short: bool) {
        if self.favours_spinning() {
            let required_waits =
                if short { self.required_waits - 1 } else { 2 * self.required_waits };
            self.required_waits = required_waits.clamp(MIN_REQUIRED_WAITS, MAX_REQUIRED_WAITS);
        }
        self.short_waits = if short { self.short_waits.saturating_add(1) } else { 0 };
    }
}

/// Lets other threads run, and has the runtime poll this task again after it has polled its sockets.
fn yield_to_others(cx: &mut Context<'_>) {
    // The kernel often wakes the peer on this same core, so the peer must get a chance to run.
    std::thread::yield_now();
    let _: Poll<()> = pin!(tokio::task::yield_now()).poll(cx);
}

/// Decides whether the waits on one socket spin.
#[derive(Debug, Default)]
pub(crate) struct SocketSpinner(Mutex<History<16>>);

impl SocketSpinner {
    /// Waits for `event`. Dropping the future only drops `event`.
    pub(crate) async fn wait<T>(&self, event: impl Future<Output = T>) -> T {
        let mut event = pin!(event);
        let mut since = None::<Instant>;
        let spins = self.0.lock().favours_spinning();
        let output = poll_fn(|cx| {
            let polled = event.as_mut().poll(cx);
            let waiting = polled.is_pending().then(|| *since.get_or_insert_with(Instant::now));
            if spins && waiting.is_some_and(|since| since.elapsed() < LIMIT) {
                yield_to_others(cx);
            }
            polled
        })
        .await;
        since.inspect(|since| self.0.lock().record(since.elapsed() < LIMIT));
        output
    }
}

/// Decides whether the waits for one change of shared memory spin.
#[derive(Debug, Default)]
pub struct MemorySpinner {
    /// A tight spin is always wasted while the peer shares the core, so it is tried again only rarely.
    tight: History<256>,
    yielding: History<16>,
}

impl MemorySpinner {
    /// The first step of a wait that has begun at `start`. It makes no system call, and returns whether
    /// the wait is over.
    pub fn spin(&mut self, start: Instant, mut is_ready: impl FnMut() -> bool) -> bool {
        const CHECKS_PER_LOOK_AT_CLOCK: usize = 8;
        while self.tight.favours_spinning() {
            for _ in 0..CHECKS_PER_LOOK_AT_CLOCK {
                if is_ready() {
                    self.record(Duration::ZERO);
                    return true;
                }
                std::hint::spin_loop();
            }
            if start.elapsed() >= TIGHT_LIMIT {
                break;
            }
        }
        false
    }

    /// The second step, in which others may run. If the wait is not over, the caller sleeps. Either way,
    /// it then calls [`MemorySpinner::record`].
    pub async fn spin_yielding(&self, start: Instant, mut is_ready: impl FnMut() -> bool) -> bool {
        poll_fn(|cx| {
            let is_over = is_ready();
            if is_over || !self.yielding.favours_spinning() || start.elapsed() >= LIMIT {
                return Poll::Ready(is_over);
            }
            yield_to_others(cx);
            Poll::Pending
        })
        .await
    }

    pub fn record(&mut self, wait: Duration) {
        self.tight.record(wait < TIGHT_LIMIT);
        self.yielding.record(wait < LIMIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 waits spin. `is_short` is told each one's number, and whether it spins.
    fn spins(is_short: impl Fn(u32, bool) -> bool) -> usize {
        let mut history = History::<16>::default();
        let wait = |&number: &u32| {
            let spins = history.favours_spinning();
            history.record(is_short(number, spins));
            spins
        };
        (0..10_000).filter(wait).count()
    }

    #[test]
    #[cfg_attr(miri, ignore = "it is slow, and has no unsafe code")]
    fn spins_only_while_waits_stay_short() {
        assert_eq!(spins(|_, _| true), 9998);
        assert!(spins(|number, _| number % 100 != 0) > 9000, "a rare pause");
        assert_eq!(spins(|number, _| number % 2 == 0), 0, "a long copy after each request");
        assert!(spins(|_, spins| !spins) < 600, "spinning itself slows the peer");
    }

    #[tokio::test]
    #[cfg_attr(miri, ignore = "it measures real time")]
    async fn a_long_wait_ends_in_sleep() {
        let spinner = SocketSpinner(Mutex::new(History {
            short_waits: u32::MAX,
            required_waits: MIN_REQUIRED_WAITS,
        }));
        let mut pause = pin!(tokio::time::sleep(250 * LIMIT));
        let mut late_polls = 0;
        let mut since = None;
        let counted = poll_fn(|cx| {
            late_polls += u32::from(since.get_or_insert_with(Instant::now).elapsed() > 100 * LIMIT);
            pause.as_mut().poll(cx)
        });
        spinner.wait(counted).await;
        assert!((1..1000).contains(&late_polls), "{late_polls}");
        assert!(!spinner.0.lock().favours_spinning());
    }
}
