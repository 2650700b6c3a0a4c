//! Whether a client is in the middle of something, so that an idle one can be dismissed safely.

use parking_lot::Mutex;
use std::time::Instant;
use tensortier_transport::Error;
use tokio::sync::Notify;

pub struct Presence {
    state: Mutex<State>,
    dismissal: Notify,
}

struct State {
    requests: usize,
    last_seen: Instant,
    dismissed: bool,
}

/// A request in progress.
pub struct Busy<'a>(&'a Presence);

impl Default for Presence {
    fn default() -> Self {
        let state = State { requests: 0, last_seen: Instant::now(), dismissed: false };
        Self { state: Mutex::new(state), dismissal: Notify::new() }
    }
}

impl Presence {
    pub fn begin(&self) -> Result<Busy<'_>, Error> {
        let mut state = self.state.lock();
        if state.dismissed {
            return Err(Error::Closed);
        }
        state.requests += 1;
        Ok(Busy(self))
    }

    pub fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        (state.requests == 0 && !state.dismissed).then_some(state.last_seen)
    }

    /// Ends all the client's streams, if it is idle and `holds_nothing`. No request begins meanwhile.
    pub fn dismiss(&self, holds_nothing: impl FnOnce() -> bool) -> bool {
        let mut state = self.state.lock();
        let may_go = state.requests == 0 && !state.dismissed && holds_nothing();
        if may_go {
            state.dismissed = true;
            self.dismissal.notify_waiters();
        }
        may_go
    }

    pub fn is_dismissed(&self) -> bool {
        self.state.lock().dismissed
    }

    pub async fn until_dismissed(&self) {
        let dismissal = self.dismissal.notified();
        if !self.is_dismissed() {
            dismissal.await;
        }
    }
}

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.requests -= 1;
        state.last_seen = Instant::now();
    }
}
