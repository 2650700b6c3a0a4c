//! A proxy in front of a node, for TCP and QUIC, whose traffic a test can slow down, stall, cut and
//! change.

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

/// What a test has set, and what the relay has counted. All of its connections share this.
struct Controls {
    /// The bytes that may still pass, by direction.
    allowed: [watch::Sender<usize>; 2],
    tampers: [Mutex<Option<Tamper>>; 2],
    cut: Notify,
    http_requests: AtomicUsize,
    bytes: AtomicUsize,
    /// The incarnation (the id of one run) of a node whose connections forward nothing.
    blocked_node: Mutex<Option<u128>>,
    /// How many more of etcd's conditional writes may pass. The rest are held back.
    etcd_writes: watch::Sender<usize>,
}

impl Controls {
    async fn pass(&self, direction: Direction, bytes: usize) {
        let allowed = &self.allowed[direction as usize];
        drop(allowed.subscribe().wait_for(|left| *left > 0).await);
        allowed.send_modify(|left| *left = left.saturating_sub(bytes));
    }
}

pub struct Relay {
    pub address: SocketAddr,
    controls: Arc<Controls>,
    _tasks: JoinSet<io::Result<()>>,
}

impl Relay {
    pub async fn to(node: SocketAddr) -> Self {
        let address = free_address();
        let allowed = [usize::MAX; 2].map(watch::Sender::new);
        let controls = Arc::new(Controls {
            allowed,
            tampers: Default::default(),
            cut: Notify::new(),
            http_requests: 0.into(),
            bytes: 0.into(),
            blocked_node: Mutex::default(),
            etcd_writes: watch::Sender::new(usize::MAX),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(relay_tcp(TcpListener::bind(address).await.unwrap(), node, controls.clone()));
        tasks.spawn(relay_udp(UdpSocket::bind(address).await.unwrap(), node, controls.clone()));
        Self { address, controls, _tasks: tasks }
    }

    pub async fn connect(&self, options: Options) -> Client {
        Client::connect(&[self.address.to_string()], options).await.unwrap()
    }

    /// Lets about this many more bytes through. The rest is held back until more are allowed.
    pub fn allow(&self, direction: Direction, bytes: usize) {
        self.controls.allowed[direction as usize].send_replace(bytes);
    }

    /// Lifts the limits on bytes in both directions.
    pub fn open(&self) {
        self.allow(Direction::ToNode, usize::MAX);
        self.allow(Direction::ToClient, usize::MAX);
    }

    /// Lets `tamper` see and change all that passes by TCP from now on.
    pub fn tamper(&self, direction: Direction, tamper: impl FnMut(&mut [u8]) + Send + 'static) {
        *self.controls.tampers[direction as usize].lock().unwrap() = Some(Box::new(tamper));
    }

    pub fn http_requests(&self) -> usize {
        self.controls.http_requests.load(Ordering::Relaxed)
    }

    /// How many bytes have passed by TCP, in both directions together.
    pub fn bytes(&self) -> usize {
        self.controls.bytes.load(Ordering::Relaxed)
    }

    /// Drops all that one incarnation of a node sends by TCP, and lets the others through.
    pub fn block_node(&self, incarnation: Option<u128>) {
        *self.controls.blocked_node.lock().unwrap() = incarnation;
        self.cut();
    }

    /// Lets this many more conditional writes through to etcd. The rest are held back until more
    /// are allowed.
    pub fn allow_etcd_writes(&self, count: usize) {
        self.controls.etcd_writes.send_replace(count);
    }

    /// Closes the TCP connections, and loses what they held back.
    pub fn cut(&self) {
        self.controls.cut.notify_waiters();
    }
}

async fn relay_tcp(
    listener: TcpListener,
    node: SocketAddr,
    controls: Arc<Controls>,
) -> io::Result<()> {
    let mut connections = JoinSet::new();
    loop {
        let (mut client, _) = listener.accept().await?;
        let controls = controls.clone();
        connections.spawn(async move {
            let mut node = TcpStream::connect(node).await?;
            client.set_nodelay(true).and(node.set_nodelay(true))?;
            let (from_client, to_client) = client.split();
            let (from_node, to_node) = node.split();
            let up = forward(from_client, to_node, &controls, Direction::ToNode);
            let down = forward(from_node, to_client, &controls, Direction::ToClient);
            tokio::select! {
                biased;
                () = controls.cut.notified() => Ok(()),
                // One direction's end must not lose what the other still holds back.
                (up, down) = futures_util::future::join(up, down) => up.and(down),
            }
        });
    }
}

async fn forward(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    controls: &Controls,
    direction: Direction,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let Ok(len @ 1..) = from.read(&mut buffer).await {
        let line = buffer[..len].split_inclusive(|&byte| byte == b'\n').next().unwrap();
        controls
            .http_requests
            .fetch_add(line.ends_with(b" HTTP/1.1\r\n").into(), Ordering::Relaxed);
        controls.bytes.fetch_add(len, Ordering::Relaxed);
        // A node's hello names its incarnation.
        let blocked = *controls.blocked_node.lock().unwrap();
        if blocked.is_some_and(|node| find(&buffer[..len], &node.to_le_bytes()).is_some()) {
            std::future::pending::<()>().await;
        }
        controls.pass(direction, len).await;
        // A conditional write to etcd is recognised by the field `compare` in its JSON.
        let is_limited = *controls.etcd_writes.borrow() != usize::MAX;
        let is_write = is_limited && find(&buffer[..len], b"\"compare\"").is_some();
        if is_write {
            drop(controls.etcd_writes.subscribe().wait_for(|left| *left > 0).await);
            controls.etcd_writes.send_if_modified(|left| {
                *left -= usize::from(*left != usize::MAX);
                false
            });
        }
        if let Some(tamper) = &mut *controls.tampers[direction as usize].lock().unwrap() {
            tamper(&mut buffer[..len]);
        }
        to.write_all(&buffer[..len]).await?;
        if is_write {
            // The sender has long closed its connection. etcd would abandon the request if the
            // relay passed that on at once.
            tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        }
    }
    to.shutdown().await
}

async fn relay_udp(
    client_side: UdpSocket,
    node: SocketAddr,
    controls: Arc<Controls>,
) -> io::Result<()> {
    let client_side = Arc::new(client_side);
    let mut node_sides = HashMap::new();
    let mut returns = JoinSet::new();
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let (len, client) = client_side.recv_from(&mut buffer).await?;
        let node_side = match node_sides.get(&client) {
            Some(node_side) => node_side,
            None => {
                let node_side = Arc::new(UdpSocket::bind((node.ip(), 0)).await?);
                returns.spawn(return_datagrams(
                    node_side.clone(),
                    client_side.clone(),
                    client,
                    controls.clone(),
                ));
                node_sides.entry(client).or_insert(node_side)
            }
        };
        controls.pass(Direction::ToNode, len).await;
        node_side.send_to(&buffer[..len], node).await?;
    }
}

async fn return_datagrams(
    node_side: Arc<UdpSocket>,
    client_side: Arc<UdpSocket>,
    client: SocketAddr,
    controls: Arc<Controls>,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let len = node_side.recv(&mut buffer).await?;
        controls.pass(Direction::ToClient, len).await;
        client_side.send_to(&buffer[..len], client).await?;
    }
}
