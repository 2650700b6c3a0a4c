use crate::pack::Budget;
use crate::{Error, Lease, NamespaceKind, Transport};
use std::path::PathBuf;
use std::time::Duration;
use tensortier_common::LeaseId;
use tensortier_common::limits::{self, check_range};
use tensortier_common::wire::{Capabilities, Hello};
use tensortier_transport::{Identity, Token, Trust, rdma};

/// How a client connects and cuts up its batches. Start from the default and set fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    pub namespace: String,
    /// `None` takes the namespace's kind, or makes a cache. A conflict is an error.
    pub kind: Option<NamespaceKind>,
    /// Create a missing namespace on connecting, if `kind` is set. Otherwise the first put does.
    pub create_namespace: bool,
    pub transport: Transport,
    /// How long a node may stay silent. A transfer that keeps moving is not timed out.
    pub timeout: Duration,
    /// Check each get against its checksum, unless it goes straight to a GPU by CUDA IPC or RDMA.
    pub verify: bool,
    /// The cluster's token, or a limited one. It is proved and never sent, and the node has to prove
    /// it too.
    pub token: Option<String>,
    /// The authorities that a node's certificate must come from, in PEM.
    pub ca_file: Option<PathBuf>,
    /// This client's certificate chain in PEM, for a node that demands one.
    pub cert_file: Option<PathBuf>,
    /// Its key. By default it is in `cert_file`.
    pub key_file: Option<PathBuf>,
    /// The writer's GPU, which a node with `by_gpu` sharding picks the path from. By default that
    /// of a put's first CUDA value, else 0.
    pub device: Option<u16>,
    /// Each is `DEVICE`, `DEVICE:PORT` or `DEVICE:PORT:GID_INDEX`. Large batches are striped over
    /// them. By default, those in `TENSORTIER_RDMA_DEVICES`, else the one that reaches the node.
    pub rdma_devices: Vec<String>,
    /// The payload of one request. More saves round trips; less holds fewer of the node's pages.
    pub request_bytes: u64,
    /// The keys of one request. More saves round trips; less holds the node's lock more briefly.
    pub request_items: usize,
    /// The payload of one call's unanswered requests.
    pub in_flight_bytes: u64,
    /// The piece of a value that one system call or one copying thread takes. The default stays
    /// in a core's cache until it is summed.
    pub chunk_bytes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            namespace: "default".into(),
            kind: None,
            create_namespace: true,
            transport: Transport::Auto,
            timeout: Duration::from_secs(10),
            verify: true,
            token: None,
            ca_file: None,
            cert_file: None,
            key_file: None,
            device: None,
            rdma_devices: Vec::new(),
            request_bytes: 128 << 20,
            request_items: limits::MAX_REQUEST_KEYS,
            in_flight_bytes: 256 << 20,
            chunk_bytes: 512 << 10,
        }
    }
}

impl Options {
    pub(crate) fn budget(&self) -> Result<Budget, Error> {
        check_range("in_flight_bytes", self.in_flight_bytes, 1, u64::MAX)?;
        Ok(Budget::new(self.request_bytes, self.request_items)?)
    }

    pub(crate) fn rdma(&self) -> Result<rdma::Settings, Error> {
        rdma::Settings::for_devices(&self.rdma_devices)
            .map_err(|error| Error::Invalid(error.to_string()))
    }

    pub(crate) fn trust(&self) -> Result<Option<Trust>, Error> {
        let identity = match (&self.cert_file, &self.key_file) {
            (None, Some(_)) => return Err(Error::Invalid("key_file needs cert_file".into())),
            (None, None) if self.ca_file.is_none() => return Ok(None),
            (None, None) => None,
            (Some(certificate), key) => Some(
                Identity::load(certificate, key.as_ref().unwrap_or(certificate))
                    .map_err(|error| Error::Invalid(format!("cert_file and key_file: {error}")))?,
            ),
        };
        let trust = Trust::new(self.ca_file.as_deref(), identity);
        trust.map(Some).map_err(|error| Error::Invalid(format!("ca_file {error}")))
    }

    pub(crate) fn token(&self) -> Result<Option<Token>, Error> {
        let text = self.token.as_deref().filter(|text| !text.is_empty());
        text.map(Token::parse).transpose().map_err(|error| Error::Invalid(error.to_string()))
    }

    pub(crate) fn hello(&self) -> Result<Hello, Error> {
        let hello = Hello {
            client: tensortier_transport::random_id(),
            namespace: self.namespace.clone(),
            kind: self.kind,
            create: self.create_namespace && self.kind.is_some(),
            timeout: self.timeout,
            chunk_bytes: self.chunk_bytes.try_into().unwrap_or(u32::MAX),
            cluster: None,
            node: None,
            session: None,
            management: false,
            capabilities: Capabilities::OWN,
            store: None,
        };
        hello.check()?;
        Ok(hello)
    }
}

#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct PutOptions {
    /// The values expire this long after their commit.
    pub ttl: Option<Duration>,
    /// Answer only once the values are synced to the node's file tier.
    pub durable: bool,
    pub(crate) lease: Option<LeaseId>,
    /// Set by a single put, which must learn of any value that would win over its own.
    pub(crate) check_object_tier: bool,
}

impl PutOptions {
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// The values are removed when the lease ends, unless they are overwritten without it.
    #[must_use]
    pub fn lease(mut self, lease: &Lease) -> Self {
        self.lease = Some(lease.id());
        self
    }

    #[must_use]
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }
}
