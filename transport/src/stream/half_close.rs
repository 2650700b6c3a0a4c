//! How a client proves that its GPU has stopped copying the node's pages.
//!
//! A closed socket is no proof, since the kernel may close a killed process's sockets before the
//! driver has ended its copies. A living client therefore shuts down only its sending half, which a
//! dying process never does. In every other case, the node waits on a pidfd until the process has
//! exited.

use crate::background;
use std::net::Shutdown;
use std::sync::Arc;
use tensortier_platform::Socket;

/// When dropped, shuts down the socket's sending half, and keeps the other half open until the node
/// has closed its end.
#[derive(Debug)]
pub(crate) struct HalfClose(pub Arc<Socket>);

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
