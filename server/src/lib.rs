//! The tensortier node and the `tensortier` command.

mod admin;
mod cli;
mod config;
mod node;
mod server;
mod text;

pub use cli::main;
