//! The removal of every key that has a prefix.

use super::arguments::Key;
use crate::client::Client;
use crate::error::Error;
use futures_util::FutureExt;
use tensortier_common::{NamespaceKind, Status, Tier};
use tokio::time::Instant;

/// A listing may miss keys that change nodes, so it is repeated while they may have, up to this often.
const MAX_PASSES: usize = 8;

impl Client {
    /// Removes the keys that start with `prefix`, and returns how many there were. Keys that are put
    /// meanwhile may stay. After an error some keys may be left, and the call can be repeated.
    pub async fn remove_prefix(&self, prefix: impl Key) -> Result<u64, Error> {
        let prefix = prefix.as_ref();
        if prefix.is_empty() {
            let why = "the prefix is empty; to remove every key, clear the namespace";
            return Err(Error::Invalid(why.into()));
        }
        let start = Instant::now();
        if self.kind() == NamespaceKind::Cache
            && self.node_stats().await?.tiers.contains_key(&Tier::Object)
        {
            let why = "the keys of a cache with an object tier cannot be found by prefix; remove them \
                       by name, or clear the namespace";
            return Err(Error::Refused(why.into()));
        }
        let mut removed = 0;
        for _ in 0..MAX_PASSES {
            let before = self.confirmed_routes(&self.router()).await?;
            let count = self.with_time_left(start).remove_listed(prefix).await?;
            removed += count;
            let after = self.confirmed_routes(&self.router()).await?;
            let Some((before, after)) = before.zip(after) else { return Ok(removed) };
            let mut away = after.map.nodes.values().filter(|node| !node.serves_caches());
            if let Some(node) = away.next().filter(|_| self.is_pooled()) {
                let why = format!("node {:?} is away, and may have more of these keys", node.id);
                return Err(Error::failed(Status::Unavailable, why));
            }
            // A cache's entries move without a change of the map.
            let may_have_moved =
                if self.is_pooled() { count > 0 } else { before.map.epoch != after.map.epoch };
            if !may_have_moved {
                return Ok(removed);
            }
        }
        let why = "keys with this prefix kept arriving or moving between nodes";
        Err(Error::failed(Status::Timeout, why))
    }

    async fn remove_listed(&self, prefix: &[u8]) -> Result<u64, Error> {
        let start = Instant::now();
        let mut removed = 0;
        let mut cursor = None;
        loop {
            let page = self.with_time_left(start).list(prefix, cursor).await?;
            let keys: Vec<_> = page.keys.into_iter().map(|info| info.key).collect();
            let statuses = self.with_time_left(start).batch_remove(&keys).boxed().await?.check()?;
            removed += statuses.iter().filter(|&&status| status == Status::Ok).count() as u64;
            cursor = page.next;
            if cursor.is_none() {
                return Ok(removed);
            }
        }
    }
}
