//! The tensortier node and the `tensortier` command.

mod admin;
mod cli;
mod cluster;
mod config;
mod descriptors;
mod kept;
mod logging;
mod metrics;
mod node;
mod server;
mod text;

pub use cli::main;
pub use config::{ClientConfig, Input, Problem, Variables};
