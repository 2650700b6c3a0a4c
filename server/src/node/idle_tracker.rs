//! Tracks whether a client has a request in progress, so that an idle one can be disconnected safely.

use parking_lot::Mutex;
use std::time::Instant;
use tensortier_transport::Error;
use tokio::sync::Notify;

/// Counts one session's requests. Once it is disconnected, no request can begin, and each of the
/// session's streams ends.
pub struct IdleTracker {
    state: Mutex<State>,
    disconnection: Notify,
}

struct State {
    active_requests: usize,
    /// When the latest request ended.
    last_active: Instant,
    disconnected: bool,
}

impl State {
    fn is_idle(&self) -> bool {
        self.active_requests == 0 && !self.disconnected
    }
}

/// Keeps the client from counting as idle until it is dropped.
pub struct ActiveRequest<'a>(&'a IdleTracker);

impl Default for IdleTracker {
    fn default() -> Self {
        let state = State { active_requests: 0, last_active: Instant::now(), disconnected: false };
        Self { state: Mutex::new(state), disconnection: Notify::new() }
    }
}

impl IdleTracker {
    /// Fails if the client has been disconnected.
    pub fn begin_request(&self) -> Result<ActiveRequest<'_>, Error> {
        let mut state = self.state.lock();
        if state.disconnected {
            return Err(Error::Closed);
        }
        state.active_requests += 1;
        Ok(ActiveRequest(self))
    }

    /// Returns `None` if the client has a request in progress or has been disconnected.
    pub fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.is_idle().then_some(state.last_active)
    }

    /// Disconnects the client if it is idle and `holds_nothing` agrees, and returns whether it has.
    /// That check runs under the tracker's lock, so no request can begin during it.
    pub fn disconnect_if_idle(&self, holds_nothing: impl FnOnce() -> bool) -> bool {
        let mut state = self.state.lock();
        let may_disconnect = state.is_idle() && holds_nothing();
        if may_disconnect {
            state.disconnected = true;
            self.disconnection.notify_waiters();
        }
        may_disconnect
    }

    pub fn is_disconnected(&self) -> bool {
        self.state.lock().disconnected
    }

    pub async fn until_disconnected(&self) {
        // The future is made before the check, so that a disconnection between them wakes it.
        let disconnection = self.disconnection.notified();
        if !self.is_disconnected() {
            disconnection.await;
        }
    }
}

impl Drop for ActiveRequest<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.active_requests -= 1;
        state.last_active = Instant::now();
    }
}
