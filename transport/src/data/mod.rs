//! Payloads: how the bytes of values move, by one of three routes.
//!
//! Each route is a module that implements [`Payload`]. `routes` lists them, chooses one for a stream,
//! and implements `Payload` for the wire's `Route` by dispatching to them.

mod halves;
mod inline;
mod local_copy;
pub mod mapped;
mod payload;
mod rdma;
mod routes;
mod shared_arena;
mod stage;

pub use halves::{StreamHalves, heartbeat};
pub use payload::{ChecksumDelivery, GetWindow, Payload, PutWindow, Received, RouteContext};
pub(crate) use routes::AvailableRoutes;
pub use stage::Stage;
