//! Values that are read in place, in the shared memory of a node on this host.

use std::ops::Deref;
use std::sync::Arc;
use tensortier_common::Layout;
use tensortier_platform::SharedView;
use tensortier_platform::fork::Process;
use tensortier_transport::mapped::SharedArena;
use tokio::sync::mpsc::UnboundedSender;

/// A value's bytes, read-only. They stay as they are while this lives, whatever happens to the
/// key, the client or the node.
#[derive(Debug)]
pub struct View {
    pub(crate) bytes: Bytes,
    pub(crate) layout: Layout,
}

#[derive(Debug)]
pub(crate) enum Bytes {
    InPlace(ViewHandle),
    Copied(Vec<u8>),
}

/// Pages that the node keeps unchanged until this is dropped, which sends it the view's id.
#[derive(Debug)]
pub(crate) struct ViewHandle {
    pub id: u64,
    /// `None` only during the drop.
    pub pages: Option<SharedView>,
    /// Keeps the arena mapped. Later clients in this process then share the mapping, and with it
    /// the record of which pages are being read, so none of them can write to these.
    pub _arena: Arc<SharedArena>,
    /// Takes the id to the control stream. It also keeps that stream open, whose end would free the
    /// pages. `None` only during the drop.
    pub returns: Option<UnboundedSender<u64>>,
    pub process: Process,
}

impl Drop for ViewHandle {
    fn drop(&mut self) {
        // The pages are released first, since the node may give them to a put once it has the id.
        self.pages = None;
        match self.returns.take() {
            Some(returns) if self.process.is_current() => drop(returns.send(self.id)),
            // In a forked child the channel's other end, and the view itself, are the parent's.
            inherited => std::mem::forget(inherited),
        }
    }
}

impl View {
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Whether these are the node's own pages, and not a copy.
    pub fn is_in_place(&self) -> bool {
        matches!(self.bytes, Bytes::InPlace(_))
    }
}

impl Deref for View {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.bytes {
            Bytes::InPlace(handle) => handle
                .pages
                .as_ref()
                .and_then(SharedView::bytes)
                .expect("a forked child has no views"),
            Bytes::Copied(bytes) => bytes,
        }
    }
}
