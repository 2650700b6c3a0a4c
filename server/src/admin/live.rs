//! Putting changed settings in force, and keeping them across a restart.

use super::Admin;
use super::failure::Failure;
use crate::config::{Config, Document, Problem};
use crate::kept::{Record, Store};
use crate::node::Node;
use anyhow::Result;
use axum::http::StatusCode;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinError;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Keeper {
    /// It is opened at its first use, when the node's id is known.
    store: Option<Store>,
    /// What the store holds, once that has been read.
    kept: Option<Record>,
    /// A write that has failed may still have reached the store.
    is_in_doubt: bool,
}

/// A task is cancelled only as the node stops.
pub fn stopping(_: JoinError) -> Failure {
    Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the node is stopping")
}

fn log_resumed(kept: &Record, config: &Config) {
    for (setting, change) in &kept.changes {
        let value = &change.changed;
        match config.changes.get(setting) == Some(change) {
            true => tracing::info!(setting, %value, "a live change still holds"),
            false => tracing::warn!(setting, %value, "a newer value replaces this live change"),
        }
    }
}

impl Admin {
    /// Returns the configuration in force, and a warning if a restart would lose it.
    pub(super) async fn change(
        self: Arc<Self>,
        document: Document,
    ) -> Result<(Config, Option<Problem>), Failure> {
        let node = self.node()?;
        let mut keeper = self.keeper.lock().await;
        let current = self.config.lock().clone();
        let patching = tokio::task::spawn_blocking(move || current.patch(&document));
        let next = patching.await.map_err(stopping)??;
        self.put_in_force(node, &next);
        let quotas = next.quotas.len();
        tracing::info!(level = %next.log_level, policy = ?next.policy, quotas, "changed the configuration");
        // The change holds even if it cannot be kept, since an outage is when the log level is needed.
        let warning = self.synchronize(node, &mut keeper).await.err().map(|error| {
            let remedy = "make it in the node's configuration too";
            let message = format!("the change is not kept across a restart: {error:#}; {remedy}");
            tracing::warn!("{message}");
            Problem::new(message)
        });
        Ok((self.config.lock().clone(), warning))
    }

    /// Takes up the changes of the node's earlier runs. It waits for etcd, if they are there.
    pub async fn resume_changes(&self, node: &Node) {
        loop {
            let mut keeper = self.keeper.lock().await;
            let synchronized = self.synchronize(node, &mut keeper).await;
            if keeper.kept.is_some() {
                if let Err(error) = synchronized {
                    tracing::warn!("cannot forget the live changes that were replaced: {error:#}");
                }
                return;
            }
            drop(keeper);
            tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
        }
    }

    /// Applies what the store holds, if that has not been done, and then brings the store up to date.
    async fn synchronize(&self, node: &Node, keeper: &mut Keeper) -> Result<()> {
        let mut config = self.config.lock().clone();
        let store = match &mut keeper.store {
            Some(store) => store,
            unopened => unopened.insert(Store::of(&config, &node.id)?),
        };
        let kept = match &mut keeper.kept {
            Some(kept) => kept,
            unread => {
                let kept = unread.insert(store.read().await?);
                if !kept.changes.is_empty() {
                    config.resume(&kept.changes);
                    log_resumed(kept, &config);
                    self.put_in_force(node, &config);
                }
                kept
            }
        };
        let is_current = kept.changes == config.changes && !keeper.is_in_doubt;
        if is_current || store.is_nowhere() && config.changes.is_empty() {
            return Ok(());
        }
        *kept = Record { sequence: kept.sequence + 1, changes: config.changes };
        let written = store.write(kept).await;
        keeper.is_in_doubt = written.is_err();
        written
    }

    fn put_in_force(&self, node: &Node, next: &Config) {
        node.storage.set_policy(next.policy);
        node.storage.set_quotas(&next.quotas);
        let trimmed = node.storage.clone();
        tokio::spawn(async move { trimmed.tidy().await });
        crate::logging::set_level(next.log_level);
        *self.config.lock() = next.clone();
    }
}
