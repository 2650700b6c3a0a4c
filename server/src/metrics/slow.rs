//! Rate-limits the log lines about slow requests, since a stalled disk makes every request slow.

use parking_lot::Mutex;
use std::time::{Duration, Instant};

const MIN_LINE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SlowLog(Mutex<State>);

#[derive(Default)]
struct State {
    last_line: Option<Instant>,
    unlogged: u64,
}

impl SlowLog {
    /// If a line may be written at `now`, returns how many were suppressed since the last one.
    pub fn admit(&self, now: Instant) -> Option<u64> {
        let mut state = self.0.lock();
        if state.last_line.is_some_and(|last| now < last + MIN_LINE_INTERVAL) {
            state.unlogged += 1;
            return None;
        }
        state.last_line = Some(now);
        Some(std::mem::take(&mut state.unlogged))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_a_line_a_second_and_counts_the_rest() {
        let log = SlowLog::default();
        let start = Instant::now();
        let admitted = [0, 1, 999, 1000, 1500, 9000, 10_000]
            .map(|at| log.admit(start + Duration::from_millis(at)));
        assert_eq!(admitted, [Some(0), None, None, Some(2), None, Some(1), Some(0)]);
    }
}
