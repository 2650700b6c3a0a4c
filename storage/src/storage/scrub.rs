//! Verifying values against their checksums without a reader.

use super::Storage;
use crate::{Namespace, Value};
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

    /// Verifies a retained value on file and in DRAM, and mends either from the other. Returns false
    /// if this node has no good copy of it. What cannot be read within `limit` counts as good.
    pub async fn scrub(&self, namespace: Namespace<'_>, key: &[u8], limit: Duration) -> bool {
        let start = self.persist(namespace, limit, |turn| {
            let loading = turn.verify_record(key)?;
            Ok((loading, turn.version(key), turn.peek(key)))
        });
        let Ok(Some((mut loading, Some(version), in_dram))) = start.await else { return true };
        if let Some(loading) = &mut loading {
            let _ = tokio::time::timeout(limit, loading.finished()).await;
        }
        let file_is_good = loading.map(|it| it.outcome().is_none_or(|read| read.is_ok()));
        let Some(value) = in_dram else { return file_is_good != Some(false) };
        if !self.is_intact(&value).await {
            let _ = self.with_turn(namespace, |turn| turn.report_damage(key, &value));
            return file_is_good == Some(true);
        }
        if file_is_good == Some(false) {
            let _ = self.with_turn(namespace, |turn| turn.mend(key, version, value));
        }
        true
    }
}
