//! Every setting, once. The validator, `config default` and the reference all come from here.

use super::input::{Input, Written, split_list, unquote};
use super::shown::Show;
use super::{Config, DEFAULT_ADMIN_PORT, LogFormat};
use serde_json::Value;
use std::time::Duration;
use tensortier_common::limits::{MAX_NAMESPACES, MAX_REPLICAS, check_namespace};
use tensortier_storage::{Backend, MAX_PATHS, PAGE_BYTES, Policy, Sharding};
use tensortier_transport::rdma::{MAX_DEVICES, parse_mtu};
use tensortier_transport::{DEFAULT_PORT, Transport};
use tracing::level_filters::LevelFilter;

/// The one section whose fields users name.
pub const QUOTAS: &str = "quotas";
/// `Admin::put_in_force` applies them.
const LIVE: [&str; 3] = ["log.level", "eviction.policy", QUOTAS];

/// What holds while a setting is not given. Examples are in TOML.
#[derive(Clone, Copy)]
pub enum Unset {
    /// Its value in `Config::default`.
    Default,
    /// The same, for a size.
    Bytes,
    /// By its section.
    Required {
        example: &'static str,
    },
    Means {
        meaning: &'static str,
        example: &'static str,
    },
}

pub struct Setting {
    pub name: &'static str,
    /// The `serve` flag that sets it, without its dashes.
    pub flag: Option<&'static str>,
    pub unset: Unset,
    pub help: &'static str,
    pub apply: fn(&mut Config, Input<'_>) -> Result<(), String>,
    pub show: fn(&Config) -> Option<Value>,
}

impl Setting {
    /// `TENSORTIER_SECTION_FIELD`, and a shorter one named after the flag.
    pub fn variables(&self) -> impl Iterator<Item = String> {
        let names = [self.name].into_iter().chain(self.flag);
        names.map(super::variables::name_of)
    }

    pub fn is_live(&self) -> bool {
        LIVE.contains(&self.name)
    }

    pub fn is_required(&self) -> bool {
        matches!(self.unset, Unset::Required { .. })
    }
}

macro_rules! settings {
    ($(
        $(#[doc = $help:literal])+
        $name:literal $(or $flag:literal)? [$unset:expr]
        $($field:ident).+ = |$input:ident| $value:expr;
    )+) => {
        &[$(Setting {
            name: $name,
            flag: [$(Some($flag),)? None][0],
            unset: $unset,
            help: concat!($($help),+).trim_ascii(),
            apply: |config, $input| {
                config.$($field).+ = $value;
                Ok(())
            },
            show: |config| config.$($field).+.show(),
        }),+]
    };
}

macro_rules! choices {
    ($($table:ident: $type:ty = $choices:expr;)+) => {$(
        const $table: &[(&str, $type)] = &$choices;

        impl Show for $type {
            fn show(&self) -> Option<Value> {
                $table.iter().find(|(_, choice)| choice == self).map(|(name, _)| (*name).into())
            }
        }
    )+};
}

choices! {
    POLICIES: Policy = [("lru", Policy::Lru), ("adaptive", Policy::Adaptive)];
    SHARDINGS: Sharding = [("by_key", Sharding::ByKey), ("by_gpu", Sharding::ByGpu)];
    BACKENDS: Backend = [
        ("auto", Backend::Auto),
        ("io_uring", Backend::IoUring),
        ("posix", Backend::Posix),
        ("gds", Backend::Gds),
    ];
    PLAINTEXT: Transport = [("tcp", Transport::Tcp), ("rdma", Transport::Rdma)];
    LOG_LEVELS: LevelFilter = [
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
        ("trace", LevelFilter::TRACE),
    ];
    LOG_FORMATS: LogFormat = [("text", LogFormat::Text), ("json", LogFormat::Json)];
}

const MILLISECOND: Duration = Duration::from_millis(1);
const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(86_400);
const BILLION: u32 = 1_000_000_000;
const DEFAULT: Unset = Unset::Default;

const fn required(example: &'static str) -> Unset {
    Unset::Required { example }
}

const fn means(meaning: &'static str, example: &'static str) -> Unset {
    Unset::Means { meaning, example }
}

pub const SETTINGS: &[Setting] = settings! {
    /// Unique in its cluster. It decides which keys the node owns.
    "node.id" [means("`node.advertise`", r#""a""#)]
    id = |input| Some(input.name()?);
    /// For TCP and QUIC. Port 0 picks one, and the log says which.
    "node.listen" or "listen" [DEFAULT]
    listen = |input| input.socket_address(DEFAULT_PORT)?;
    /// For the REST routes, the metrics and the dashboard.
    "node.admin" or "admin" [DEFAULT]
    admin = |input| input.socket_address(DEFAULT_ADMIN_PORT)?;
    /// What clients are told. A cluster needs it with `0.0.0.0`.
    "node.advertise" [means("`node.listen`", r#""node-a.example.com:7400""#)]
    advertise = |input| Some(input.reachable_address(DEFAULT_PORT)?);
    /// What other nodes dial.
    "node.peer_address" [means("`node.advertise`", r#""10.0.0.1:7400""#)]
    peer_address = |input| Some(input.reachable_address(DEFAULT_PORT)?);
    /// Holds the shared-memory socket. Clients must see it at the same path, of up to 58 bytes.
    "node.socket_dir" [means("`/tmp/tensortier-UID`", r#""/run/tensortier""#)]
    socket_dir = |input| Some(input.directory()?);
    /// Where the node records which disk each of `file.paths` has, so that it notices one
    /// that is not mounted. It must be on none of them.
    "node.state_dir" [means("`tensortier` in `XDG_STATE_HOME` or `~/.local/state`", r#""/var/lib/tensortier""#)]
    state_dir = |input| Some(input.directory()?);
    /// A client uses one, one for each call in progress, and keeps up to two idle. At the limit,
    /// idle clients make room.
    "node.max_connections" [DEFAULT]
    max_connections = |input| input.count(2..=1 << 20)?;

    /// Allocated at start. More than the host or the control group has free is refused.
    "dram.capacity" or "dram" [Unset::Bytes]
    dram_capacity = |input| input.size(PAGE_BYTES..=16 << 40)?;
    /// Bounds the index, which costs up to 200 bytes an object beyond its key, and 40 more if retained.
    "dram.max_objects" [DEFAULT]
    dram_max_objects = |input| input.count(1..=BILLION)?;

    /// Or `adaptive`, which learns what is used again, and gets more hits from a small cache.
    "eviction.policy" [DEFAULT]
    policy = |input| input.choice(POLICIES)?;

    /// A size for each namespace that it names, on this node. At its quota a cache evicts its own
    /// entries, and a retained namespace gets `FULL`.
    "quotas" [means("none", r#""experiments" = "10GiB""#)]
    quotas = |input| all_quotas(input)?;

    /// The CUDA device of the GPU tier.
    "gpu.device" [DEFAULT]
    gpu.device = |input| input.count(0..=u16::MAX.into())? as u16;
    /// Allocated at start. More than the device has free is refused.
    "gpu.capacity" [required(r#""8GiB""#)]
    gpu.capacity_bytes = |input| input.size(PAGE_BYTES..=16 << 40)?.0;
    /// Bounds the index of values on the GPU.
    "gpu.max_objects" [DEFAULT]
    gpu.max_objects = |input| input.count(1..=BILLION)?;

    /// One directory for each disk. Missing ones are created.
    "file.paths" [required(r#"["/mnt/nvme0/tensortier", "/mnt/nvme1/tensortier"]"#)]
    file.paths = |input| input.directories(1..=MAX_PATHS)?;
    /// Over all paths, in equal shares. It is allocated at start.
    "file.capacity" [required(r#""100GiB""#)]
    file.capacity_bytes = |input| input.size(1..=1 << 50)?.0;
    /// Bounds the index of values on file.
    "file.max_objects" [DEFAULT]
    file.max_objects = |input| input.count(1..=BILLION)?;
    /// Or `by_gpu`: the writer's device, modulo the number of paths.
    "file.sharding" [DEFAULT]
    file.sharding = |input| input.choice(SHARDINGS)?;
    /// `io_uring`, or `posix` for a thread pool. `auto` takes the first that works, and with
    /// `[gpu]` tries `gds` for the GPU's bytes.
    "file.backend" [DEFAULT]
    file.backend = |input| input.choice(BACKENDS)?;
    /// How long a cache put may wait for a write before it drops an unwritten entry. With 0, it
    /// never waits.
    "file.put_wait" [DEFAULT]
    file.put_wait = |input| input.duration(Duration::ZERO..=MINUTE)?;
    /// How long a stop may spend writing DRAM to the files, or without them, handing slots over.
    "file.flush_timeout" [DEFAULT]
    file.flush_timeout = |input| input.duration(Duration::ZERO..=DAY)?;
    /// How many bytes of retained values are verified in a second, in the background. 0 turns that off.
    "file.scrub_rate" [Unset::Bytes]
    file.scrub_rate = |input| input.size(0..=1 << 40)?.0;

    /// http(s) URLs of one S3-compatible service, tried in order.
    "object.endpoints" [required(r#"["https://s3.example.com"]"#)]
    object.endpoints = |input| input.list(1..=16, Input::http_url)?;
    /// It must exist.
    "object.bucket" [required(r#""kv""#)]
    object.bucket = |input| input.name()?;
    /// Nodes with the same bucket and prefix share values.
    "object.prefix" [DEFAULT]
    object.prefix = |input| input.folder()?;
    /// The region that requests are signed for.
    "object.region" [means("`AWS_REGION`, else `us-east-1`", r#""eu-west-1""#)]
    object.region = |input| Some(input.name()?);
    /// The endpoints name the bucket in their host, as `https://kv.s3.example.com` does. Otherwise it is added to their path.
    "object.virtual_hosted" [DEFAULT]
    object.virtual_hosted = |input| input.flag()?;
    /// Without keys in the environment, use web identity or the instance's metadata service.
    "object.instance_credentials" [DEFAULT]
    object.instance_credentials = |input| input.flag()?;
    /// How long the service may stay silent. An upload gets a second more for each MiB.
    "object.timeout" [DEFAULT]
    object.timeout = |input| input.duration(MILLISECOND..=MINUTE)?;

    /// Remember which keys the bucket has.
    "presence.cache" [DEFAULT]
    object.presence.cache = |input| input.flag()?;
    /// Answer lookups from that memory alone. It needs `presence.cache`.
    "presence.cache_only" [DEFAULT]
    object.presence.cache_only = |input| input.flag()?;
    /// How many keys are remembered.
    "presence.max_keys" [DEFAULT]
    object.presence.max_keys = |input| input.count(1..=BILLION)?;
    /// For how long.
    "presence.ttl" [DEFAULT]
    object.presence.ttl = |input| input.duration(MILLISECOND..=DAY)?;

    /// `true` refuses to start without RDMA, and `false` leaves it off.
    "rdma.enabled" [means("if it works", "true")]
    rdma_enabled = |input| Some(input.flag()?);
    /// Up to eight, such as `mlx5_0` or `mlx5_0:1:3`.
    "rdma.devices" [means("by the node's address", r#"["mlx5_0"]"#)]
    rdma.devices = |input| input.list(1..=MAX_DEVICES, |it| it.text()?.parse())?;
    /// How long to spin for a completion before sleeping, up to 1 s. It trades a core for latency.
    "rdma.poll" [DEFAULT]
    rdma.poll = |input| input.duration(Duration::ZERO..=1000 * MILLISECOND)?;
    /// For both ends. On lossless RoCE, the fabric's DSCP times four.
    "rdma.traffic_class" [DEFAULT]
    rdma.traffic_class = |input| input.count(0..=255)? as u8;
    /// The most bytes in one packet, for both ends. Lower it if a switch takes less than the ports.
    "rdma.mtu" [DEFAULT]
    rdma.mtu = |input| parse_mtu(&input.text()?)?;

    /// http(s) URLs, or `unix://` and the path of a socket. They are tried in turn.
    "cluster.etcd" [required(r#"["http://127.0.0.1:2379"]"#)]
    cluster.etcd = |input| input.list(1..=16, Input::etcd_url)?;
    /// Tells clusters on one etcd apart.
    "cluster.name" [DEFAULT]
    cluster.name = |input| input.name()?;
    /// Copies of each retained value, from 1 to 5. The first node sets it, and one that differs from the
    /// cluster is refused. `tensortier cluster set-replicas` changes it.
    "cluster.replicas" [means("the cluster's, which starts as 2", "3")]
    cluster.replicas = |input| Some(input.count(1..=MAX_REPLICAS.into())? as u8);
    /// From 1 s to 10 m. A shorter one fails over sooner, and takes more pauses for deaths.
    "cluster.lease" [DEFAULT]
    cluster.lease = |input| input.duration(1000 * MILLISECOND..=10 * MINUTE)?;
    /// How long a node that has a file tier may be away before its slots are copied to others. Keep it
    /// above the time that a restart takes.
    "cluster.repair_delay" [means("four leases", r#""2m""#)]
    cluster.repair_delay = |input| Some(input.duration(Duration::ZERO..=DAY)?);
    /// For etcd.
    "cluster.user" [means("none", r#""tensortier""#)]
    cluster.user = |input| Some(input.text()?.into());
    /// Holds that user's password.
    "cluster.password_file" [means("none", r#""etcd-password""#)]
    cluster.password_file = |input| Some(input.path()?);
    /// What etcd's certificate is checked against.
    "cluster.ca_file" [means("the system's authorities", r#""etcd-ca.pem""#)]
    cluster.ca_file = |input| Some(input.path()?);
    /// A client certificate for etcd, in PEM.
    "cluster.tls_cert" [means("none", r#""etcd-client.pem""#)]
    cluster.tls_cert = |input| Some(input.path()?);
    /// Its key.
    "cluster.tls_key" [means("none", r#""etcd-client.key""#)]
    cluster.tls_key = |input| Some(input.path()?);

    /// Holds the secret that every client, node and admin request must have. Without it, only the node's
    /// own user and root are let in.
    "security.token_file" [means("none", r#""token""#)]
    token_file = |input| Some(input.path()?);
    /// The numeric ids of further users of this host whom a node without a token lets in.
    "security.users" [means("none", "[1000]")]
    users = |input| input.list(0..=1024, |it| it.count(0..=u32::MAX))?;
    /// A certificate chain in PEM, for QUIC and the admin port. It closes TCP and RDMA.
    "security.tls_cert" [means("none", r#""node.pem""#)]
    tls_cert = |input| Some(input.path()?);
    /// Its key.
    "security.tls_key" [means("none", r#""node.key""#)]
    tls_key = |input| Some(input.path()?);
    /// What other nodes' certificates are checked against.
    "security.ca_file" [means("the system's authorities", r#""ca.pem""#)]
    ca_file = |input| Some(input.path()?);
    /// Demands a certificate from these authorities on QUIC and the admin port.
    "security.client_ca_file" [means("none", r#""ca.pem""#)]
    client_ca_file = |input| Some(input.path()?);
    /// Keeps `tcp`, and with it `rdma`, open beside a certificate.
    "security.allow_plaintext" [means("none", r#"["tcp", "rdma"]"#)]
    allow_plaintext = |input| input.list(0..=PLAINTEXT.len(), |it| it.choice(PLAINTEXT))?;

    /// `error`, `warn`, `info`, `debug` or `trace`.
    "log.level" [DEFAULT]
    log_level = |input| input.choice(LOG_LEVELS)?;
    /// Or `json`, for one object a line.
    "log.format" [DEFAULT]
    log_format = |input| input.choice(LOG_FORMATS)?;
    /// A request that takes longer is logged.
    "log.slow_request" [DEFAULT]
    log_slow_request = |input| input.duration(MILLISECOND..=DAY)?;
};

/// `none` or null removes it.
pub fn set_quota(config: &mut Config, namespace: &str, input: Input<'_>) -> Result<(), String> {
    check_namespace(namespace).map_err(|error| error.to_string())?;
    if namespace.contains('*') {
        return Err("a quota is for one namespace, so it takes no pattern; name each".into());
    }
    match input.written {
        Written::Data(Value::Object(_)) => return Err("put a name with a dot in quotes".into()),
        Written::Data(Value::Null) => config.quotas.remove(namespace),
        _ if input.text()?.eq_ignore_ascii_case("none") => config.quotas.remove(namespace),
        _ if config.quotas.len() >= MAX_NAMESPACES && !config.quotas.contains_key(namespace) => {
            return Err(format!("there may be {MAX_NAMESPACES} quotas; remove some"));
        }
        _ => config.quotas.insert(namespace.into(), input.size(1..=1 << 60)?.0),
    };
    Ok(())
}

/// As a variable gives them.
fn all_quotas(input: Input<'_>) -> Result<std::collections::BTreeMap<String, u64>, String> {
    let mut config = Config::default();
    let form = "write NAMESPACE=SIZE for each quota";
    let Written::Text(text) = input.written else { return Err(format!("{form}, under [quotas]")) };
    for quota in split_list(text) {
        let (namespace, size) = unquote(quota).rsplit_once('=').ok_or(form)?;
        if namespace.contains('=') {
            return Err(format!("{form}, and separate them with commas"));
        }
        let namespace = Input::from(namespace).namespace()?;
        if config.quotas.contains_key(&namespace) {
            return Err(format!("{namespace:?} is named twice; remove one"));
        }
        set_quota(&mut config, &namespace, input.with(Written::Text(size)))?;
    }
    Ok(config.quotas)
}

pub fn find(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.name == name)
}

pub fn section_of(name: &str) -> &str {
    name.split_once('.').map_or(name, |(section, _)| section)
}

pub fn is_section(name: &str) -> bool {
    SETTINGS.iter().any(|setting| section_of(setting.name) == name)
}

pub fn nearest(unknown: &str) -> &'static str {
    let unknown: String = unknown.to_lowercase().chars().take(64).collect();
    let field = |name: &str| name.rsplit('.').next().unwrap_or_default().to_owned();
    let names = SETTINGS.iter().map(|setting| setting.name);
    let sections = names.clone().map(section_of).filter(|_| !unknown.contains('.'));
    // A right field in the wrong section is closer than any misspelling.
    let distance =
        |name: &&str| (field(name) != field(&unknown), strsim::osa_distance(name, &unknown));
    names.chain(sections).min_by_key(distance).expect("there are settings")
}
