//! Which paths new streams skip after a failure, since trying a broken path costs a call seconds.

use super::settings::MAX_DEVICES;
use std::time::Duration;
use tokio::time::Instant;

const FIRST: Duration = Duration::from_secs(30);
const LONGEST: Duration = Duration::from_secs(3600);
/// If this many calls in a row are cancelled while they wait for RDMA, it is taken to be broken.
const ABANDONED_CALLS: usize = 3;

/// The pause after a failure, which doubles while failures follow each other.
#[derive(Debug, Clone, Copy, Default)]
pub struct Backoff {
    /// When the latest pause ends, and how long it is.
    latest: Option<(Instant, Duration)>,
}

impl Backoff {
    pub fn begin(&mut self, now: Instant) {
        // Every stream reports the same failure, so only the first report starts a pause.
        if !self.lasts(now) {
            let length = self.latest.map_or(FIRST, |(_, length)| (2 * length).min(LONGEST));
            self.latest = Some((now + length, length));
        }
    }

    pub fn lasts(&self, now: Instant) -> bool {
        self.latest.is_some_and(|(end, _)| now < end)
    }

    /// Records a success. A transfer that ends during the pause began before the failure, and is
    /// ignored.
    pub fn forget(&mut self, now: Instant) {
        if !self.lasts(now) {
            self.latest = None;
        }
    }
}

/// The backoff of each path to one peer.
#[derive(Debug)]
pub struct PathBackoff {
    /// Indexed by device. `None` if the peer has no device to pair with it.
    paths: [Option<Backoff>; MAX_DEVICES],
    /// The uses of RDMA that have begun since bytes last moved, and have not come to their end.
    unfinished: usize,
    /// When the first of those began.
    unfinished_since: Option<Instant>,
}

impl Default for PathBackoff {
    fn default() -> Self {
        Self {
            paths: [Some(Backoff::default()); MAX_DEVICES],
            unfinished: 0,
            unfinished_since: None,
        }
    }
}

impl PathBackoff {
    /// Notes that the path has moved a payload. A probe proves less, and does not count.
    pub fn worked(&mut self, device: usize, now: Instant) {
        self.paths[device].get_or_insert_default().forget(now);
        self.unfinished = 0;
    }

    pub fn failed(&mut self, device: usize, now: Instant) {
        self.paths[device].iter_mut().for_each(|backoff| backoff.begin(now));
        self.unfinished = 0;
    }

    pub fn unpaired(&mut self, device: usize) {
        self.paths[device] = None;
    }

    pub fn is_paired(&self, device: usize) -> bool {
        self.paths[device].is_some()
    }

    pub fn is_working(&self, device: usize) -> bool {
        self.paths[device].is_some_and(|backoff| backoff.latest.is_none())
    }

    pub fn is_worth_trying(&self, device: usize, now: Instant) -> bool {
        self.paths[device].is_some_and(|backoff| !backoff.lasts(now))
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
    fn pauses_double_up_to_an_hour_and_start_again_after_success() {
        let mut backoff = PathBackoff::default();
        let mut now = Instant::now();
        backoff.unpaired(1);
        for seconds in [30, 60, 120, 240, 480, 960, 1920, 3600, 3600, 30] {
            if seconds == 30 {
                backoff.worked(0, now);
            }
            backoff.failed(0, now);
            backoff.worked(0, now + SECOND);
            backoff.failed(0, now + SECOND);
            now += seconds * SECOND;
            assert!(!backoff.is_worth_trying(0, now - SECOND) && backoff.is_worth_trying(0, now));
        }
        backoff.failed(1, now);
        assert!(!backoff.is_paired(1) && backoff.is_worth_trying(2, now));
    }

    #[test]
    fn only_a_run_of_abandoned_calls_is_silence() {
        let mut backoff = PathBackoff::default();
        let start = Instant::now();
        let later = start + SECOND;
        for _ in 0..ABANDONED_CALLS {
            assert!(!backoff.are_silent(later, SECOND));
            // Its probe is answered, and its payload is not.
            backoff.began(start);
            backoff.ended();
            backoff.began(start);
        }
        assert!(backoff.are_silent(later, SECOND) && !backoff.are_silent(later, 2 * SECOND));
        backoff.worked(0, later);
        assert!(!backoff.are_silent(later, SECOND));
    }
}
