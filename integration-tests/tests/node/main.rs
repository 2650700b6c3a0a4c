//! One node, in a process of its own, on every transport.

mod access;
mod admin;
mod agent;
mod bad_input;
mod calls;
mod command;
mod connection_limits;
mod engine_calls;
mod event_stream;
mod fair_share;
mod faults;
mod file_faults;
mod file_modes;
mod file_restart;
mod file_tier;
mod index_budget;
mod leases;
mod memory;
mod metrics;
mod namespaces;
mod network_corruption;
mod object_races;
mod object_tier;
mod rdma;
mod security;
mod serve;
