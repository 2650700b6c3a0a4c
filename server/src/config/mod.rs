//! Reads and validates the configuration of a node or a client.
//!
//! A node's settings come from a [`Document`] in TOML or JSON, from [`Variables`] and from flags.
//! `settings` lists every setting, with the function that parses it. `load` applies the three
//! sources to a default [`Config`], and `rules` then checks the settings against each other. Every
//! problem is collected in a [`Checked`], so that the user sees them all at once.
//!
//! A client's options are read by [`ClientConfig`]. Both sides parse each value through [`Input`],
//! so a size, a time or a list is written the same way everywhere.

mod changes;
mod checked;
mod client;
mod document;
mod error;
mod input;
mod load;
mod node;
mod paths;
mod problem;
mod reference;
mod rules;
mod secret;
mod settings;
mod show;
#[cfg(test)]
mod tests;
mod unknown_variables;
pub mod variables;

pub use checked::{CheckOptions, Checked};
pub use client::ClientConfig;
pub use document::{Document, MAX_DOCUMENT_BYTES};
pub use error::InputError;
pub use input::Input;
pub use load::Flag;
pub use node::{Changes, ClusterConfig, Config, LogFormat};
pub use problem::{Problem, Problems};
pub use variables::Variables;
