//! One node, in a process of its own, on every transport.

mod bad_input;
mod calls;
mod command;
mod faults;
mod memory;
mod security;
mod serve;
