//! The `weights` subcommand, which moves the versions of a model from and to safetensors files.
//!
//! `command` has the flags and the reports. For `push`, `checkpoint` finds the files, and `header` reads
//! what each has. `push` and `pull` move the bytes in the steps that `blocks` cuts.

mod blocks;
mod checkpoint;
mod command;
mod dtypes;
mod header;
mod pull;
mod push;

pub use command::{Command, run};
