//! The primary's side of a put of retained values in a cluster.
//!
//! It works in windows as any put does, but receives each window while the one before goes to the other
//! copies. Only one window is replicated at a time, so the writes of a key keep their order.

use super::byte_budget::BytePermit;
use super::clustered::Replication;
use super::handler::RequestHandler;
use crate::cluster::Cluster;
use std::sync::Arc;
use tensortier_cluster::node::Payload;
use tensortier_common::Status;
use tensortier_common::wire::{PutItem, Reply, RequestId, Route, WriteOptions};
use tensortier_storage::{Admission, StallTimeout, Value};
use tensortier_transport::{Error, Payload as _};

/// A large request is cut into about this many windows, so that most of it is received meanwhile.
const WINDOWS_PER_REQUEST: u64 = 4;
/// A smaller window loses more by its own round trips than it gains.
const MIN_WINDOW_BYTES: u64 = 2 << 20;
/// A client on this host copies several times as fast as a network, so there is less to overlap.
const MIN_MAPPED_WINDOW_BYTES: u64 = 16 << 20;

/// A window that has been received, and has not been answered.
struct Unanswered<'a, 'i> {
    items: &'i [PutItem<'i>],
    replication: Replication<'a>,
    permit: BytePermit<'a>,
}

/// The leading items that have up to `bytes` together, and at least one.
fn leading<'i>(items: &'i [PutItem<'i>], mut bytes: u64) -> &'i [PutItem<'i>] {
    let fits = |item: &&PutItem<'_>| bytes.checked_sub(item.len).map(|left| bytes = left).is_some();
    &items[..items.iter().take_while(fits).count().max(1)]
}

impl<'a> RequestHandler<'a, '_> {
    /// Stores and answers every item, in order.
    pub async fn put_replicated(
        &mut self,
        cluster: &Arc<Cluster>,
        mut request_id: RequestId,
        route: Route,
        options: WriteOptions,
        mut items: &[PutItem<'_>],
    ) -> Result<(), Error> {
        let bytes = items.iter().map(|item| item.len).fold(0, u64::saturating_add);
        let least = if route.shares_pages() { MIN_MAPPED_WINDOW_BYTES } else { MIN_WINDOW_BYTES };
        let window_bytes = match options.durable {
            // Each window of durable values waits for the disks.
            true => u64::MAX,
            false => bytes.div_ceil(WINDOWS_PER_REQUEST).max(least),
        };
        let is_elsewhere = vec![false; items.len()];
        let mut unseen = items;
        let mut timeout = StallTimeout::new(self.timeout);
        let mut earlier = None;
        while !items.is_empty() {
            let next = (leading(items, window_bytes), &is_elsewhere[..]);
            let early = earlier.is_some().then(|| self.admit_early(next, options.durable));
            let (window, permit) = match early.transpose()?.filter(|(it, _)| !it.is_empty()) {
                Some(admitted) => admitted,
                // The earlier window may hold the room or the budget that this one waits for.
                None => {
                    self.answer_window(earlier.take()).await?;
                    self.admit_window(next, &mut unseen, options.durable, &mut timeout).await?
                }
            };
            let has_grant = window.iter().any(Admission::is_reserved);
            let admitted = items.split_off(..window.len()).expect("they are among the items");
            let values = self.receive_values(route, admitted, window).await?;
            self.answer_window(earlier.take()).await?;

            let payload = |value: Value| {
                let mut payload = Payload::new(value, options);
                payload.if_version = self.modifiers.if_version;
                Some(payload)
            };
            let changes =
                admitted.iter().zip(values).map(|(it, value)| (it.key, value.map(payload)));
            let replication = self.replicate(cluster, &request_id, changes.collect()).await?;
            let origin = request_id.origin.as_mut().expect("`replicate` has checked it");
            origin.indices.drain(..admitted.len());
            earlier = Some(Unanswered { items: admitted, replication, permit });
            // The client finds the keys of the next grant by counting those granted or answered so far.
            if !has_grant {
                self.answer_window(earlier.take()).await?;
            }
        }
        self.answer_window(earlier).await
    }

    async fn answer_window(&mut self, window: Option<Unanswered<'a, '_>>) -> Result<(), Error> {
        let Some(Unanswered { items, replication, permit }) = window else { return Ok(()) };
        let statuses = replication.statuses().await;
        if let Some(ttl) = self.modifiers.pin_ttl {
            let stored = items.iter().zip(&statuses).filter(|(_, it)| **it == Status::Ok);
            self.with_guard(|guard| {
                stored.for_each(|(item, _)| _ = guard.pin(item.key, self.session.owner, ttl))
            })?;
        }
        drop(permit);
        self.storage.finish_puts((self.namespace, self.locality), items, &statuses).await;
        self.answer(&Reply::Statuses(statuses)).await
    }
}
