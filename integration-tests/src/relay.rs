//! A link to a node, for TCP and QUIC, that a test can slow down, stall, cut and tamper with.

use crate::free_address;
use memchr::memmem::find;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use tensortier_client::{Client, Options};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy)]
pub enum Direction {
    ToNode,
    ToClient,
}

type Tamper = Box<dyn FnMut(&mut [u8]) + Send>;

struct Gates {
    /// The bytes that may still pass, by direction.
    allowed: [watch::Sender<usize>; 2],
    tampers: [Mutex<Option<Tamper>>; 2],
    cut: Notify,
    http_requests: AtomicUsize,
    bytes: AtomicUsize,
    /// The incarnation of the node whose connections get nothing through.
    blocked_node: Mutex<Option<u128>>,
    /// How many more of etcd's conditional writes may pass. The rest are held back.
    etcd_writes: watch::Sender<usize>,
}

impl Gates {
    async fn pass(&self, direction: Direction, bytes: usize) {
        let allowed = &self.allowed[direction as usize];
        drop(allowed.subscribe().wait_for(|left| *left > 0).await);
        allowed.send_modify(|left| *left = left.saturating_sub(bytes));
    }
}

pub struct Relay {
    pub address: SocketAddr,
    gates: Arc<Gates>,
    _tasks: JoinSet<io::Result<()>>,
}

impl Relay {
    pub async fn to(node: SocketAddr) -> Self {
        let address = free_address();
        let allowed = [usize::MAX; 2].map(watch::Sender::new);
        let gates = Arc::new(Gates {
            allowed,
            tampers: Default::default(),
            cut: Notify::new(),
            http_requests: 0.into(),
            bytes: 0.into(),
            blocked_node: Mutex::default(),
            etcd_writes: watch::Sender::new(usize::MAX),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(relay_tcp(TcpListener::bind(address).await.unwrap(), node, gates.clone()));
        tasks.spawn(relay_udp(UdpSocket::bind(address).await.unwrap(), node, gates.clone()));
        Self { address, gates, _tasks: tasks }
    }

    pub async fn connect(&self, options: Options) -> Client {
        Client::connect(&[self.address.to_string()], options).await.unwrap()
    }

    /// Lets about this much more through. The rest is held back until the next call.
    pub fn allow(&self, direction: Direction, bytes: usize) {
        self.gates.allowed[direction as usize].send_replace(bytes);
    }

    pub fn open(&self) {
        self.allow(Direction::ToNode, usize::MAX);
        self.allow(Direction::ToClient, usize::MAX);
    }

    /// Lets `tamper` see and change all that passes by TCP from now on.
    pub fn tamper(&self, direction: Direction, tamper: impl FnMut(&mut [u8]) + Send + 'static) {
        *self.gates.tampers[direction as usize].lock().unwrap() = Some(Box::new(tamper));
    }

    pub fn http_requests(&self) -> usize {
        self.gates.http_requests.load(Ordering::Relaxed)
    }

    /// What has passed by TCP, in both directions.
    pub fn bytes(&self) -> usize {
        self.gates.bytes.load(Ordering::Relaxed)
    }

    /// Drops all that one incarnation of a node sends by TCP, and lets the others through.
    pub fn block_node(&self, incarnation: Option<u128>) {
        *self.gates.blocked_node.lock().unwrap() = incarnation;
        self.cut();
    }

    /// Lets this many more conditional writes through to etcd. The rest land after the next call.
    pub fn allow_etcd_writes(&self, count: usize) {
        self.gates.etcd_writes.send_replace(count);
    }

    /// Closes the TCP connections, and loses what they held back.
    pub fn cut(&self) {
        self.gates.cut.notify_waiters();
    }
}

async fn relay_tcp(listener: TcpListener, node: SocketAddr, gates: Arc<Gates>) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (mut client, _) = listener.accept().await?;
        let gates = gates.clone();
        connections.spawn(async move {
            let mut node = TcpStream::connect(node).await?;
            client.set_nodelay(true).and(node.set_nodelay(true))?;
            let (from_client, to_client) = client.split();
            let (from_node, to_node) = node.split();
            let up = pump(from_client, to_node, &gates, Direction::ToNode);
            let down = pump(from_node, to_client, &gates, Direction::ToClient);
            tokio::select! {
                biased;
                () = gates.cut.notified() => Ok(()),
                // One direction's end must not lose what the other still holds back.
                (up, down) = futures_util::future::join(up, down) => up.and(down),
            }
        });
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    gates: &Gates,
    direction: Direction,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(len @ 1..) = from.read(&mut buffer).await {
        let line = buffer[..len].split_inclusive(|&byte| byte == b'\n').next().unwrap();
        gates.http_requests.fetch_add(line.ends_with(b" HTTP/1.1\r\n").into(), Ordering::Relaxed);
        gates.bytes.fetch_add(len, Ordering::Relaxed);
        // A node's hello names its incarnation.
        let blocked = *gates.blocked_node.lock().unwrap();
        if blocked.is_some_and(|node| find(&buffer[..len], &node.to_le_bytes()).is_some()) {
            std::future::pending::<()>().await;
        }
        gates.pass(direction, len).await;
        let is_limited = *gates.etcd_writes.borrow() != usize::MAX;
        let is_write = is_limited && find(&buffer[..len], b"\"compare\"").is_some();
        if is_write {
            drop(gates.etcd_writes.subscribe().wait_for(|left| *left > 0).await);
            gates.etcd_writes.send_if_modified(|left| {
                *left -= usize::from(*left != usize::MAX);
                false
            });
        }
        if let Some(tamper) = &mut *gates.tampers[direction as usize].lock().unwrap() {
            tamper(&mut buffer[..len]);
        }
        to.write_all(&buffer[..len]).await?;
        if is_write {
            // etcd abandons a request whose connection closes, and its sender has long given up.
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        }
    }
    to.shutdown().await
}

async fn relay_udp(front: UdpSocket, node: SocketAddr, gates: Arc<Gates>) -> io::Result<()> {
    let front = Arc::new(front);
    let mut backs = HashMap::new();
    let mut returns = JoinSet::new();
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let (len, client) = front.recv_from(&mut buffer).await?;
        let back = match backs.get(&client) {
            Some(back) => back,
            None => {
                let back = Arc::new(UdpSocket::bind((node.ip(), 0)).await?);
                returns.spawn(return_datagrams(back.clone(), front.clone(), client, gates.clone()));
                backs.entry(client).or_insert(back)
            }
        };
        gates.pass(Direction::ToNode, len).await;
        back.send_to(&buffer[..len], node).await?;
    }
}

async fn return_datagrams(
    back: Arc<UdpSocket>,
    front: Arc<UdpSocket>,
    client: SocketAddr,
    gates: Arc<Gates>,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let len = back.recv(&mut buffer).await?;
        gates.pass(Direction::ToClient, len).await;
        front.send_to(&buffer[..len], client).await?;
    }
}
