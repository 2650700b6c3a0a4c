//! The frames between a client and a node. `docs/internals/protocol.md` describes their order.
//!
//! The protocol grows only by addition. A new field goes at the very end of a frame, where an earlier
//! release skips it. A new variant goes at the end of its enum, and is sent only to a peer whose
//! [`Capabilities`] say that it knows it.

use crate::cluster::{LossReport, NodeNumber};
use crate::gpu::{GpuShare, Placement};
use crate::limits::{self, LimitError, check_range};
use crate::{KeyPage, Layout, LeaseId, NamespaceKind, Stat, Status};
use bincode::config::{Config, standard};
use bincode::{BorrowDecode, Decode, Encode};
use std::time::Duration;

pub const VERSION: u16 = 2;
pub const PREAMBLE_BYTES: usize = 8;
/// What stands before a frame's body: see [`Header`].
pub const HEADER_BYTES: usize = 12;
const MAGIC: &[u8; 6] = b"TTIER\0";

/// Without a limit, a length that lies makes the decoder allocate that much.
fn config() -> impl Config {
    standard().with_limit::<{ 8 * limits::MAX_FRAME_BYTES }>()
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum WireError {
    #[error("the peer does not speak the tensortier protocol")]
    Magic,
    #[error(
        "the peer speaks protocol version {0} and this side version {VERSION}; upgrade the older one"
    )]
    Version(u16),
    #[error("a frame of {0} bytes is over the limit of {max}", max = limits::MAX_FRAME_BYTES)]
    Oversized(usize),
    #[error("bytes were damaged on their way")]
    Damaged,
    #[error("malformed frame: {0}")]
    Malformed(String),
    #[error("a frame came out of turn: expected {0}")]
    Unexpected(&'static str),
    #[error(transparent)]
    Limit(#[from] LimitError),
}

/// What each side sends before its first frame.
pub fn preamble() -> [u8; PREAMBLE_BYTES] {
    let mut bytes = [0; PREAMBLE_BYTES];
    bytes[..MAGIC.len()].copy_from_slice(MAGIC);
    bytes[MAGIC.len()..].copy_from_slice(&VERSION.to_le_bytes());
    bytes
}

pub fn check_preamble(bytes: [u8; PREAMBLE_BYTES]) -> Result<(), WireError> {
    let [magic @ .., low, high] = bytes;
    match u16::from_le_bytes([low, high]) {
        _ if &magic != MAGIC => Err(WireError::Magic),
        VERSION => Ok(()),
        other => Err(WireError::Version(other)),
    }
}

/// Appends one frame to `out`.
pub fn encode(message: &impl Encode, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_BYTES]);
    bincode::encode_into_std_write(message, out, config()).expect("a Vec takes any write");
    let (header, body) = out[start..].split_at_mut(HEADER_BYTES);
    header.copy_from_slice(&Header::of(body).to_bytes());
}

/// A body's length, the complement of that, and the body's CRC-32C, each in little endian. Frames are
/// checked because a flipped bit in a key would store or return another key's value, and the length by
/// itself because the reader would wait for bytes that never come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub len: usize,
    pub checksum: u32,
}

impl Header {
    pub fn of(body: &[u8]) -> Self {
        Self { len: body.len(), checksum: crc32c::crc32c(body) }
    }

    pub fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let words = [self.len as u32, !(self.len as u32), self.checksum].map(u32::to_le_bytes);
        words.as_flattened().try_into().expect("three words")
    }

    pub fn from_bytes(bytes: [u8; HEADER_BYTES]) -> Result<Self, WireError> {
        let [len, complement, checksum] =
            std::array::from_fn(|word| u32::from_le_bytes(bytes.as_chunks().0[word]));
        match len as usize {
            _ if complement != !len => Err(WireError::Damaged),
            len if len > limits::MAX_FRAME_BYTES => Err(WireError::Oversized(len)),
            len => Ok(Self { len, checksum }),
        }
    }

    pub fn check(self, body: &[u8]) -> Result<(), WireError> {
        if Self::of(body) == self { Ok(()) } else { Err(WireError::Damaged) }
    }
}

pub fn to_bytes(message: &impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(message, config()).expect("a Vec takes any write")
}

pub fn decode<'a, T: BorrowDecode<'a, ()>>(body: &'a [u8]) -> Result<T, WireError> {
    decode_with(body, config())
}

/// For a message between nodes.
pub fn decode_large<'a, T: BorrowDecode<'a, ()>>(body: &'a [u8]) -> Result<T, WireError> {
    decode_with(body, standard().with_limit::<{ 2 * limits::MAX_PEER_MESSAGE_BYTES }>())
}

fn decode_with<'a, T: BorrowDecode<'a, ()>>(
    body: &'a [u8],
    config: impl Config,
) -> Result<T, WireError> {
    // Bytes that follow the last field are fields of a later release.
    let decoded = bincode::borrow_decode_from_slice(body, config);
    decoded.map(|(message, _)| message).map_err(|error| WireError::Malformed(error.to_string()))
}

/// The optional parts of the protocol that one side knows, a bit for each.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// [`Request::Operate`].
    pub const OPERATE: Self = Self(1);
    /// [`Request::RenewNamespace`].
    pub const NAMESPACE_LEASES: Self = Self(2);
    /// All that this release knows.
    pub const OWN: Self = Self(Self::OPERATE.0 | Self::NAMESPACE_LEASES.0);

    /// What both this release and the peer know.
    #[must_use]
    pub fn agreed(self) -> Self {
        Self(self.0 & Self::OWN.0)
    }

    pub fn has(self, wanted: Self) -> bool {
        self.0 & wanted.0 == wanted.0
    }
}

/// The node's first frame on a stream.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Greeting {
    /// Random, and new at each start of the node.
    pub incarnation: u128,
    /// Where the node's Unix socket is, if it has one.
    pub socket_dir: Option<String>,
    pub tls: Tls,
    /// Random, and new on each stream. It is set if the node has a token.
    pub challenge: Option<u128>,
}

/// An HMAC-SHA-256.
pub type Mac = [u8; 32];

/// The dialling side's first frame on a stream.
#[derive(Debug, Clone, PartialEq, Eq, Encode, BorrowDecode)]
pub struct Opening<'a> {
    pub proof: Option<Proof<'a>>,
    /// An encoded [`Hello`], or an agent's.
    pub hello: &'a [u8],
}

/// Shows that the dialling side has a token.
#[derive(Debug, Clone, PartialEq, Eq, Encode, BorrowDecode)]
pub struct Proof<'a> {
    /// Random. The other side's proof has to cover it.
    pub challenge: u128,
    /// Those of a limited token.
    pub grant: Option<&'a [u8]>,
    pub mac: Mac,
}

/// What stands behind a node's QUIC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum Tls {
    /// A generated certificate.
    Unverifiable,
    /// A configured one, and TCP streams are refused.
    Required,
    /// A configured one, beside TCP.
    Offered,
}

/// What a client wants of a stream.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Hello {
    /// Random. Streams with the same identity share pins, views and a cap on held bytes.
    pub client: u128,
    pub namespace: String,
    pub kind: Option<NamespaceKind>,
    /// Create the namespace now, and not at the first put.
    pub create: bool,
    /// How much silence the client bears.
    pub timeout: Duration,
    pub chunk_bytes: u32,
    /// The cluster that the node must be in.
    pub cluster: Option<u128>,
    /// The number that it must have there.
    pub node: Option<NodeNumber>,
    /// The session that the stream must join. If that has ended, the stream is closed, since views and
    /// pins in a new one would have no stream that outlives the call.
    pub session: Option<u64>,
    /// The stream is only for operators' commands and peers' messages, which a node also takes while
    /// it waits for `cluster recover`.
    pub management: bool,
    pub capabilities: Capabilities,
    /// The [`Welcome::store`] that the node must have.
    pub store: Option<u128>,
}

impl Hello {
    pub fn check(&self) -> Result<(), LimitError> {
        use limits::*;
        check_namespace(&self.namespace)?;
        check_range("timeout", self.timeout, MIN_TIMEOUT, MAX_TIMEOUT)?;
        check_range("chunk_bytes", self.chunk_bytes as usize, MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Welcome {
    pub session: u64,
    pub kind: NamespaceKind,
    pub max_value_bytes: u64,
    /// Whether the node has a file tier.
    pub durable: bool,
    /// Its cluster, and its number there.
    pub member: Option<(u128, NodeNumber)>,
    /// Only on the Unix socket.
    pub gpu: Option<GpuShare>,
    /// Those of the client's that the node has too.
    pub capabilities: Capabilities,
    /// Tells the node from others at any address and after a restart, if anything does.
    pub store: Option<u128>,
}

/// The number of one of a sender's calls, and its earlier calls that were still in flight then. The
/// sender has finished or abandoned every other earlier call.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Sequence {
    pub call: u64,
    pub running: Vec<u64>,
}

impl Sequence {
    /// Whether the sender had finished or abandoned `call` by this point.
    pub fn is_over(&self, call: u64) -> bool {
        call < self.call && !self.running.contains(&call)
    }
}

/// Makes a write apply once, and never after a write that its client began later.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct RequestId {
    /// The call's place among the client's writing calls to this node.
    pub sequence: Sequence,
    /// The position, among all that the call sends, of this request's first key.
    pub first: u32,
    /// Set for a write that is replicated.
    pub origin: Option<Origin>,
}

/// Identifies writes across nodes, for a call that is split and may be split anew.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Origin {
    /// The call's place among the client's writing calls to the whole cluster.
    pub sequence: Sequence,
    /// Of the client's map when it first sent a write that may have applied.
    pub epoch: u64,
    /// Of the request's keys in the caller's batch.
    pub indices: Vec<u32>,
}

/// An operator's change to the cluster.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum Operation {
    /// With `force`, even if fewer nodes than `replicas` would stay.
    Drain {
        node: String,
        force: bool,
    },
    Undrain {
        node: String,
    },
    /// Changes nothing, and says what `AcceptLoss` would give up.
    AssessLoss,
    /// It is refused if more slots than `at_most` are at stake.
    AcceptLoss {
        at_most: u64,
    },
    SetReplicas(u8),
    /// With `force`, even if some nodes are absent.
    Recover {
        force: bool,
    },
}

/// What an [`Operation`] came to.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum Outcome {
    /// How many slots it concerns, or for a recovery how many nodes.
    Count(u64),
    Loss(LossReport),
}

/// What holds for all the values of a put.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Encode, Decode)]
pub struct WriteOptions {
    pub ttl: Option<Duration>,
    /// Answer only once they are synced to disk.
    pub durable: bool,
    /// The writer's GPU, which `by_gpu` sharding picks the path from.
    pub device: u16,
    /// The values last as long as this does, whatever `ttl` says.
    pub lease: Option<LeaseId>,
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, BorrowDecode)]
pub struct PutItem<'a> {
    pub key: &'a [u8],
    pub len: u64,
    pub layout: Layout,
    pub placement: Placement,
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, BorrowDecode)]
pub struct GetItem<'a> {
    pub key: &'a [u8],
    /// The size, dtype and shape of the caller's buffer, if it has one.
    pub len: Option<u64>,
    pub layout: Layout,
    pub placement: Placement,
}

impl<'a> GetItem<'a> {
    /// Asks for the key's value in host memory, whatever its size and layout.
    pub fn any(key: &'a [u8]) -> Self {
        Self { key, len: None, layout: Layout::default(), placement: Placement::Host }
    }
}

/// How a request's payload moves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum Route {
    /// On the stream, after its frame.
    Inline,
    /// The client copies it through its mapping of the arena.
    Mapped,
    /// The node reads or writes the ranges that the client offers.
    Rdma,
}

impl Route {
    /// The route of a get's window, whose size only the node's answer tells.
    pub fn for_window(self, bytes: u64) -> Self {
        if self == Self::Rdma && bytes <= limits::INLINE_BYTES { Self::Inline } else { self }
    }
}

/// Registered memory for the next bytes of a payload.
#[derive(Debug, Clone, Default, PartialEq, Eq, Encode, Decode)]
pub struct Offer {
    /// Each region's key on each device.
    pub keys: Vec<Vec<u32>>,
    pub ranges: Vec<RemoteRange>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct RemoteRange {
    pub address: u64,
    pub len: u32,
    pub region: u16,
}

/// A write that has no payload and answers with one status for each key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub enum Edit {
    Remove,
    Pin {
        ttl: Duration,
    },
    Unpin,
    /// Pins up to the first key that is missing, and starts to bring those into DRAM.
    PinPrefix {
        ttl: Duration,
    },
    /// Ends the pin that has just been made with this `ttl`.
    Retract {
        ttl: Duration,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Encode, BorrowDecode)]
pub enum Request<'a> {
    Put {
        request_id: RequestId,
        route: Route,
        options: WriteOptions,
        items: Vec<PutItem<'a>>,
        /// A key that only the object tier has counts as existing too.
        check_object_tier: bool,
    },
    /// With `view`, the node lends the pages of contiguous values until `Release`.
    Get {
        route: Route,
        view: bool,
        items: Vec<GetItem<'a>>,
    },
    Edit {
        request_id: RequestId,
        edit: Edit,
        keys: Vec<&'a [u8]>,
    },
    /// With `leading`, keys past the first missing one need not be looked for.
    Exists {
        leading: bool,
        keys: Vec<&'a [u8]>,
    },
    Stat {
        keys: Vec<&'a [u8]>,
    },
    /// Has the node verify its copies, and drop damaged cache entries.
    Scrub {
        keys: Vec<&'a [u8]>,
    },
    /// Empties the namespace, and with `delete` forgets its kind too.
    Clear {
        request_id: RequestId,
        delete: bool,
        /// A cluster answers a request without one with a `Ticket`, and clears only when that comes
        /// back in time. So a request that arrives late deletes nothing.
        ticket: Option<u64>,
    },
    List {
        prefix: &'a [u8],
        cursor: u64,
    },
    NodeStats,
    /// The client has finished with a mapped window, or with a put's window over RDMA. A put gives each
    /// value's checksum, unless RDMA has taken it straight from a GPU.
    Copied {
        checksums: Vec<Option<u32>>,
    },
    /// Ends views. It has no answer.
    Release {
        view_ids: Vec<u64>,
    },
    /// Only on the Unix socket. The answer is one byte that carries the arena's descriptor.
    Arena,
    /// The epoch of the client's map, for the requests that follow. It has no answer.
    Epoch(u64),
    /// The node's map, if it is later than this epoch.
    Map {
        after: u64,
    },
    Operate(Operation),
    /// From another node. A message of this length follows, then its checksum and its payloads.
    Peer {
        len: u64,
        route: Route,
    },
    /// Starts a lease's ttl again, or with `end` removes its values. `NotFound` if it has ended.
    Renew {
        lease: LeaseId,
        end: bool,
    },
    /// Proposes queue pairs for this stream.
    Rdma(Vec<u8>),
    Offer(Offer),
    /// For a transfer agent.
    Agent(Vec<u8>),
    /// Only on the Unix socket, before a GPU copies mapped pages. After the answer, an empty
    /// `Statuses`, the client sends one byte that carries a pidfd of its process.
    Process,
    /// Has the namespace dropped unless this request comes again within `ttl`.
    RenewNamespace {
        ttl: Duration,
    },
}

impl Request<'_> {
    pub fn check(&self) -> Result<(), LimitError> {
        match self {
            Self::Put { request_id, options, items, .. } => {
                options.ttl.map_or(Ok(()), limits::check_ttl)?;
                options.lease.map_or(Ok(()), LeaseId::check)?;
                check_keys(items.iter().map(|item| item.key))?;
                request_id.check(items.len())
            }
            Self::Get { items, .. } => check_keys(items.iter().map(|item| item.key)),
            Self::Edit { request_id, edit, keys } => {
                if let Edit::Pin { ttl } | Edit::PinPrefix { ttl } = edit {
                    limits::check_ttl(*ttl)?;
                }
                check_keys(keys.iter().copied())?;
                request_id.check(keys.len())
            }
            Self::Exists { keys, .. } | Self::Stat { keys } | Self::Scrub { keys } => {
                check_keys(keys.iter().copied())
            }
            Self::Clear { request_id, .. } => request_id.check(1),
            Self::List { prefix, .. } => check_prefix(prefix),
            Self::Renew { lease, .. } => lease.check(),
            Self::RenewNamespace { ttl } => limits::check_lease_ttl(*ttl),
            Self::NodeStats
            | Self::Copied { .. }
            | Self::Release { .. }
            | Self::Arena
            | Self::Process
            | Self::Rdma(_)
            | Self::Offer(_)
            | Self::Agent(_)
            | Self::Epoch(_)
            | Self::Map { .. }
            | Self::Operate(_)
            | Self::Peer { .. } => Ok(()),
        }
    }
}

pub fn check_prefix(prefix: &[u8]) -> Result<(), LimitError> {
    check_range("a prefix's length in bytes", prefix.len(), 0, limits::MAX_KEY_BYTES)
}

fn check_keys<'a>(mut keys: impl ExactSizeIterator<Item = &'a [u8]>) -> Result<(), LimitError> {
    check_range("the number of keys in a request", keys.len(), 1, limits::MAX_REQUEST_KEYS)?;
    keys.try_for_each(limits::check_key)
}

impl RequestId {
    fn check(&self, keys: usize) -> Result<(), LimitError> {
        let end = self.first as usize + keys;
        check_range("the number of keys in a batch", end, 1, limits::MAX_BATCH_KEYS)?;
        let in_cluster = self.origin.as_ref().map_or(0, |origin| origin.sequence.running.len());
        check_range(
            "the number of running calls",
            self.sequence.running.len().max(in_cluster),
            0,
            limits::MAX_CONCURRENT_CALLS,
        )
    }
}

/// A value that a get found.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub struct Found {
    pub len: u64,
    pub layout: Layout,
    pub checksum: u32,
    /// Set if the pages are lent as a view.
    pub view_id: Option<u64>,
}

/// A contiguous part of the arena, or of the GPU tier: see [`crate::gpu::GPU_OFFSET`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Encode, Decode)]
pub struct Extent {
    pub offset: u64,
    pub len: u64,
}

/// Why a node turns down a whole stream. It closes the stream afterwards.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode, thiserror::Error)]
pub enum Refusal {
    #[error("the node refused the request: {0}")]
    Invalid(String),
    #[error("the node needs a token, and none or a wrong one was given")]
    Token,
    #[error("the node requires TLS: use the quic or shm transport, with ca_file")]
    NeedsTls,
    #[error("the namespace exists as a {0} namespace")]
    Kind(NamespaceKind),
    #[error("the node is at a limit: {0}")]
    Busy(String),
    #[error("the node cannot serve: {0}")]
    NotMember(String),
    #[error("access is denied: {0}")]
    Denied(String),
    /// The client takes it as [`WireError::Damaged`].
    #[error("bytes were damaged on their way")]
    Damaged,
}

/// A request's keys are answered in order, by one or more `Statuses` or `Values`.
#[derive(Debug, Clone, PartialEq, Eq, Encode, Decode)]
pub enum Reply {
    Refused(Refusal),
    Greeting(Greeting),
    Welcome(Welcome),
    /// Breaks the silence while the node waits or receives.
    Working,
    Statuses(Vec<Status>),
    /// The payloads of the values that were found follow, in order.
    Values(Vec<Result<Found, Status>>),
    /// Which of a put's next values have pages. On the mapped route their extents follow.
    Granted(Vec<bool>),
    /// Where a mapped window's bytes are. Frames follow until all its bytes are covered.
    Extents(Vec<Extent>),
    Stats(Vec<Result<Stat, Status>>),
    Keys(KeyPage),
    /// [`crate::NodeStats`] as JSON.
    NodeStats(String),
    /// The encoded map.
    Map(Option<Vec<u8>>),
    /// An error says why the operation was not carried out.
    Operated(Result<Outcome, String>),
    Peer(Vec<u8>),
    /// The queue pairs that match the proposed ones, or why there are none.
    Rdma(Result<Vec<u8>, String>),
    /// The oldest offer is finished with. `paths` has a bit for each device that still works.
    Transferred {
        paths: u8,
        work_requests: u32,
    },
    Agent(Vec<u8>),
    /// For the second half of a `Clear`.
    Ticket(u64),
    /// Shows that the node has the token too. It comes before the `Welcome`.
    Proof(Mac),
}
