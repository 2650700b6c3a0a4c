//! The `tensortier` command.
//!
//! `command` parses the command line, and calls the module of the subcommand. The subcommands share
//! `connect` to reach a node, `flags` to parse values, and `output` and `progress` to print.
//!
//! The doc comments on the types that derive a `clap` trait are the text of `--help`.

mod bench;
mod command;
mod config;
mod connect;
mod doctor;
mod events;
mod files;
mod flags;
mod namespace;
mod operate;
mod output;
mod panics;
mod progress;
mod replay;
mod serve;
mod status;
mod token;

pub use command::main;
