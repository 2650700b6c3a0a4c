//! Node processes on a real etcd.

mod access;
mod cache_placement;
mod cache_removals;
mod calls;
mod compose;
mod disks;
mod dns;
mod etcd;
mod event_stream;
mod faults;
mod leases;
mod membership;
mod operators;
mod quotas;
mod recovery;
mod repair;
mod restarts;
mod seeds;
mod tenants;
mod upgrade;
