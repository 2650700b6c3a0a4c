//! Keeps a stalled disk, which makes every request slow, from flooding the log.

use parking_lot::Mutex;
use std::time::{Duration, Instant};

const LINE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct SlowLog(Mutex<Since>);

#[derive(Default)]
struct Since {
    last_line: Option<Instant>,
    unlogged: u64,
}

impl SlowLog {
    /// If a line may be written now, returns how many were left out since the last.
    pub fn admit(&self, now: Instant) -> Option<u64> {
        let mut since = self.0.lock();
        if since.last_line.is_some_and(|last| now < last + LINE_EVERY) {
            since.unlogged += 1;
            return None;
        }
        since.last_line = Some(now);
        Some(std::mem::take(&mut since.unlogged))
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
