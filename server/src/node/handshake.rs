//! The checks that a new stream must pass before it may send requests.

use super::access::{self, Origin};
use super::clustered::namespace_timeout;
use super::errors::refusal;
use super::state::Node;
use tensortier_cluster::node::Rejection;
use tensortier_common::NamespaceKind;
use tensortier_common::access::{Action, Rights};
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{Hello, Refusal, Tls};
use tensortier_platform::owner::Connection;
use tensortier_storage::Namespace;
use tensortier_transport::{Error, Stream, Transport, greet};

impl Node {
    /// Authenticates the client, and opens its namespace. Returns its `Hello`, reduced to what its
    /// rights allow, with those rights and the namespace's kind. `connection` is `None` on the Unix
    /// socket. If the future is dropped, the namespace may have been created.
    pub(super) async fn handshake(
        &self,
        stream: &mut Stream,
        connection: Option<Connection>,
    ) -> Result<(Hello, Rights, NamespaceKind), Error> {
        let (mut hello, rights) =
            greet::<Hello>(stream, &self.greeting, self.access.token.as_ref()).await?;
        hello.check()?;
        let transport = stream.transport;
        if self.greeting.tls == Tls::Required && transport == Transport::Tcp {
            return Err(Refusal::NeedsTls.into());
        }
        let is_certified = transport.is_encrypted() && self.requires_client_certificate;
        let origin = match connection {
            None => Origin::User(stream.peer_user()?),
            Some(_) if is_certified => Origin::Certified,
            Some(connection) => Origin::Network(connection),
        };
        self.access.check_user(origin).await?;
        self.access.restrict(&mut hello, &rights)?;
        if transport == Transport::Shm {
            access::check(&rights, Action::Operate("use shared memory"))?;
        }
        self.check_identity(&hello)?;
        let kind = self.open_namespace(&hello).await?;
        Ok((hello, rights, kind))
    }

    /// The id of this node's cluster and the node's number in it, while it is a working member.
    pub(super) fn membership(&self) -> Option<(u128, NodeNumber)> {
        let state = self.cluster.as_ref()?.state();
        state.cluster().zip(state.me()).filter(|_| state.refusal().is_none())
    }

    /// Checks that this node has joined its cluster, and that it is the node which the client
    /// expects at this address. A management stream is admitted before the join.
    fn check_identity(&self, hello: &Hello) -> Result<(), Refusal> {
        let membership = self.membership();
        let mut own_cluster = None;
        if let Some(cluster) = &self.cluster {
            let state = cluster.state();
            if membership.is_none() && !hello.management {
                return Err(Refusal::NotMember(match state.refusal() {
                    Some(reason) => reason.to_string(),
                    None => "it has not joined its cluster yet".into(),
                }));
            }
            own_cluster = state.cluster();
        }
        let own_number = membership.map(|(_, number)| number);
        let reason = if hello.cluster.is_some() && self.cluster.is_none() {
            "it is a standalone node, and a cluster was expected at its address".into()
        } else if hello.cluster.is_some() && hello.cluster != own_cluster {
            "it is not in the cluster that was expected at its address".into()
        } else if hello.node.is_some() && hello.node != own_number {
            format!("node {:?} has the address of the one that was expected", self.id)
        } else if hello.store_id.is_some() && hello.store_id != self.store_id {
            "it is not the node that had this client's retained values, since its disks or its \
             node.id differ; connect again to use it"
                .into()
        } else {
            return Ok(());
        };
        Err(Refusal::NotMember(reason))
    }

    /// Returns the kind of the client's namespace, and creates the namespace if the client asks for
    /// that. It fails if the namespace exists with another kind than the client's.
    async fn open_namespace(&self, hello: &Hello) -> Result<NamespaceKind, Error> {
        let name = &hello.namespace;
        if let Some(cluster) = self.cluster.as_ref().filter(|_| hello.create) {
            let kind = hello.kind.unwrap_or(NamespaceKind::Cache);
            let added = cluster.namespace(name, kind, namespace_timeout(hello.timeout)).await;
            // A cache works even if the map has no room for it.
            if let Err(Rejection::Conflict(reason)) = added
                && kind == NamespaceKind::Retained
            {
                return Err(Refusal::Busy(reason.to_string()).into());
            }
        }
        let now = self.storage.now();
        let kind = self.storage.with_store(|store| {
            let kind = hello.kind.or(store.namespace_kind(name)).unwrap_or(NamespaceKind::Cache);
            let mut guard = store.guard(Namespace { name, kind }, now)?;
            // In a cluster, the store takes its namespaces from the map.
            if hello.create && self.cluster.is_none() {
                guard.create_namespace()?;
            }
            Ok(kind)
        });
        kind.map_err(refusal)
    }
}
