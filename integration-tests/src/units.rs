//! Units of size and time.

use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const MINUTE: Duration = Duration::from_secs(60);
