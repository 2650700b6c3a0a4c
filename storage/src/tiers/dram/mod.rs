//! The files of `dram.path`, in which the DRAM tier outlives its process.
//!
//! `directory` opens and checks them, and `holds` keeps track of the pages that clients may touch. The
//! store itself writes the records of its values. `docs/internals/restart.md` explains the design.

mod directory;
mod error;
#[cfg(any(test, feature = "simulation"))]
mod fake;
mod holds;
mod space;

pub use directory::{Directory, check, mark_panic, spawn_threads};
pub use error::{Error, Problem};
#[cfg(any(test, feature = "simulation"))]
pub use fake::FakeDram;
pub use holds::{Hold, Holds, Use};
pub use space::Space;
