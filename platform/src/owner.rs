//! Finds which user of this host is at the other end of a TCP or UDP connection.
//!
//! The kernel's socket diagnostics answer in microseconds. Kernels without them, and sandboxes such
//! as gVisor, list the same facts in `/proc/net`, which is slow to read on a busy host.

use parking_lot::Mutex;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// The size of a request, which is a `nlmsghdr` and an `inet_diag_req_v2`.
const REQUEST_BYTES: u32 = 72;
/// Offsets of fields in an answer, which is a `nlmsghdr` and an `inet_diag_msg`.
const KIND_OFFSET: usize = 4;
const STATE_OFFSET: usize = 17;
const USER_OFFSET: usize = 80;
const INODE_OFFSET: usize = 84;
const TCP_LISTEN: u8 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

/// The two ends of a connection, as this process sees them.
#[derive(Debug, Clone, Copy)]
pub struct Connection {
    pub protocol: Protocol,
    pub own: SocketAddr,
    pub peer: SocketAddr,
}

/// One socket, as the kernel describes it.
struct Entry {
    state: u8,
    user: u32,
    inode: u64,
}

impl Entry {
    /// A socket that its process has closed has no inode, and the kernel lists it as root's. It has no
    /// owner, and neither has a listening socket, which cannot be a peer.
    fn owner(self) -> Option<u32> {
        (self.inode != 0 && self.state != TCP_LISTEN).then_some(self.user)
    }
}

/// Looks up the owners of sockets. Any number of threads may share it.
#[derive(Debug)]
pub struct SocketOwners {
    /// The netlink socket for diagnostics. It is opened once, so that a lookup needs no free
    /// descriptor.
    diagnostics: Option<Mutex<OwnedFd>>,
}

impl SocketOwners {
    pub fn open() -> Self {
        let family = AddressFamily::NETLINK;
        let protocol = Some(netlink::SOCK_DIAG);
        let socket = net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol);
        Self { diagnostics: socket.ok().map(Mutex::new) }
    }

    /// The user who holds the peer's socket, or `None` if no process in this network namespace does.
    pub async fn find(&self, connection: Connection) -> io::Result<Option<u32>> {
        let connection = Connection {
            own: canonical(connection.own),
            peer: canonical(connection.peer),
            ..connection
        };
        // A UDP socket is found by its port, which a socket on another host may have too.
        if connection.protocol == Protocol::Udp && !connection.peer.ip().is_loopback() {
            return Ok(None);
        }
        match self.ask_kernel(connection) {
            Some(entry) => Ok(entry.owner()),
            None => tokio::task::spawn_blocking(move || search_tables(connection)).await?,
        }
    }

    /// Returns `None` if the kernel finds no socket. It answers the same if it lacks the diagnostics
    /// module, so the caller must then search `/proc/net`.
    fn ask_kernel(&self, connection: Connection) -> Option<Entry> {
        let socket = self.diagnostics.as_ref()?.lock();
        let mut answer = [0; 512];
        net::send(&*socket, &request(connection), SendFlags::empty()).ok()?;
        // The kernel has answered by the time that the send returns.
        net::recv(&*socket, &mut answer[..], RecvFlags::DONTWAIT).ok()?;
        let number = |at: usize| {
            u32::from_ne_bytes(
                *answer[at..].first_chunk().expect("the offset is within the answer"),
            )
        };
        answer[KIND_OFFSET..].starts_with(&SOCK_DIAG_BY_FAMILY.to_ne_bytes()).then(|| Entry {
            state: answer[STATE_OFFSET],
            user: number(USER_OFFSET),
            inode: number(INODE_OFFSET).into(),
        })
    }
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

fn request(Connection { protocol, own, peer }: Connection) -> Vec<u8> {
    // The kernel reads a TCP request as the socket's own view, and a UDP one as a packet to it.
    let (protocol, source, destination) = match protocol {
        Protocol::Tcp => (libc::IPPROTO_TCP, peer, own),
        Protocol::Udp => (libc::IPPROTO_UDP, own, peer),
    };
    let family = if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let padded = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let any_state = [0xff; 4];
    let any_interface = [0; 4];
    let no_cookie = [0xff; 8];
    [
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, protocol as u8, 0, 0],
        &any_state,
        &source.port().to_be_bytes(),
        &destination.port().to_be_bytes(),
        &padded(source),
        &padded(destination),
        &any_interface,
        &no_cookie,
    ]
    .concat()
}

fn search_tables(connection: Connection) -> io::Result<Option<u32>> {
    let tables = match connection.protocol {
        Protocol::Tcp => ["/proc/net/tcp", "/proc/net/tcp6"],
        Protocol::Udp => ["/proc/net/udp", "/proc/net/udp6"],
    };
    for table in tables {
        let file = match File::open(table) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        for line in BufReader::new(file).lines() {
            if let Some(user) = read_row(&line?, connection).and_then(Entry::owner) {
                return Ok(Some(user));
            }
        }
    }
    Ok(None)
}

/// Parses a row of a table in `/proc/net`. Returns `None` if the row is not of the peer's socket.
fn read_row(row: &str, Connection { protocol, own, peer }: Connection) -> Option<Entry> {
    let fields: Vec<_> = row.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, user, _, inode, ..] = fields[..] else { return None };
    let local = read_address(local)?;
    let remote = read_address(remote)?;
    let is_peer = match protocol {
        Protocol::Tcp => (local, remote) == (peer, own),
        Protocol::Udp => {
            local == peer || (local.ip().is_unspecified() && local.port() == peer.port())
        }
    };
    let state = u8::from_str_radix(state, 16).ok()?;
    is_peer.then_some(Entry { state, user: user.parse().ok()?, inode: inode.parse().ok()? })
}

/// Parses an address of `/proc/net`, which is printed as words of 32 bits in the host's byte order.
fn read_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => <[u8; 16]>::try_from([word(0)?, word(8)?, word(16)?, word(24)?].concat()).ok()?.into(),
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::net::{TcpListener, TcpStream, UdpSocket};

    /// The owner according to the kernel's diagnostics, and according to `/proc/net`.
    async fn owners(connection: Connection) -> [Option<u32>; 2] {
        let without_diagnostics = SocketOwners { diagnostics: None };
        let by_kernel = SocketOwners::open().find(connection).await.unwrap();
        [by_kernel, without_diagnostics.find(connection).await.unwrap()]
    }

    #[tokio::test]
    #[cfg_attr(miri, ignore = "Miri has no netlink sockets")]
    async fn a_socket_has_an_owner_only_while_a_process_holds_it() {
        let me = Some(rustix::process::geteuid().as_raw());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own = listener.local_addr().unwrap();
        let connected = TcpStream::connect(own).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        let connection = Connection { protocol: Protocol::Tcp, own, peer };
        assert_eq!(owners(connection).await, [me; 2]);
        drop(connected);
        assert_eq!(owners(connection).await, [None; 2]);
        let from_the_listener =
            Connection { own: "127.0.0.1:1".parse().unwrap(), peer: own, ..connection };
        assert_eq!(owners(from_the_listener).await, [None; 2]);

        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        let port = socket.local_addr().unwrap().port();
        let from =
            |ip: [u8; 4]| Connection { protocol: Protocol::Udp, own, peer: (ip, port).into() };
        assert_eq!(owners(from([127, 0, 0, 1])).await, [me; 2]);
        assert_eq!(owners(from([192, 0, 2, 1])).await, [None; 2]);
    }
}
