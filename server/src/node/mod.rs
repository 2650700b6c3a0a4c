//! One node: its store, its clients, and the conversation on each of their lanes.

mod allowance;
mod conversation;
mod get;
mod keys;
mod lane;
mod ledger;
mod put;
mod session;
mod token;

pub use token::Token;

use crate::config::Config;
use parking_lot::Mutex;
use session::Sessions;
use std::sync::Arc;
use std::time::Instant;
use tensortier_common::NodeStats;
use tensortier_common::wire::{Greeting, Refusal};
use tensortier_platform::{Arena, SpanMut};
use tensortier_storage::{Block, Moment, Namespace, NamespaceError, Pool, Store, Turn};
use tokio::sync::Semaphore;

pub struct Node {
    id: String,
    greeting: Greeting,
    token: Option<Token>,
    arena: Arena,
    pool: Arc<Pool>,
    store: Mutex<Store>,
    sessions: Mutex<Sessions>,
    max_lanes: usize,
    free_lanes: Semaphore,
    started: Instant,
}

impl Node {
    pub fn new(
        id: String,
        config: &Config,
        greeting: Greeting,
        token: Option<Token>,
        arena: Arena,
    ) -> Self {
        let pool = Pool::new(arena.mapping().size() as u64);
        Self {
            id,
            greeting,
            token,
            arena,
            store: Mutex::new(Store::new(pool.clone(), config.dram_max_objects)),
            sessions: Mutex::new(Sessions::new(pool.capacity_bytes())),
            pool,
            max_lanes: config.max_connections as usize,
            free_lanes: Semaphore::new(config.max_connections as usize),
            started: Instant::now(),
        }
    }

    fn now(&self) -> Moment {
        Moment::default().after(self.started.elapsed())
    }

    fn with_turn<R>(
        &self,
        namespace: Namespace<'_>,
        work: impl FnOnce(&mut Turn<'_>) -> R,
    ) -> Result<R, Refusal> {
        let now = self.now();
        Ok(work(&mut self.store.lock().turn(namespace, now).map_err(refusal)?))
    }

    /// The pages of `block`, which must outlive their use.
    fn spans<'a>(&'a self, block: &'a Block) -> impl Iterator<Item = SpanMut<'a>> {
        let span = |offset, len| {
            self.arena.mapping().span_mut(offset, len).expect("the pool is the arena's size")
        };
        block.extents().iter().map(move |extent| span(extent.offset, extent.len))
    }

    /// Frees all that has expired or been cleared, letting other requests in between turns.
    async fn tidy(&self) {
        while !self.store.lock().tidy(self.now()) {
            tokio::task::yield_now().await;
        }
    }

    pub async fn stats(&self) -> NodeStats {
        self.tidy().await;
        let mut stats = self.store.lock().stats();
        stats.id = self.id.clone();
        stats.version = env!("CARGO_PKG_VERSION").into();
        stats.uptime_seconds = self.started.elapsed().as_secs();
        stats.clients = self.sessions.lock().count() as u64;
        stats.connections = (self.max_lanes - self.free_lanes.available_permits()) as u64;
        stats
    }
}

fn refusal(error: NamespaceError) -> Refusal {
    match error {
        NamespaceError::Kind(kind) => Refusal::Kind(kind),
        NamespaceError::TooMany => Refusal::Busy(format!(
            "it has {} namespaces",
            tensortier_common::limits::MAX_NAMESPACES
        )),
    }
}
