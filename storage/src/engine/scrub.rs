//! Scrubbing: verifying stored values against their checksums before a reader needs them.

use super::storage::Storage;
use crate::core::{Namespace, Value};
use std::num::NonZeroUsize;
use std::time::Duration;
use tensortier_common::chunks;
use tensortier_platform::{Cursor, checksum};

/// Other tasks run between two steps.
const STEP_BYTES: NonZeroUsize = NonZeroUsize::new(8 << 20).unwrap();

impl Storage {
    /// Whether a value in DRAM matches its checksum.
    pub async fn is_intact(&self, value: &Value) -> bool {
        let spans: Vec<_> = value.block.spans().collect();
        let mut unread = Cursor::new(&spans);
        let mut sum = 0;
        for step in chunks(value.block.size() as usize, STEP_BYTES) {
            sum = unread.pieces(step.len()).fold(sum, checksum::append);
            tokio::task::yield_now().await;
        }
        sum == value.checksum
    }

    /// Verifies a retained value on disk and in DRAM, and repairs either copy from the other. Returns
    /// false if this node has no good copy. A copy that cannot be read within `limit` counts as good.
    pub async fn scrub(&self, namespace: Namespace<'_>, key: &[u8], limit: Duration) -> bool {
        let start = self.retry(namespace, limit, |guard| {
            let loading = guard.verify_record(key)?;
            Ok((loading, guard.version(key), guard.peek(key)))
        });
        let Ok(Some((mut loading, Some(version), in_dram))) = start.await else { return true };
        if let Some(loading) = &mut loading {
            let _ = tokio::time::timeout(limit, loading.finished()).await;
        }
        let is_good_on_disk = loading.map(|it| it.outcome().is_none_or(|read| read.is_ok()));
        let Some(value) = in_dram else { return is_good_on_disk != Some(false) };
        if !self.is_intact(&value).await {
            let _ = self.with_guard(namespace, |guard| guard.report_damage(key, &value));
            return is_good_on_disk == Some(true);
        }
        if is_good_on_disk == Some(false) {
            let _ = self.with_guard(namespace, |guard| guard.repair(key, version, value));
        }
        true
    }
}
