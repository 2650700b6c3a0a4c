//! Empties or drops a namespace, for a client, the admin port or an expired lease.
//!
//! In a cluster a clear takes two steps, each a change of the map. [`take_ticket`] deletes nothing,
//! and [`Node::clear`] takes effect only if that ticket is still in the map. A step that reaches etcd
//! late therefore cannot erase later writes.

use super::errors::refusal;
use super::state::Node;
use crate::cluster::Cluster;
use std::time::Duration;
use tensortier_common::Status;
use tensortier_storage::{BegunClear, Namespace, StoreGuard};
use tensortier_transport::Error;
use tokio::time::timeout;

#[derive(Clone, Copy)]
pub struct ClearRequest<'a> {
    pub namespace: Namespace<'a>,
    /// Whether to drop the namespace itself, and not only its values.
    pub delete: bool,
    /// In a cluster, the result of [`take_ticket`].
    pub ticket: Option<u64>,
    /// Who has asked for the clear, for the log.
    pub author: &'a str,
    /// How long to wait for etcd, and how long again for the storage.
    pub limit: Duration,
}

/// The first step of a clear in a cluster.
pub async fn take_ticket(
    cluster: &Cluster,
    namespace: Namespace<'_>,
    limit: Duration,
) -> Result<u64, Status> {
    match timeout(limit, cluster.begin_clear(namespace.name, namespace.kind)).await {
        Ok(Ok(ticket)) => Ok(ticket),
        Ok(Err(_)) => Err(Status::Full),
        Err(_) => Err(Status::Timeout),
    }
}

impl Node {
    /// Clears the namespace. `Moved` means that the ticket is no longer valid.
    ///
    /// Outside a cluster, `run_locally` is given the step that changes the store. It runs that under
    /// the store's lock, or skips it if the request has been resent.
    pub(super) async fn clear(
        &self,
        ClearRequest { namespace, delete, ticket, author, limit }: ClearRequest<'_>,
        run_locally: impl FnOnce(&mut dyn FnMut(&mut StoreGuard<'_>)) -> Result<Status, Error>,
    ) -> Result<Status, Error> {
        let storage = &self.storage;
        let mut begun = BegunClear::default();
        let status = match self.cluster.as_ref().zip(ticket) {
            None => run_locally(&mut |guard| {
                let what = if delete { "a namespace is dropped" } else { "a namespace is cleared" };
                tracing::warn!(namespace = namespace.name, by = author, "{what}");
                begun = storage.begin_clear(namespace);
                guard.clear(delete);
            })?,
            Some((cluster, ticket)) => {
                begun = storage.begin_clear(namespace);
                let clear = cluster.finish_clear(namespace.name, delete, ticket, author);
                match timeout(limit, clear).await {
                    Ok(Ok(true)) => Status::Ok,
                    Ok(Ok(false)) => Status::Moved,
                    Ok(Err(_)) => Status::Unavailable,
                    Err(_) => Status::Timeout,
                }
            }
        };
        if delete && status == Status::Ok {
            self.lookups.forget(namespace.name);
        }
        Ok(storage.finish_clear(namespace, begun, status, limit).await)
    }

    /// Takes both steps of a clear, for a caller that never resends it.
    pub async fn clear_now(
        &self,
        namespace: Namespace<'_>,
        delete: bool,
        author: &str,
        limit: Duration,
    ) -> Status {
        let ticket = match &self.cluster {
            None => None,
            Some(cluster) => match take_ticket(cluster, namespace, limit).await {
                Ok(ticket) => Some(ticket),
                Err(status) => return status,
            },
        };
        let request = ClearRequest { namespace, delete, ticket, author, limit };
        let clearing = self.clear(request, |step| {
            self.storage.with_guard(namespace, step).map(|()| Status::Ok).map_err(refusal)
        });
        match clearing.await {
            Ok(Status::Moved) | Err(_) => Status::Unavailable,
            Ok(status) => status,
        }
    }
}
