//! Busy-polls a socket whose peer has been answering quickly. Waking a thread costs both sides more
//! than a small request does, above all in a virtual machine.

use parking_lot::Mutex;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

/// A wait of up to this long counts as short. No wait spins for longer.
const LIMIT: Duration = Duration::from_micros(500);
/// The bounds on how many short waits in a row it takes to spin. A wasted spin doubles that number.
const MIN_REQUIRED_WAITS: u32 = 2;
const MAX_REQUIRED_WAITS: u32 = 16;

/// The recent waits on one socket.
#[derive(Debug)]
struct History {
    /// How many short waits there have been in a row.
    short_waits: u32,
    /// How many it takes to start spinning.
    required_waits: u32,
}

impl Default for History {
    fn default() -> Self {
        Self { short_waits: 0, required_waits: MIN_REQUIRED_WAITS }
    }
}

impl History {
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

/// Decides whether the waits on one socket spin.
#[derive(Debug, Default)]
pub(crate) struct Spinner(Mutex<History>);

impl Spinner {
    /// Waits for `event`. It spins by yielding, so the thread's other tasks and sockets are served
    /// meanwhile. Dropping the future only drops `event`.
    pub(crate) async fn wait<T>(&self, event: impl Future<Output = T>) -> T {
        let mut event = pin!(event);
        let mut since = None::<Instant>;
        let spins = self.0.lock().favours_spinning();
        let output = poll_fn(|cx| {
            let polled = event.as_mut().poll(cx);
            let waiting = polled.is_pending().then(|| *since.get_or_insert_with(Instant::now));
            if spins && waiting.is_some_and(|since| since.elapsed() < LIMIT) {
                // The kernel often wakes the peer on this same core, so the peer must get a chance to
                // run.
                std::thread::yield_now();
                // Polling `yield_now` once makes the runtime wake this task after it has polled its
                // sockets.
                let _: Poll<()> = pin!(tokio::task::yield_now()).poll(cx);
            }
            polled
        })
        .await;
        since.inspect(|since| self.0.lock().record(since.elapsed() < LIMIT));
        output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 waits spin. `is_short` is told each one's number, and whether it spins.
    fn spins(is_short: impl Fn(u32, bool) -> bool) -> usize {
        let mut history = History::default();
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
        let spinner = Spinner(Mutex::new(History {
            short_waits: MAX_REQUIRED_WAITS,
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
