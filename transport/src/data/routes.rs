//! The list of payload routes, and the choice among them.
//!
//! To add a route, give it a variant of [`Route`] and a module that implements [`Payload`]. Then add
//! it to `dispatch!`, and to [`AvailableRoutes`] so that clients choose it.

use super::inline::Inline;
use super::mapped::Mapped;
use super::payload::{ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext};
use super::rdma::Rdma;
use super::shared_arena::SharedArena;
use crate::rdma::RdmaPeer;
use crate::{Error, Stream};
use std::sync::Arc;
use tensortier_common::wire::{Reply, Route};
use tensortier_platform::pages::Block;
use tensortier_platform::{Segment, SegmentMut};

/// Calls a method on a route's implementation. Unlike a trait object, a `match` boxes no future.
macro_rules! dispatch {
    ($route:expr, $($call:tt)+) => {
        match $route {
            Route::Inline => Inline.$($call)+,
            Route::Mapped => Mapped.$($call)+,
            Route::Rdma => Rdma.$($call)+,
        }
    };
}

/// The routes that a link has set up, beside the inline route that always works.
#[derive(Default)]
pub(crate) struct AvailableRoutes {
    pub arena: Option<Arc<SharedArena>>,
    pub rdma: Option<Arc<RdmaPeer>>,
}

impl AvailableRoutes {
    /// Chooses the fastest route for a large payload, and prepares the stream for it.
    pub async fn choose(&self, stream: &mut Stream) -> Result<Route, Error> {
        Ok(match &self.rdma {
            Some(peer) if peer.prepare(stream).await? => Route::Rdma,
            _ if self.arena.is_some() => Route::Mapped,
            _ => Route::Inline,
        })
    }
}

impl Payload for Route {
    fn needs_grant(self) -> bool {
        dispatch!(self, needs_grant())
    }

    fn shares_pages(self) -> bool {
        dispatch!(self, shares_pages())
    }

    async fn send_get(
        self,
        context: &mut RouteContext<'_, '_>,
        reply: &Reply,
        blocks: &[Block],
    ) -> Result<(), Error> {
        dispatch!(self, send_get(context, reply, blocks).await)
    }

    async fn receive_get(
        self,
        context: &mut RouteContext<'_, '_>,
        window: GetWindow<'_, '_>,
    ) -> Result<Received, Error> {
        dispatch!(self, receive_get(context, window).await)
    }

    async fn send_put(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
        checksums: ChecksumDelivery,
    ) -> Result<(), Error> {
        dispatch!(self, send_put(context, from, lens, checksums).await)
    }

    async fn receive_put(
        self,
        context: &mut RouteContext<'_, '_>,
        window: PutWindow<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        dispatch!(self, receive_put(context, window).await)
    }

    async fn send_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        from: &[Segment<'_>],
        lens: &[usize],
    ) -> Result<(), Error> {
        dispatch!(self, send_direct(context, from, lens).await)
    }

    async fn receive_direct(
        self,
        context: &mut RouteContext<'_, '_>,
        to: Vec<SegmentMut<'_>>,
        lens: &[usize],
    ) -> Result<(), Error> {
        dispatch!(self, receive_direct(context, to, lens).await)
    }
}
