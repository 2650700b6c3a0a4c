//! Emptying or deleting a namespace, for a client or for the admin port.

use super::{Node, refusal};
use crate::cluster::Cluster;
use std::time::Duration;
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{BegunClear, Namespace, StoreGuard};
use tensortier_transport::Error;
use tokio::time::timeout;

#[derive(Clone, Copy)]
pub struct Clearing<'a> {
    pub namespace: Namespace<'a>,
    pub delete: bool,
    /// In a cluster, what [`begin_clear`] has returned.
    pub ticket: Option<u64>,
    /// Who asks for it, for the log.
    pub author: &'a str,
    /// For each of etcd and the disks.
    pub patience: Duration,
}

/// The first half of a clear in a cluster, which deletes nothing.
pub async fn begin_clear(
    cluster: &Cluster,
    namespace: Namespace<'_>,
    patience: Duration,
) -> Result<u64, Status> {
    match timeout(patience, cluster.begin_clear(namespace.name, namespace.kind)).await {
        Ok(Ok(ticket)) => Ok(ticket),
        Ok(Err(_)) => Err(Status::Full),
        Err(_) => Err(Status::Timeout),
    }
}

impl Node {
    pub fn namespace_kind(&self, name: &str) -> Option<NamespaceKind> {
        self.storage.with_store(|store| store.namespace_kind(name))
    }

    /// Outside a cluster, `in_turn` is handed the local step, and may skip that if it is a resend.
    pub(super) async fn clear(
        &self,
        Clearing { namespace, delete, ticket, author, patience }: Clearing<'_>,
        in_turn: impl FnOnce(&mut dyn FnMut(&mut StoreGuard<'_>)) -> Result<Status, Error>,
    ) -> Result<Status, Error> {
        let storage = &self.storage;
        let mut begun = BegunClear::default();
        let status = match self.cluster.as_ref().zip(ticket) {
            None => in_turn(&mut |turn| {
                let what = if delete { "a namespace is dropped" } else { "a namespace is cleared" };
                tracing::warn!(namespace = namespace.name, by = author, "{what}");
                begun = storage.begin_clear(namespace);
                turn.clear(delete);
            })?,
            Some((cluster, ticket)) => {
                begun = storage.begin_clear(namespace);
                let clear = cluster.finish_clear(namespace.name, delete, ticket, author);
                match timeout(patience, clear).await {
                    Ok(Ok(true)) => Status::Ok,
                    Ok(Ok(false)) => Status::Moved,
                    Ok(Err(_)) => Status::Unavailable,
                    Err(_) => Status::Timeout,
                }
            }
        };
        Ok(storage.finish_clear(namespace, begun, status, patience).await)
    }

    /// For the admin port, which takes both halves of a clear in one request.
    pub async fn clear_now(
        &self,
        namespace: Namespace<'_>,
        delete: bool,
        author: &str,
        patience: Duration,
    ) -> Status {
        let mut ticket = None;
        if let Some(cluster) = &self.cluster {
            match begin_clear(cluster, namespace, patience).await {
                Ok(given) => ticket = Some(given),
                Err(status) => return status,
            }
        }
        let clearing = self
            .clear(Clearing { namespace, delete, ticket, author, patience }, |step| {
                self.storage.with_guard(namespace, step).map(|()| Status::Ok).map_err(refusal)
            });
        match clearing.await {
            Ok(Status::Moved) | Err(_) => Status::Unavailable,
            Ok(status) => status,
        }
    }
}
