//! Sends on a TCP socket from where the bytes are, with `MSG_ZEROCOPY`.
//!
//! The kernel goes on reading such bytes until the peer has acknowledged them, and then says so on the
//! socket's error queue. Within one host it copies them after all, so no other process's socket ever
//! refers to them.

use crate::{Socket, Span};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

// The `libc` crate lacks these. They have the same values on x86-64 and aarch64.
const SO_ZEROCOPY: libc::c_int = 60;
const SO_EE_ORIGIN_ZEROCOPY: u8 = 5;
const SO_EE_CODE_ZEROCOPY_COPIED: u8 = 1;

/// The sends of one payload. The bytes stay borrowed until the kernel has let go of them: dropping this
/// any earlier resets the connection, and blocks until the last packet has left the network card.
///
/// If it is leaked, the kernel may go on reading pages that it has pinned, which changes no memory.
#[derive(Debug)]
pub struct ZeroCopy<'a> {
    socket: &'a Socket,
    unfinished_sends: u32,
    has_copied: bool,
}

impl<'a> ZeroCopy<'a> {
    /// Prepares a socket, and returns whether the kernel supports it.
    pub fn enable(socket: &Socket) -> bool {
        socket.set_option(SO_ZEROCOPY, 1);
        // Some sandboxes accept any option, and would then never report a send as finished.
        socket.option(SO_ZEROCOPY).is_ok_and(|enabled| enabled == [1])
            // If this process is killed, its unsent bytes must not be sent from pages that the node's
            // next process is using.
            && socket.options().set_linger(Some(Duration::ZERO)).is_ok()
    }

    /// The socket must have been enabled.
    pub fn new(socket: &'a Socket) -> Self {
        Self { socket, unfinished_sends: 0, has_copied: false }
    }

    /// As [`Socket::try_write`].
    pub fn try_write(&mut self, spans: &[Span<'a>]) -> io::Result<usize> {
        match self.socket.send(spans, libc::MSG_ZEROCOPY) {
            // Pinned pages count against the limit on locked memory.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                self.socket.try_write(spans)
            }
            sent => sent.inspect(|&bytes| self.unfinished_sends += u32::from(bytes > 0)),
        }
    }

    /// Whether the kernel has copied bytes after all, which is slower than copying them at once.
    pub fn has_copied(&self) -> bool {
        self.has_copied
    }

    /// Takes the kernel's reports, and returns whether it has let go of all the bytes. A report makes the
    /// socket ready for errors.
    pub fn is_finished(&mut self) -> bool {
        while self.unfinished_sends > 0
            && let Some(report) = self.next_report()
        {
            if report.ee_origin == SO_EE_ORIGIN_ZEROCOPY {
                self.unfinished_sends -= report.ee_data.wrapping_sub(report.ee_info) + 1;
                self.has_copied |= report.ee_code == SO_EE_CODE_ZEROCOPY_COPIED;
            }
        }
        self.unfinished_sends == 0
    }

    fn next_report(&self) -> Option<libc::sock_extended_err> {
        let mut control = [0u64; 16];
        // SAFETY: all zeroes is an empty header. The kernel writes within `control`, and each message
        // from the error queue starts with a `sock_extended_err`.
        unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            header.msg_control = control.as_mut_ptr().cast();
            header.msg_controllen = size_of_val(&control) as _;
            if libc::recvmsg(self.socket.as_fd().as_raw_fd(), &mut header, libc::MSG_ERRQUEUE) < 0 {
                return None;
            }
            let message = libc::CMSG_FIRSTHDR(&header);
            (!message.is_null()).then(|| std::ptr::read_unaligned(libc::CMSG_DATA(message).cast()))
        }
    }
}

impl Drop for ZeroCopy<'_> {
    fn drop(&mut self) {
        if self.is_finished() {
            return;
        }
        // This discards the socket's queue. Unlike a close, it leaves the reports readable.
        let _ = rustix::net::connect_unspec(self.socket);
        while !self.is_finished() {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

#[cfg(all(test, not(miri)))]
mod tests {
    use super::*;
    use std::io::Read;
    use std::net::{TcpListener, TcpStream};

    fn connected() -> (Socket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        sender.set_nonblocking(true).unwrap();
        let sender = Socket::adopt(sender.into()).unwrap();
        assert!(ZeroCopy::enable(&sender));
        (sender, listener.accept().unwrap().0)
    }

    /// Sends until the socket is full, and returns how much that was.
    fn fill<'a>(sends: &mut ZeroCopy<'a>, bytes: &'a [u8]) -> usize {
        let mut sent = 0;
        while let Ok(len) = sends.try_write(&[bytes[sent..].into()]) {
            sent += len;
        }
        sent
    }

    #[test]
    fn bytes_are_in_use_until_the_peer_has_taken_them() {
        let (sender, mut receiver) = connected();
        let bytes = vec![7; 64 << 20];
        let mut sends = ZeroCopy::new(&sender);
        let mut received = vec![0; fill(&mut sends, &bytes)];
        assert!(!sends.is_finished());
        receiver.read_exact(&mut received).unwrap();
        assert!(received == bytes[..received.len()]);
        while !sends.is_finished() {
            let limit = Duration::from_secs(60);
            assert!(Socket::block_until_any([(&sender, tokio::io::Interest::ERROR)], limit));
        }
        assert!(sends.has_copied());
    }

    #[test]
    fn bytes_that_change_after_a_cancellation_are_never_sent() {
        let (sender, mut receiver) = connected();
        let mut bytes = vec![7; 64 << 20];
        let sent = fill(&mut ZeroCopy::new(&sender), &bytes);
        bytes.fill(8);
        let mut received = Vec::new();
        let _ = receiver.read_to_end(&mut received);
        assert!(received.len() < sent && received.iter().all(|&byte| byte == 7));
    }
}
