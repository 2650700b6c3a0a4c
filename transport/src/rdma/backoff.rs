//! Which paths new streams leave out, since trying one that is broken costs a call seconds.

use super::MAX_DEVICES;
use std::time::Duration;
use tokio::time::Instant;

const FIRST: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(3600);
/// So many calls in a row that were cancelled on RDMA are no coincidence.
const ABANDONED_CALLS: usize = 3;

/// The pause after a failure, which doubles while failures follow each other.
#[derive(Debug, Clone, Copy, Default)]
pub struct Rest {
    /// When the latest pause ends, and how long it is.
    latest: Option<(Instant, Duration)>,
}

impl Rest {
    pub fn begin(&mut self, now: Instant) {
        // Each stream finds the same failure.
        if !self.lasts(now) {
            let length = self.latest.map_or(FIRST, |(_, length)| (2 * length).min(LONGEST));
            self.latest = Some((now + length, length));
        }
    }

    pub fn lasts(&self, now: Instant) -> bool {
        self.latest.is_some_and(|(end, _)| now < end)
    }

    /// Notes a success. One during the pause began before the failure, and so counts for nothing.
    pub fn forget(&mut self, now: Instant) {
        if !self.lasts(now) {
            self.latest = None;
        }
    }
}

#[derive(Debug)]
pub struct PathBackoff {
    /// By device, or `None` if the peer has no device for it.
    paths: [Option<Rest>; MAX_DEVICES],
    /// The uses of RDMA that have begun since bytes last moved, and have not come to their end.
    unfinished: usize,
    /// When the first of those began.
    unfinished_since: Option<Instant>,
}

impl Default for PathBackoff {
    fn default() -> Self {
        Self { paths: [Some(Rest::default()); MAX_DEVICES], unfinished: 0, unfinished_since: None }
    }
}

impl PathBackoff {
    /// Notes that the path has moved a payload. A probe proves less, and does not count.
    pub fn worked(&mut self, device: usize, now: Instant) {
        self.paths[device].get_or_insert_default().forget(now);
        self.unfinished = 0;
    }

    pub fn failed(&mut self, device: usize, now: Instant) {
        self.paths[device].iter_mut().for_each(|rest| rest.begin(now));
        self.unfinished = 0;
    }

    pub fn unpaired(&mut self, device: usize) {
        self.paths[device] = None;
    }

    pub fn is_paired(&self, device: usize) -> bool {
        self.paths[device].is_some()
    }

    pub fn is_working(&self, device: usize) -> bool {
        self.paths[device].is_some_and(|rest| rest.latest.is_none())
    }

    pub fn is_worth_trying(&self, device: usize, now: Instant) -> bool {
        self.paths[device].is_some_and(|rest| !rest.lasts(now))
    }

    /// Notes that a call waits for a probe or a payload. If it is cancelled, no `ended` follows.
    pub fn began(&mut self, now: Instant) {
        if self.unfinished == 0 {
            self.unfinished_since = Some(now);
        }
        self.unfinished += 1;
    }

    pub fn ended(&mut self) {
        self.unfinished = self.unfinished.saturating_sub(1);
    }

    /// Whether several calls have gone unanswered for `timeout`. A caller whose deadline is shorter
    /// than the devices' retries learns of a failure in no other way.
    pub fn are_silent(&self, now: Instant, timeout: Duration) -> bool {
        self.unfinished >= ABANDONED_CALLS
            && self.unfinished_since.is_some_and(|since| now >= since + timeout)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn rests_double_up_to_an_hour_and_start_again_after_success() {
        let mut rests = PathBackoff::default();
        let mut now = Instant::now();
        rests.unpaired(1);
        for seconds in [30, 60, 120, 240, 480, 960, 1920, 3600, 3600, 30] {
            if seconds == 30 {
                rests.worked(0, now);
            }
            rests.failed(0, now);
            rests.worked(0, now + SECOND);
            rests.failed(0, now + SECOND);
            now += seconds * SECOND;
            assert!(!rests.is_worth_trying(0, now - SECOND) && rests.is_worth_trying(0, now));
        }
        rests.failed(1, now);
        assert!(!rests.is_paired(1) && rests.is_worth_trying(2, now));
    }

    #[test]
    fn only_a_run_of_abandoned_calls_is_silence() {
        let mut rests = PathBackoff::default();
        let start = Instant::now();
        let later = start + SECOND;
        for _ in 0..ABANDONED_CALLS {
            assert!(!rests.are_silent(later, SECOND));
            // Its probe is answered, and its payload is not.
            rests.began(start);
            rests.ended();
            rests.began(start);
        }
        assert!(rests.are_silent(later, SECOND) && !rests.are_silent(later, 2 * SECOND));
        rests.worked(0, later);
        assert!(!rests.are_silent(later, SECOND));
    }
}
