//! Keeps pages allocated while a client's GPU may still be copying them by DMA. Such a copy can
//! outlast the client's socket, so a closed stream does not prove that it has stopped.

use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{Reply, Request};
use tensortier_platform::exit::ExitWatch;
use tensortier_transport::{Error, Stream, StreamHalves};

/// Whether the client's GPU copies the pages that the node exposes for this request.
pub fn is_used_by(request: &Request<'_>) -> bool {
    match request {
        Request::Put { items, .. } => items.iter().any(|item| item.placement != Placement::Host),
        Request::Get { items, .. } => items.iter().any(|item| item.placement != Placement::Host),
        _ => false,
    }
}

/// Watches for the exit of a client's process. The client registers that before its GPU copies any
/// page.
#[derive(Default)]
pub struct ClientProcess(OnceLock<Arc<ExitWatch>>);

impl ClientProcess {
    /// Serves a [`Request::Process`]: receives the descriptor that signals the process's exit.
    pub async fn register(&self, halves: &mut StreamHalves<'_, '_>) -> Result<(), Error> {
        halves.send(&Reply::Statuses(Vec::new())).await?;
        let watch = ExitWatch::new(halves.receiver.receive_fd().await?)?;
        // All the streams of a client are in one process, so the first descriptor is enough.
        self.0.get_or_init(|| Arc::new(watch));
        Ok(())
    }

    /// Calls `free` for the pages that were exposed on a stream which has ended. If a GPU was copying them and the
    /// client has not ended the stream itself, that waits until its process has exited.
    pub fn free_when_safe(
        &self,
        free: impl FnOnce() + Send + 'static,
        by_dma: bool,
        stream: &Stream,
    ) {
        let may_be_copying = by_dma && !stream.was_ended_by_client();
        let Some(watch) = self.0.get().filter(|_| may_be_copying).cloned() else { return free() };
        // If the task is dropped, as at shutdown, leaking the pages keeps them from other streams.
        let free = ManuallyDrop::new(free);
        tokio::spawn(async move {
            if watch.exited().await.is_ok() {
                ManuallyDrop::into_inner(free)();
            }
        });
    }
}
