//! Takes a stream's requests in order, and moves their payloads by any route.

use super::access::visible_part;
use super::errors::refusal;
use super::session::Session;
use super::state::Node;
use super::{access, dma};
use crate::cluster::Cluster;
use crate::metrics::Meter;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::NamespaceKind;
use tensortier_common::access::Rights;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{self, Edit, Hello, Reply, Request, Route};
use tensortier_platform::SegmentMut;
use tensortier_storage::{Block, BlockMut, Namespace, Storage, StoreGuard};
use tensortier_transport::rdma::Channel;
use tensortier_transport::{
    Activity, Error, Stage, Stream, StreamHalves, Transport, heartbeat, mapped,
};
use tokio::sync::Mutex;

/// A network client may stall in a request for this many of its own timeouts.
const LEASE_TIMEOUTS: u32 = 3;

/// What a shared-memory client may be touching, until it says otherwise or closes the stream.
#[derive(Default)]
pub struct Exposed {
    /// The values of a get.
    pub blocks: Vec<Block>,
    /// The pages of a put.
    pub unfilled: Vec<BlockMut>,
    /// Whether a GPU may be copying them.
    pub by_dma: bool,
    /// Loans that the client may not have learnt of.
    pub view_ids: Vec<u64>,
}

pub struct RequestHandler<'a, 'stream> {
    pub node: &'a Node,
    pub storage: &'a Arc<Storage>,
    pub cluster: Option<&'a Arc<Cluster>>,
    /// Of the client's map.
    pub client_epoch: u64,
    /// False if the node could not learn from etcd whether the retained namespace exists.
    pub map_is_current: bool,
    /// etcd has not answered about the cache's namespace, so this stream does not ask again.
    pub etcd_has_failed: bool,
    /// The client's address, unless it is on the Unix socket.
    pub peer: Option<SocketAddr>,
    /// The stream may not touch keys.
    control: bool,
    rights: &'a Rights,
    pub session: &'a Session,
    pub namespace: Namespace<'a>,
    /// The client's.
    pub timeout: Duration,
    transport: Transport,
    halves: StreamHalves<'a, 'stream>,
    rdma: &'a mut Channel,
    exposed: &'a mut Exposed,
    meter: Meter<'a>,
}

impl<'a> RequestHandler<'a, '_> {
    pub async fn run(
        node: &Node,
        session: &Session,
        (hello, rights): (&Hello, &Rights),
        kind: NamespaceKind,
        (transport, peer): (Transport, Option<SocketAddr>),
        stream: &mut Stream,
        exposed: &mut Exposed,
    ) -> Result<Infallible, Error> {
        stream.sender.flush().await?;
        let sender = Mutex::new(&mut stream.sender);
        let mut conversation = RequestHandler {
            node,
            storage: &node.storage,
            cluster: node.cluster.as_ref(),
            client_epoch: 0,
            map_is_current: true,
            etcd_has_failed: false,
            rights,
            peer,
            control: hello.management,
            session,
            namespace: Namespace { name: &hello.namespace, kind },
            timeout: hello.timeout,
            transport,
            halves: StreamHalves {
                receiver: &mut stream.receiver,
                sender: &sender,
                activity: &stream.activity,
                stage: Stage::default(),
                chunk_bytes: NonZeroUsize::new(hello.chunk_bytes as usize)
                    .expect("checked in the handshake"),
            },
            rdma: &mut stream.rdma,
            exposed,
            meter: node.requests.meter(transport, &hello.namespace),
        };
        loop {
            // An idle stream has no timer.
            conversation.halves.receiver.readable().await?;
            let handled = tokio::select! {
                biased;
                handled = conversation.handle_next() => handled,
                error = heartbeat(&sender, hello.timeout) => Err(error),
            };
            conversation.meter.end(handled.is_ok());
            handled?;
            if conversation.halves.receiver.has_buffered() {
                // A long pipeline must not keep other streams of this thread waiting.
                tokio::task::yield_now().await;
            }
        }
    }

    async fn handle_next(&mut self) -> Result<(), Error> {
        let frame = self.lease().bound(self.halves.receiver.frame()).await?;
        let _busy = self.session.idle_tracker.begin_request()?;
        let request: Request = wire::decode(&frame)?;
        request.check()?;
        access::check(self.rights, access::action_of(&request, self.namespace.name))?;
        self.meter.begin(&request);
        let local = self.transport == Transport::Shm;
        self.exposed.by_dma = dma::is_used_by(&request);
        match &request {
            Request::Put { .. } if !self.control => self.add_cache_to_map().await,
            Request::Get { items, .. } => {
                self.until_readable(items.iter().map(|item| item.key)).await
            }
            Request::Exists { keys, .. } | Request::Stat { keys } => {
                self.until_readable(keys.iter().copied()).await
            }
            Request::Edit { edit, keys, .. } if *edit != Edit::Remove => {
                self.until_readable(keys.iter().copied()).await
            }
            _ => {}
        }
        let reply = match request {
            Request::Put { .. }
            | Request::Get { .. }
            | Request::Edit { .. }
            | Request::Clear { .. }
                if self.control =>
            {
                return Err(Error::unexpected("no use of keys on a control stream"));
            }
            Request::Put { route: Route::Mapped, .. }
            | Request::Get { route: Route::Mapped, .. }
            | Request::Peer { route: Route::Mapped, .. }
            | Request::Arena
            | Request::Process
                if !local =>
            {
                return Err(Error::unexpected("no use of shared memory over the network"));
            }
            Request::Put { route, items, .. }
                if route != Route::Mapped
                    && items.iter().any(|item| item.placement == Placement::Ipc) =>
            {
                return Err(Error::unexpected("CUDA IPC only on the mapped route"));
            }
            Request::Get { route, view, items }
                if (view || route != Route::Mapped)
                    && items.iter().any(|item| item.placement == Placement::Ipc) =>
            {
                return Err(Error::unexpected("CUDA IPC only on the mapped route"));
            }
            Request::Put { request_id, route, options, items, check_object_tier } => {
                if check_object_tier {
                    let keys = items.iter().map(|item| item.key);
                    self.storage.prepare_reads(self.namespace, keys).await;
                }
                return self.put(request_id, route, options, &items).await;
            }
            Request::Get { route, view, items } => return self.get(route, view, &items).await,
            Request::Edit { request_id, edit, keys } => {
                Reply::Statuses(self.edit(&request_id, edit, &keys).await?)
            }
            Request::Exists { leading, keys } => {
                Reply::Statuses(self.exists(&keys, leading).await?)
            }
            Request::Stat { keys } => Reply::Stats(self.stat(&keys).await?),
            Request::Scrub { keys } => self.scrub(&keys).await?,
            Request::Clear { request_id, delete, ticket } => {
                self.clear(&request_id, delete, ticket).await?
            }
            Request::List { prefix, cursor } => {
                Reply::Keys(self.with_guard(|turn| turn.list(prefix, cursor))?)
            }
            Request::NodeStats => {
                let mut stats = self.node.stats().await;
                // Warnings may name other namespaces and their keys.
                stats.warnings.retain(|_| *self.rights == Rights::All);
                Reply::NodeStats(serde_json::to_string(&stats).expect("plain data"))
            }
            Request::Arena => {
                return self.halves.sender.lock().await.send_fd(self.storage.arena().fd()).await;
            }
            Request::Process => return self.session.process.register(&mut self.halves).await,
            Request::Release { view_ids } => {
                self.session.release_views(&view_ids);
                return Ok(());
            }
            Request::Epoch(epoch) => {
                self.client_epoch = epoch;
                return Ok(());
            }
            Request::Map { after } => {
                let later =
                    self.cluster.and_then(|cluster| cluster.map()).filter(|map| map.epoch > after);
                Reply::Map(later.map(|map| visible_part(map, self.rights).to_bytes()))
            }
            Request::Operate(operation) => self.operate(&operation).await,
            Request::Peer { len, route } => self.receive_peer_message(len, route).await?,
            Request::Rdma(proposal) => {
                let lease = self.lease();
                let fabric = self.node.rdma.fabric().map_err(wire::RemoteError::new);
                let accepting = self.rdma.accept(fabric, &proposal, self.timeout, &mut self.halves);
                return lease.bound(Box::pin(accepting)).await;
            }
            Request::Renew { lease, end } => self.node.renew_value_lease(lease, end).await,
            Request::RenewNamespace { ttl } => {
                self.node.namespace_leases.renew(self.namespace.name, ttl)
            }
            Request::Copied { .. } | Request::Offer(_) | Request::Agent(_) => {
                return Err(Error::unexpected("a request"));
            }
        };
        self.answer(&reply).await
    }

    pub fn with_guard<R>(&self, work: impl FnOnce(&mut StoreGuard<'_>) -> R) -> Result<R, Error> {
        self.storage.with_guard(self.namespace, work).map_err(refusal)
    }

    fn lease(&self) -> Lease<'a> {
        // Closing a shared-memory stream would free nothing: the client could still touch its pages.
        let limit = (self.transport != Transport::Shm).then_some(LEASE_TIMEOUTS * self.timeout);
        Lease { activity: self.halves.activity, limit }
    }

    pub async fn answer(&mut self, reply: &Reply) -> Result<(), Error> {
        self.lease().bound(self.halves.send(reply)).await
    }

    /// Sends a reply, then the bytes of `blocks`, by a route that the node drives.
    pub async fn send(
        &mut self,
        route: Route,
        reply: &Reply,
        blocks: &[Block],
    ) -> Result<(), Error> {
        self.meter.carry(route, blocks.iter().map(Block::size).sum());
        let lease = self.lease();
        let spans: Vec<_> = blocks.iter().flat_map(Block::segments).collect();
        self.halves.sender.lock().await.queue(reply);
        lease.bound(self.halves.push(route, self.rdma, &spans)).await
    }

    /// Fills `blocks` by a route that the node drives, and returns their checksums.
    pub async fn receive(
        &mut self,
        route: Route,
        blocks: &mut [BlockMut],
    ) -> Result<Vec<u32>, Error> {
        let (mut targets, lens) = self.begin_receiving(route, blocks);
        self.lease().bound(self.halves.pull(route, self.rdma, &mut targets, &lens)).await
    }

    /// Meters the payload, and returns the blocks' segments and each block's length.
    fn begin_receiving<'b>(
        &mut self,
        route: Route,
        blocks: &'b mut [BlockMut],
    ) -> (Vec<SegmentMut<'b>>, Vec<usize>) {
        let lens: Vec<_> = blocks.iter().map(|block| block.size() as usize).collect();
        self.meter.carry(route, lens.iter().sum::<usize>() as u64);
        (blocks.iter_mut().flat_map(BlockMut::segments_mut).collect(), lens)
    }

    /// Fills `blocks` with values that are each followed by their checksum. Returns that, or `None` if
    /// the value does not match it.
    pub async fn receive_checked(
        &mut self,
        blocks: &mut [BlockMut],
    ) -> Result<Vec<Option<u32>>, Error> {
        let (targets, lens) = self.begin_receiving(Route::Inline, blocks);
        self.lease().bound(self.halves.receive_checked(targets, &lens)).await
    }

    /// The checksums that the client reports after a put's window has come over RDMA.
    pub async fn reported_checksums(&mut self) -> Result<Vec<Option<u32>>, Error> {
        self.lease().bound(self.halves.receiver.next_matching(checksums_in)).await
    }

    pub async fn receive_bytes(&mut self, len: usize) -> Result<Vec<u8>, Error> {
        self.lease().bound(self.halves.receive_bytes(len)).await
    }

    pub async fn discard(&mut self, bytes: u64) -> Result<(), Error> {
        self.lease().bound(self.halves.receiver.discard(bytes as usize)).await
    }

    /// Sends a reply and the extents of `blocks`, and waits until the client has copied them.
    pub async fn expose_to_read(
        &mut self,
        reply: &Reply,
        blocks: Vec<Block>,
        view_ids: Vec<u64>,
    ) -> Result<(), Error> {
        self.meter.carry(Route::Mapped, blocks.iter().map(Block::size).sum());
        self.exposed.blocks = blocks;
        self.exposed.view_ids = view_ids;
        self.show_exposed(reply).await?;
        self.exposed.blocks = Vec::new();
        self.exposed.view_ids = Vec::new();
        Ok(())
    }

    /// Sends a reply and the extents of `blocks`, and waits until the client has filled them. Returns
    /// the checksums that it reports. Until then the blocks are in [`Exposed`], and stay there if this
    /// fails or is dropped.
    pub async fn expose_to_fill(
        &mut self,
        reply: &Reply,
        blocks: &mut Vec<BlockMut>,
    ) -> Result<Vec<Option<u32>>, Error> {
        self.meter.carry(Route::Mapped, blocks.iter().map(BlockMut::size).sum());
        self.exposed.unfilled = std::mem::take(blocks);
        let checksums = self.show_exposed(reply).await?;
        *blocks = std::mem::take(&mut self.exposed.unfilled);
        Ok(checksums)
    }

    async fn show_exposed(&mut self, reply: &Reply) -> Result<Vec<Option<u32>>, Error> {
        let sending = async {
            let mut sender = self.halves.sender.lock().await;
            sender.queue(reply);
            let Exposed { blocks, unfilled, .. } = &*self.exposed;
            mapped::queue_extents(&mut sender, blocks.iter().flat_map(Block::shared_extents));
            mapped::queue_extents(&mut sender, unfilled.iter().flat_map(BlockMut::shared_extents));
            sender.flush().await
        };
        // The client sends its requests before it reads, so both directions must keep moving.
        let acknowledged = self.halves.receiver.next_matching(checksums_in);
        let ((), checksums) = tokio::try_join!(biased; sending, acknowledged)?;

        Ok(checksums)
    }
}

fn checksums_in(request: Request<'_>) -> Option<Vec<Option<u32>>> {
    if let Request::Copied { checksums } = request { Some(checksums) } else { None }
}

/// Ends a stream whose client has stalled in the middle of a request.
struct Lease<'a> {
    activity: &'a Activity,
    limit: Option<Duration>,
}

impl Lease<'_> {
    async fn bound<T>(self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        match self.limit {
            Some(limit) => self.activity.watch(limit, work).await,
            None => work.await,
        }
    }
}
