//! The list of payload routes.
//!
//! To add a route, give it a variant of [`Route`] and a module that implements [`Payload`]. Then add
//! it to `dispatch!`, and to [`crate::Pool::route`] so that clients choose it.

use super::inline::Inline;
use super::mapped::Mapped;
use super::payload::{ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext};
use super::rdma::Rdma;
use super::striped::Striped;
use crate::Error;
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
            Route::Striped => Striped.$($call)+,
        }
    };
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
