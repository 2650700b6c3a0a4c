//! The keys that one request uses, in order.

use super::class;
use super::usage::UsageFields;
use tensortier_common::cache::Usage;

/// The state of one client's call across store calls. Its keys form a *run*: they share one time, and
/// are evicted from the last to the first.
///
/// A node keeps one for each stream, and starts each client's call with the default. A run that is
/// dropped early only makes the rest of its call count as a later request.
#[derive(Debug, Clone, Default)]
pub struct Run {
    /// `None` until the first use, which advances the clock.
    pub(in crate::core) time: Option<u64>,
    /// The depth of the next key.
    pub(in crate::core) depth: u32,
    /// The class of the previous key, if a match has chosen that.
    pub(in crate::core) matched_class: Option<usize>,
}

impl Run {
    /// The run that goes on after the key with this usage.
    pub(in crate::core) fn after(usage: Usage, now: u64) -> Self {
        let matched_class = Some(usage.class()).filter(|&class| class::is_matched(class));
        Self { time: Some(usage.time(now)), depth: usage.depth() + 1, matched_class }
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.time.is_some()
    }

    /// Accounts for keys that a copy of this run is used for.
    pub(crate) fn skip(&mut self, keys: usize) {
        self.depth = self.depth.saturating_add(keys as u32);
    }
}
