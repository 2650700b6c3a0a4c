//! The bounds on an agent's arguments.

pub const MAX_NAME_BYTES: usize = 255;
/// In each list of one transfer.
pub const MAX_RANGES: usize = 1 << 20;
pub const MAX_NOTIFICATION_BYTES: usize = 64 << 10;
/// That one agent has loaded.
pub const MAX_REMOTES: usize = 4096;
