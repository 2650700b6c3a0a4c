//! Messages to other nodes, on lanes like a client's. Payloads go straight from page to page.

use super::holdings::Payload;
use super::ports::{Answer, Content, Message, Network, Write};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::sync::Arc;
use tensortier_common::cluster::Member;
use tensortier_common::wire::{self, Hello, Reply, Request};
use tensortier_platform::Span;
use tensortier_storage::Storage;
use tensortier_transport::{Dial, Error, Lane, Link, Roots, Transport};
use tokio::time::timeout;

const IDLE_LANES: usize = 16;

struct Peer {
    incarnation: u128,
    link: Link,
    idle: Mutex<Vec<Lane>>,
}

pub struct Peers {
    storage: Arc<Storage>,
    hello: Hello,
    /// Set if the cluster requires TLS.
    roots: Option<Roots>,
    by_id: Mutex<HashMap<String, Arc<Peer>>>,
    /// The incarnation of each node that a failure has last been logged for.
    complaints: Mutex<HashMap<String, u128>>,
}

impl Message<Payload> {
    pub fn writes_mut(&mut self) -> &mut [Write<Payload>] {
        match self {
            Self::Apply(apply) => match &mut apply.content {
                Content::Writes(_, writes) => writes,
                Content::Outcomes(..) => &mut [],
            },
            _ => &mut [],
        }
    }
}

impl Peers {
    pub fn new(storage: Arc<Storage>, hello: Hello, roots: Option<Roots>) -> Self {
        Self { storage, hello, roots, by_id: Mutex::default(), complaints: Mutex::default() }
    }

    async fn lane(&self, cluster: u128, to: &Member) -> Result<(Arc<Peer>, Lane), Error> {
        let hello = Hello { cluster: Some(cluster), ..self.hello.clone() };
        let known = self
            .by_id
            .lock()
            .get(&to.id)
            .filter(|peer| peer.incarnation == to.incarnation)
            .cloned();
        if let Some(peer) = known {
            let idle = peer.idle.lock().pop();
            let lane = match idle {
                Some(lane) => lane,
                None => peer.link.open_lane(&hello).await?,
            };
            return Ok((peer, lane));
        }
        let address =
            to.peer_address.parse().map_err(|error| Error::Unusable(format!("{error}")))?;
        let transport = if self.roots.is_some() { Transport::Quic } else { Transport::Tcp };
        let (link, lane) =
            Link::connect(&Dial { address, transport, roots: self.roots.clone() }, &hello).await?;
        if link.incarnation() != to.incarnation {
            return Err(Error::Unusable(
                "another node, or a later start of it, has its peer_address".into(),
            ));
        }
        let peer = Arc::new(Peer { incarnation: to.incarnation, link, idle: Mutex::default() });
        self.by_id.lock().insert(to.id.clone(), peer.clone());
        Ok((peer, lane))
    }

    async fn exchange(
        &self,
        cluster: u128,
        to: &Member,
        mut message: Message<Payload>,
    ) -> Result<Answer, Error> {
        let limit = self.hello.timeout;
        let (peer, mut lane) =
            timeout(limit, self.lane(cluster, to)).await.unwrap_or(Err(Error::Silent(limit)))?;
        let body = wire::to_bytes(&message);
        let blocks = message
            .writes_mut()
            .iter()
            .filter_map(|write| write.value.as_ref()?.pages.as_ref().ok());
        let spans: Vec<Span> = [body[..].into()]
            .into_iter()
            .chain(blocks.flat_map(|block| self.storage.spans(block)).map(Span::from))
            .collect();
        lane.sender.queue(&Request::Peer { len: body.len() as u64 });
        let chunk_bytes =
            NonZeroUsize::new(self.hello.chunk_bytes as usize).expect("it is not zero");
        // The other side may pulse while it waits for room, and must be heard then.
        let both = async {
            tokio::try_join!(lane.sender.send_payload(&spans, chunk_bytes), lane.receiver.reply())
        };
        let ((), Reply::Peer(answer)) = lane.activity.watch(limit, both).await? else {
            return Err(Error::unexpected("a peer's answer"));
        };
        let mut idle = peer.idle.lock();
        if idle.len() < IDLE_LANES {
            idle.push(lane);
        }
        Ok(wire::decode(&answer)?)
    }
}

impl Network<Payload> for Peers {
    async fn call(&self, cluster: u128, to: &Member, message: Message<Payload>) -> Option<Answer> {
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
