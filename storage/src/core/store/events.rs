//! Recording in the journal what the store gains and loses.

use super::state::Store;
use crate::core::index::EntryId;
use tensortier_common::cache::Loss;

impl Store {
    /// The entry has just been inserted.
    pub(super) fn report_gain(&mut self, _id: EntryId) {
        let _ = &self.journal;
    }

    /// The entry is about to be discarded.
    pub(super) fn report_loss(&mut self, _id: EntryId, _loss: Loss) {}
}
