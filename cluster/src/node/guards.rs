//! Key locks, and the guard that restores the state when a future ends or is dropped.

use super::cluster_node::ClusterNode;
use super::io::World;
use super::state::State;

/// Runs a closure on the state when it is dropped, and then wakes the tasks that wait for keys. It
/// takes the state's lock, so it must not be dropped while that is held.
pub(super) struct CleanupGuard<'a, W: World, F: FnMut(&mut State)> {
    pub node: &'a ClusterNode<W>,
    pub cleanup: F,
}

impl<W: World, F: FnMut(&mut State)> Drop for CleanupGuard<'_, W, F> {
    fn drop(&mut self) {
        (self.cleanup)(&mut self.node.state.write());
        self.node.released.notify_waiters();
    }
}

impl<W: World> ClusterNode<W> {
    /// Locks the keys at all these positions at once, until the guard is dropped. If the future is
    /// dropped, it has locked nothing.
    pub(super) async fn lock_keys(
        &self,
        positions: Vec<u64>,
    ) -> CleanupGuard<'_, W, impl FnMut(&mut State)> {
        loop {
            let released = self.released.notified();
            {
                let mut state = self.state.write();
                if !positions.iter().any(|position| state.locked.contains(position)) {
                    state.locked.extend(&positions);
                    break;
                }
            }
            released.await;
        }
        let unlock = move |state: &mut State| {
            for position in &positions {
                state.locked.remove(position);
            }
        };
        CleanupGuard { node: self, cleanup: unlock }
    }
}
