//! The client's proof that its GPU has stopped copying the node's pages.
//!
//! A closed socket is no proof, since the kernel may close a killed process's sockets before the
//! driver has ended its copies. So a client that lives shuts down only its sending, which a dying
//! process never does, and for its death the node has a pidfd.

use crate::{Error, Stream, background};
use std::net::Shutdown;
use std::sync::{Arc, Once};
use std::time::Duration;
use tensortier_common::wire::{Reply, Request, Route};
use tensortier_platform::Socket;
use tensortier_platform::exit::own_pidfd;

/// When it is dropped, it keeps the socket half open until the node has closed its own end.
#[derive(Debug)]
pub(crate) struct HalfClose(Arc<Socket>);

impl Drop for HalfClose {
    fn drop(&mut self) {
        if self.0.options().shutdown(Shutdown::Write).is_err() {
            return;
        }
        let socket = self.0.clone();
        background().spawn(async move {
            let mut unwanted = [0; 4096];
            while let Ok(1..) = socket.read(&mut [(&mut unwanted[..]).into()], false).await {}
        });
    }
}

impl Stream {
    /// Prepares the stream for a payload in GPU memory that would take `route`, and says how it moves.
    /// The caller must wait for its copies before it drops the stream.
    pub async fn route_for_gpu(&mut self, route: Route, timeout: Duration) -> Result<Route, Error> {
        if route != Route::Mapped || self.half_close.is_some() {
            return Ok(route);
        }
        let pidfd = match own_pidfd() {
            Ok(pidfd) => pidfd,
            Err(error) => {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    tracing::warn!("GPU memory is staged, since pidfd_open has failed: {error}")
                });
                return Ok(Route::Inline);
            }
        };
        let passing = async {
            self.sender.send(&Request::Process).await?;
            // Before it has answered, the node could read the byte ahead, and so lose the pidfd.
            match self.receiver.reply().await? {
                Reply::Statuses(_) => self.sender.send_fd(pidfd).await,
                _ => Err(Error::unexpected("a call for the pidfd")),
            }
        };
        self.activity.watch(timeout, passing).await?;
        self.half_close = self.socket().cloned().map(HalfClose);
        Ok(route)
    }

    /// On the node: whether the client has ended the stream itself, and so has waited for its copies.
    pub fn was_ended_by_client(&self) -> bool {
        self.socket().is_some_and(|socket| socket.is_half_closed())
    }
}
