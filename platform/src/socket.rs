//! A TCP or Unix socket that sends and receives spans, under whichever tokio runtime polls it.

use crate::fork::PrivateFd;
use crate::spin::Spinner;
use crate::{Piece, Span, SpanMut};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use socket2::{SockAddr, SockRef};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};

/// How much of a large payload must arrive before the reader is woken. Waking it for every packet costs
/// as much as copying the packet.
const BULK_WAKE_BYTES: usize = 512 << 10;
/// After this long, the reader takes what has arrived, so that a slow link does not look silent.
const BULK_TIMEOUT: Duration = Duration::from_millis(4);

/// A connected socket, which a forked child does not inherit.
///
/// The socket registers itself with the runtime that polls it, so a blocking caller can wait on it
/// directly, without the help of another thread.
#[derive(Debug)]
pub struct Socket {
    // The registration with the latest runtime. It is declared first, to be dropped while `fd` is open.
    registration: Mutex<Option<(Id, Arc<AsyncFd<RawFd>>)>>,
    fd: PrivateFd,
    /// The current value of `SO_RCVLOWAT`.
    wake_bytes: AtomicUsize,
    read_spinner: Spinner,
}

impl Socket {
    /// The most spans that one call moves.
    pub const MAX_SPANS: usize = 1024;

    fn new(fd: PrivateFd) -> Self {
        Self {
            registration: Mutex::default(),
            fd,
            wake_bytes: 1.into(),
            read_spinner: Spinner::default(),
        }
    }

    pub async fn connect(address: &SockAddr) -> io::Result<Self> {
        let kind = socket2::Type::STREAM.nonblocking();
        let fd =
            PrivateFd::open(|| Ok(socket2::Socket::new(address.domain(), kind, None)?.into()))?;
        let socket = Self::new(fd);
        match socket.options().connect(address) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {
                socket.registration()?.writable().await?.retain_ready();
                socket.options().take_error()?.map_or(Ok(socket), Err)
            }
            outcome => outcome.map(|()| socket),
        }
    }

    /// Takes over an accepted socket, which must be non-blocking.
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        Ok(Self::new(PrivateFd::open(|| Ok(fd))?))
    }

    pub fn options(&self) -> SockRef<'_> {
        SockRef::from(&self.fd)
    }

    fn registration(&self) -> io::Result<Arc<AsyncFd<RawFd>>> {
        let runtime = Handle::current().id();
        let mut registration = self.registration.lock();
        if let Some((_, current)) = registration.as_ref().filter(|(id, _)| *id == runtime) {
            return Ok(current.clone());
        }
        // SAFETY: `fd` outlives the field, and every clone ends with a borrow of `self`.
        let fresh = Arc::new(unsafe { AsyncFd::register(self.fd.as_fd().as_raw_fd()) }?);
        *registration = Some((runtime, fresh.clone()));
        Ok(fresh)
    }

    async fn when_ready<R>(
        &self,
        interest: Interest,
        mut attempt: impl FnMut(BorrowedFd<'_>) -> io::Result<R>,
    ) -> io::Result<R> {
        self.registration()?.async_io(interest, |_| attempt(self.fd.as_fd())).await
    }

    /// Sends a prefix of the spans and returns its length. If the future is dropped, it has sent
    /// nothing.
    pub async fn write(&self, spans: &[Span<'_>]) -> io::Result<usize> {
        self.when_ready(Interest::WRITABLE, |fd| {
            // SAFETY: spans are laid out as iovecs, and point to readable memory.
            byte_count(unsafe {
                libc::sendmsg(fd.as_raw_fd(), &message(spans), libc::MSG_NOSIGNAL)
            })
        })
        .await
    }

    /// Fills a prefix of the spans and returns its length, which is 0 once the peer has closed its end.
    /// `will_fill` says that the peer will send enough to fill them all, so the reader need not be
    /// woken for each packet. If the future is dropped, it has read nothing.
    pub async fn read(&self, spans: &mut [SpanMut<'_>], will_fill: bool) -> io::Result<usize> {
        let spans = &*spans;
        let attempt = |wake_bytes| {
            self.wake_after(wake_bytes);
            self.read_spinner.wait(self.when_ready(Interest::READABLE, move |fd| {
                // SAFETY: spans are laid out as iovecs, and this call has borrowed them exclusively.
                byte_count(unsafe { libc::recvmsg(fd.as_raw_fd(), &mut message(spans), 0) })
            }))
        };
        if will_fill
            && spans.iter().map(|span| span.len()).sum::<usize>() >= BULK_WAKE_BYTES
            && let Ok(read) = tokio::time::timeout(BULK_TIMEOUT, attempt(BULK_WAKE_BYTES)).await
        {
            return read;
        }
        attempt(1).await
    }

    /// Sets how much must have arrived before a waiting reader is woken.
    fn wake_after(&self, bytes: usize) {
        if self.wake_bytes.swap(bytes, Ordering::Relaxed) != bytes {
            let fd = self.fd.as_fd().as_raw_fd();
            let bytes = bytes as libc::c_int;
            let value = (&raw const bytes).cast();
            let len = size_of_val(&bytes) as libc::socklen_t;
            // SAFETY: the option takes an int, which `value` points to.
            unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
        }
    }

    /// Whether the peer has closed its end. It does not wait.
    pub fn is_closed(&self) -> bool {
        !self.hang_ups().is_empty()
    }

    /// Whether the peer on a Unix socket has shut down its sending, and still has its end open.
    pub fn is_half_closed(&self) -> bool {
        self.hang_ups() == PollFlags::RDHUP
    }

    /// The user at the other end of a Unix socket. A peer in another pid namespace has a pid of 0,
    /// which rustix's type for these credentials cannot hold.
    pub fn peer_user(&self) -> io::Result<u32> {
        let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let fd = self.fd.as_fd().as_raw_fd();
        let to = (&raw mut peer).cast();
        // SAFETY: the kernel writes at most `len` bytes, which is the size of `peer`.
        match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut len) } {
            0 => Ok(peer.uid),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn hang_ups(&self) -> PollFlags {
        let mut polled = [PollFd::new(&self.fd, PollFlags::RDHUP)];
        let _ = poll(&mut polled, Some(&Timespec::default()));
        polled[0].revents()
    }

    /// Sends one byte that carries a descriptor.
    pub async fn send_fd(&self, passed: BorrowedFd<'_>) -> io::Result<()> {
        self.when_ready(Interest::WRITABLE, |fd| {
            let passed = [passed];
            let mut space = [MaybeUninit::uninit(); ONE_FD_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&passed));
            net::sendmsg(fd, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
            Ok(())
        })
        .await
    }

    /// Receives what [`Socket::send_fd`] sent.
    pub async fn receive_fd(&self) -> io::Result<OwnedFd> {
        self.when_ready(Interest::READABLE, |fd| {
            let mut space = [MaybeUninit::uninit(); ONE_FD_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            net::recvmsg(
                fd,
                &mut [IoSliceMut::new(&mut [0])],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            let passed = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            });
            passed.ok_or_else(|| io::Error::other("no descriptor arrived; check `ulimit -n`"))
        })
        .await
    }
}

const ONE_FD_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// A header for `sendmsg` or `recvmsg` that points to the spans.
fn message<S>(spans: &[S]) -> libc::msghdr {
    const { assert!(size_of::<S>() == size_of::<libc::iovec>()) };
    // SAFETY: all zeroes is a header with no address and no control data.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = spans.as_ptr().cast_mut().cast();
    header.msg_iovlen = spans.len().min(Socket::MAX_SPANS) as _;
    header
}

fn byte_count(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
