//! The backend of a build with the `rdma` feature.

mod device;
mod kernel;
mod library;
mod queue_pair;
mod sys;
mod work;

pub use device::{Device, Region, ports};
pub use queue_pair::{QueuePair, Work};
