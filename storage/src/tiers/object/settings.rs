//! The object tier's settings.

use std::time::Duration;

/// What the tier takes of the heap under full load: the parts of uploads and the buffers of downloads.
pub const HEAP_BYTES: u64 = 80 << 20;

/// `docs/configuration.md` describes each field.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectSettings {
    pub endpoints: Vec<String>,
    pub bucket: String,
    pub prefix: String,
    pub region: Option<String>,
    pub virtual_hosted: bool,
    pub instance_credentials: bool,
    pub timeout: Duration,
    pub presence: PresenceSettings,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PresenceSettings {
    pub cache: bool,
    pub cache_only: bool,
    pub max_keys: u32,
    pub ttl: Duration,
}

impl Default for ObjectSettings {
    fn default() -> Self {
        Self {
            endpoints: Vec::new(),
            bucket: String::new(),
            prefix: "tensortier".into(),
            region: None,
            virtual_hosted: false,
            instance_credentials: false,
            timeout: Duration::from_secs(2),
            presence: PresenceSettings::default(),
        }
    }
}

impl Default for PresenceSettings {
    fn default() -> Self {
        Self { cache: true, cache_only: false, max_keys: 1_000_000, ttl: Duration::from_secs(300) }
    }
}
