use crate::Layout;
use std::ops::Deref;
use std::sync::Arc;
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
    Lent(ViewHandle),
    Copied(Vec<u8>),
}

/// Pages that the node keeps until this is dropped.
#[derive(Debug)]
pub(crate) struct ViewHandle {
    pub id: u64,
    /// `None` only during the drop.
    pub pages: Option<SharedView>,
    /// Keeps later clients on the same mapping, where they see this view's claim.
    pub _arena: Arc<SharedArena>,
    /// Also keeps the connection open, whose end would free the pages.
    pub returns: Option<UnboundedSender<u64>>,
    pub process: Process,
}

impl Drop for ViewHandle {
    fn drop(&mut self) {
        // The node may give the pages to a put as soon as it has the view back.
        self.pages = None;
        match self.returns.take() {
            Some(returns) if self.process.is_current() => drop(returns.send(self.id)),
            // The channel's other end stayed in the parent.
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
        matches!(self.bytes, Bytes::Lent(_))
    }
}

impl Deref for View {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.bytes {
            Bytes::Lent(loan) => loan
                .pages
                .as_ref()
                .and_then(SharedView::bytes)
                .expect("a forked child has no views"),
            Bytes::Copied(bytes) => bytes,
        }
    }
}
