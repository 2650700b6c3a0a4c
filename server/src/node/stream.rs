//! A stream's life on the node: handshake, conversation and clean-up.

use super::access::{self, Origin};
use super::clustered::namespace_timeout;
use super::handler::{Exposed, RequestHandler};
use super::session::Session;
use super::{Node, refusal};
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::node::Rejection;
use tensortier_common::NamespaceKind;
use tensortier_common::access::{Action, Rights};
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::{Hello, Refusal, Reply, Tls, Welcome};
use tensortier_platform::owner::Connection;
use tensortier_storage::Namespace;
use tensortier_transport::{Accepted, Error, Stream, Transport, greet};
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A stream that has been let in.
struct AcceptedStream<'a> {
    hello: Hello,
    rights: Rights,
    kind: NamespaceKind,
    session: Arc<Session>,
    _place: SemaphorePermit<'a>,
}

impl Node {
    pub async fn serve_stream(self: Arc<Self>, accepted: Accepted) {
        let Accepted { mut stream, transport, addresses, permit, connection: _in_use } = accepted;
        let peer = addresses.map(|connection| connection.peer);
        let error = match permit.run(self.receive(&mut stream, (transport, addresses))).await {
            Some(Ok(guest)) => self.converse(guest, &mut stream, transport, peer).await,
            Some(Err(error)) => error,
            None => Error::Closed,
        };
        match error {
            _ if error.is_damage() => {
                self.storage.with_store(|store| store.counters().checksum_failures += 1);
                tracing::warn!(%transport, ?peer, "closed a connection: {error}")
            }
            Error::Closed | Error::Io(_) | Error::Refused(Refusal::NotMember(_)) => {
                tracing::trace!(%transport, ?peer, "stream ended: {error}")
            }
            _ => tracing::warn!(%transport, ?peer, "closed a connection: {error}"),
        }
    }

    fn membership(&self) -> Option<(u128, NodeNumber)> {
        let state = self.cluster.as_ref()?.state();
        state.cluster().zip(state.me()).filter(|_| state.refusal().is_none())
    }

    /// Lets a stream in, or tells it why not.
    async fn receive(
        &self,
        stream: &mut Stream,
        path: (Transport, Option<Connection>),
    ) -> Result<AcceptedStream<'_>, Error> {
        let admit = async {
            let (hello, rights, kind) = self.handshake(stream, path).await?;
            let (place, session) = self.find_place(&hello).await?;
            Ok(AcceptedStream { hello, rights, kind, session, _place: place })
        };
        match timeout(HANDSHAKE_TIMEOUT, admit)
            .await
            .unwrap_or(Err(Error::Silent(HANDSHAKE_TIMEOUT)))
        {
            Ok(guest) => Ok(guest),
            Err(error) => Err(self.refuse(stream, error).await),
        }
    }

    /// Returns why the stream ended.
    async fn converse(
        &self,
        guest: AcceptedStream<'_>,
        stream: &mut Stream,
        transport: Transport,
        peer: Option<SocketAddr>,
    ) -> Error {
        let AcceptedStream { hello, rights, kind, session, _place } = guest;
        // If this task is dropped, as at shutdown, the client may still be copying. Leaking its
        // pages keeps another stream from being handed them.
        let mut exposed = ManuallyDrop::new(Exposed::default());
        let max_value_bytes = self.storage.pool().capacity_bytes();
        let durable = self.storage.is_persistent();
        let gpu = self.storage.gpu_share().filter(|_| transport == Transport::Shm);
        let welcome = Welcome {
            session: session.owner.0,
            kind,
            max_value_bytes,
            durable,
            member: self.membership(),
            gpu,
            capabilities: hello.capabilities.agreed(),
            store: self.store_id,
        };
        stream.sender.queue(&Reply::Welcome(welcome));
        let error = tokio::select! {
            biased;
            Err(error) = RequestHandler::run(self, &session, (&hello, &rights), kind, (transport, peer), stream, &mut exposed) => error,
            () = session.presence.until_dismissed() => Error::Closed,
            refusal = access::until_expired(&rights) => refusal.into(),
        };

        let error = self.refuse(stream, error).await;
        if transport == Transport::Shm && !session.presence.is_dismissed() {
            // Only the end of the stream says that the client has let go of the arena.
            stream.receiver.closed().await;
        }
        let Exposed { mut blocks, unfilled, by_dma, view_ids } = ManuallyDrop::into_inner(exposed);
        blocks.extend(unfilled.into_iter().map(tensortier_storage::BlockMut::freeze));
        session.process.free(blocks, by_dma, stream);
        session.release(&view_ids);
        if self.sessions.lock().leave(&session, self.storage.now(), hello.timeout) {
            self.storage.with_store(|store| store.end_pins(session.owner));
        }
        error
    }

    async fn handshake(
        &self,
        stream: &mut Stream,
        (transport, connection): (Transport, Option<Connection>),
    ) -> Result<(Hello, Rights, NamespaceKind), Error> {
        let (mut hello, rights) =
            greet::<Hello>(stream, &self.greeting, self.access.token.as_ref()).await?;
        hello.check()?;
        if self.greeting.tls == Tls::Required && transport == Transport::Tcp {
            return Err(Refusal::NeedsTls.into());
        }
        let origin = match connection {
            None => Origin::User(stream.peer_user()?),
            Some(_) if transport == Transport::Quic && self.certifies_clients => Origin::Certified,
            Some(connection) => Origin::Network(connection),
        };
        self.access.check_user(origin).await?;
        self.access.restrict(&mut hello, &rights)?;
        if transport == Transport::Shm {
            access::check(&rights, Action::Operate("use shared memory"))?;
        }
        let member = self.membership();
        let state = self.cluster.as_ref().map(|cluster| {
            let state = cluster.state();
            (
                state.cluster(),
                state
                    .refusal()
                    .map_or("it has not joined its cluster yet".into(), ToString::to_string),
            )
        });
        let (own_cluster, why) = state.unzip();
        if let Some(why) = why.filter(|_| member.is_none() && !hello.management) {
            return Err(Refusal::NotMember(why).into());
        }
        if hello.cluster.is_some_and(|expected| own_cluster.flatten() != Some(expected)) {
            return Err(Refusal::NotMember(
                "it is not in the cluster that was expected at its address".into(),
            )
            .into());
        }
        if hello.node.is_some_and(|expected| member.map(|(_, own)| own) != Some(expected)) {
            let why = format!("node {:?} has the address of the one that was expected", self.id);
            return Err(Refusal::NotMember(why).into());
        }
        if hello.store.is_some() && hello.store != self.store_id {
            let why = "it is not the node that had this client's retained values, since its disks or \
                       its node.id differ; connect again to use it";
            return Err(Refusal::NotMember(why.into()).into());
        }
        if let Some(cluster) = self.cluster.as_ref().filter(|_| hello.create) {
            let kind = hello.kind.unwrap_or(NamespaceKind::Cache);
            let limit = namespace_timeout(hello.timeout);
            // A cache works all the same without a place in the map.
            if let Err(Rejection::Conflict(why)) =
                cluster.namespace(&hello.namespace, kind, limit).await
                && kind == NamespaceKind::Retained
            {
                return Err(Refusal::Busy(why.to_string()).into());
            }
        }
        let name = &hello.namespace;
        let now = self.storage.now();
        let kind = self.storage.with_store(|store| {
            let kind = hello.kind.or(store.namespace_kind(name)).unwrap_or(NamespaceKind::Cache);
            let mut turn = store.guard(Namespace { name, kind }, now)?;
            if hello.create && self.cluster.is_none() {
                turn.create_namespace().map(|()| kind)
            } else {
                Ok(kind)
            }
        });
        let kind = kind.map_err(refusal)?;
        Ok((hello, rights, kind))
    }

    async fn refuse(&self, stream: &mut Stream, error: Error) -> Error {
        if matches!(error, Error::Wire(_)) {
            self.storage.with_store(|store| store.counters().protocol_errors += 1);
        }
        stream.send_refusal(&error).await;
        error
    }
}
