//! Messages to other nodes, on streams like a client's. Over RDMA their payloads are staged,
//! since the arena is not remotely accessible.

use foldhash::HashMap;
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::sync::Arc;
use tensortier_cluster::map::Member;
use tensortier_cluster::node::{Answer, Message, Network};
use tensortier_common::limits::{INLINE_BYTES, MAX_CONCURRENT_CALLS};
use tensortier_common::wire::{self, Hello, Reply, Request, Route};
use tensortier_platform::Span;
use tensortier_storage::Block;
use tensortier_transport::rdma::{self, Fabric};
use tensortier_transport::{
    ConnectOptions, Error, Pool, Stream, StreamHalves, Token, Transport, Trust, trailer,
};
use tokio::sync::Semaphore;
use tokio::time::timeout;

type Peer = Pool<Hello>;

pub struct Peers {
    hello: Hello,
    /// Set if the cluster requires TLS.
    trust: Option<Trust>,
    token: Option<Token>,
    fabric: Option<Arc<Fabric>>,
    by_id: Mutex<HashMap<String, Arc<Peer>>>,
    /// All clients' writes to a node share one connection, and QUIC bounds its streams.
    turns: Mutex<HashMap<String, Arc<Semaphore>>>,
    /// The incarnation of each node that a failure has last been logged for.
    complaints: Mutex<HashMap<String, u128>>,
}

impl Peers {
    pub fn new(
        hello: Hello,
        trust: Option<Trust>,
        token: Option<Token>,
        fabric: Option<Arc<Fabric>>,
    ) -> Self {
        Self {
            hello,
            trust,
            token,
            fabric,
            by_id: Mutex::default(),
            turns: Mutex::default(),
            complaints: Mutex::default(),
        }
    }

    async fn peer(&self, cluster: u128, to: &Member) -> Result<Arc<Peer>, Error> {
        let is_current = |peer: &Arc<Peer>| peer.link.incarnation() == to.incarnation;
        if let Some(peer) = self.by_id.lock().get(&to.id).cloned().filter(is_current) {
            return Ok(peer);
        }
        let address =
            to.peer_address.parse().map_err(|error| Error::Unusable(format!("{error}")))?;
        let transport = if self.trust.is_some() { Transport::Quic } else { Transport::Tcp };
        let dial = ConnectOptions {
            trust: self.trust.clone(),
            token: self.token.clone(),
            incarnation: Some(to.incarnation),
            fabric: self.fabric.clone(),
            ..ConnectOptions::new(address, transport)
        };
        let peer =
            Pool::connect(&dial, Hello { cluster: Some(cluster), ..self.hello.clone() }).await?;
        self.by_id.lock().insert(to.id.clone(), peer.clone());
        Ok(peer)
    }

    fn turns_at(&self, to: &Member) -> Arc<Semaphore> {
        let all_free = || Arc::new(Semaphore::new(MAX_CONCURRENT_CALLS));
        self.turns.lock().entry(to.id.clone()).or_insert_with(all_free).clone()
    }

    async fn exchange(
        &self,
        cluster: u128,
        to: &Member,
        mut message: Message,
    ) -> Result<Answer, Error> {
        let _turn = match message {
            Message::FromPrimary(..) => self.turns_at(to).acquire_owned().await.ok(),
            _ => None,
        };
        let limit = self.hello.timeout;
        let body = wire::to_bytes(&message);
        let blocks: Vec<&Block> = message
            .writes_mut()
            .iter()
            .filter_map(|write| write.value.as_ref()?.pages.as_ref().ok())
            .collect();
        let mut attempts = 1..rdma::ATTEMPTS;
        loop {
            let connecting = async {
                let peer = self.peer(cluster, to).await?;
                peer.take().await.map(|stream| (peer, stream))
            };
            let (peer, mut stream) =
                timeout(limit, connecting).await.unwrap_or(Err(Error::Silent(limit)))?;
            let route = match blocks.iter().map(|block| block.size()).sum() {
                ..=INLINE_BYTES => Route::Inline,
                _ => peer.link.route(&mut stream).await?,
            };
            let activity = stream.activity.clone();
            let delivering = self.deliver(&mut stream, route, &body, &blocks);
            match activity.watch(limit, delivering).await {
                Ok(Reply::Peer(answer)) => {
                    peer.put_back(stream);
                    return Ok(wire::decode_large(&answer)?);
                }
                Ok(_) => return Err(Error::unexpected("a peer's answer")),
                Err(_) if stream.rdma.may_resend() && attempts.next().is_some() => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn deliver(
        &self,
        stream: &mut Stream,
        route: Route,
        body: &[u8],
        blocks: &[&Block],
    ) -> Result<Reply, Error> {
        let chunk_bytes =
            NonZeroUsize::new(self.hello.chunk_bytes as usize).expect("it is not zero");
        let inline = if route == Route::Inline { blocks } else { &[] };
        let trailer = trailer(body);
        let mut spans: Vec<Span> = vec![body.into(), trailer[..].into()];
        spans.extend(inline.iter().flat_map(|block| block.spans()));
        stream.sender.queue(&Request::Peer { len: body.len() as u64, route });
        // The other side may heartbeat while it waits for room, and must be heard then.
        let sending = stream.sender.send_payload(&spans, chunk_bytes);
        let granted = match tokio::try_join!(sending, stream.receiver.reply())?.1 {
            Reply::Granted(granted) if granted.len() == blocks.len() => granted,
            reply => return Ok(reply),
        };
        let wanted: Vec<_> = blocks
            .iter()
            .zip(granted)
            .filter_map(|(&block, granted)| granted.then_some(block))
            .collect();
        let lens: Vec<_> = wanted.iter().map(|block| block.size() as usize).collect();
        let sender = &tokio::sync::Mutex::new(&mut stream.sender);
        let mut ends = StreamHalves {
            stage: Default::default(),
            receiver: &mut stream.receiver,
            sender,
            activity: &stream.activity,
            chunk_bytes,
        };
        let segments: Vec<_> = wanted.iter().flat_map(|block| block.segments()).collect();
        stream.rdma.offer_source(&segments, &lens, false, &mut ends).await?;
        stream.receiver.reply().await
    }
}

impl Network for Peers {
    async fn call(&self, cluster: u128, to: &Member, message: Message) -> Option<Answer> {
        let error = match self.exchange(cluster, to, message).await {
            Ok(answer) => return Some(answer),
            Err(error) => error,
        };
        let was_connected = self.by_id.lock().remove(&to.id).is_some();
        if self.complaints.lock().insert(to.id.clone(), to.incarnation) != Some(to.incarnation)
            || was_connected
        {
            tracing::warn!(node = to.id, address = to.peer_address, "cannot reach a peer: {error}");
        }
        None
    }
}
