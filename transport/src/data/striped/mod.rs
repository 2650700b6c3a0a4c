//! The striped route: a payload goes over the stream's stripes, and its frames on the stream.
//!
//! `route` has the order of the frames, `deal` divides a payload among the stripes, and `flows` moves the
//! bytes.

mod deal;
mod flows;
mod route;

pub(super) use route::Striped;
