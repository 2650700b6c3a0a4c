//! The RDMA settings that users give, and their parsing.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;
use tensortier_platform::rdma::{MAX_MTU, Port};

/// A bit for each of a side's devices.
pub(crate) type DeviceSet = u16;
pub const MAX_DEVICES: usize = DeviceSet::BITS as usize;

pub(crate) fn set_of(devices: impl Iterator<Item = usize>) -> DeviceSet {
    devices.fold(0, |set, device| set | 1 << device)
}

pub(crate) fn members(set: DeviceSet) -> impl Iterator<Item = usize> + Clone {
    (0..MAX_DEVICES).filter(move |device| set >> device & 1 == 1)
}

const DEVICES_VARIABLE: &str = "TENSORTIER_RDMA_DEVICES";
const MTU_VARIABLE: &str = "TENSORTIER_RDMA_MTU";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error("{0:?} is not an RDMA device such as mlx5_0, mlx5_0:PORT or mlx5_0:PORT:GID_INDEX")]
    Device(String),
    #[error("{0:?} is not an RDMA MTU: 256, 512, 1024, 2048 or 4096")]
    Mtu(String),
    #[error("{setting} may name up to {MAX_DEVICES} devices")]
    TooManyDevices { setting: &'static str },
    /// Names the option or the environment variable that has a wrong value.
    #[error("{setting}: {cause}")]
    InSetting { setting: &'static str, cause: Box<SettingsError> },
}

impl SettingsError {
    fn in_setting(self, setting: &'static str) -> Self {
        Self::InSetting { setting, cause: Box::new(self) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// If this is empty, the devices are chosen by the local address of the TCP stream and by the host's
    /// topology.
    pub devices: Vec<Choice>,
    /// How long the active side spins for a completion before it sleeps.
    pub poll: Duration,
    /// Both ends of a path use the active side's value.
    pub traffic_class: u8,
    /// The most bytes in one packet. A path uses the lowest value of its two sides and their ports.
    pub mtu: u16,
}

impl Default for Settings {
    fn default() -> Self {
        Self { devices: Vec::new(), poll: Duration::ZERO, traffic_class: 0, mtu: MAX_MTU }
    }
}

impl Settings {
    /// The settings of a client or an agent. If `names` is empty, the devices come from
    /// `TENSORTIER_RDMA_DEVICES`. The MTU comes from `TENSORTIER_RDMA_MTU`.
    pub fn for_devices(names: &[String]) -> Result<Self, SettingsError> {
        let listed = std::env::var(DEVICES_VARIABLE).unwrap_or_default();
        let (setting, names): (_, Vec<&str>) = match names {
            [] => (DEVICES_VARIABLE, listed.split_terminator(',').collect()),
            names => ("rdma_devices", names.iter().map(String::as_str).collect()),
        };
        if names.len() > MAX_DEVICES {
            return Err(SettingsError::TooManyDevices { setting });
        }
        let devices: Result<_, SettingsError> = names.into_iter().map(str::parse).collect();
        let devices = devices.map_err(|error| error.in_setting(setting))?;
        Ok(Self { devices, mtu: mtu_from_environment()?, ..Self::default() })
    }
}

/// Parses [`Settings::mtu`].
pub fn parse_mtu(text: &str) -> Result<u16, SettingsError> {
    let is_valid = |bytes: &u16| bytes.is_power_of_two() && (256..=MAX_MTU).contains(bytes);
    text.trim().parse().ok().filter(is_valid).ok_or_else(|| SettingsError::Mtu(text.into()))
}

fn mtu_from_environment() -> Result<u16, SettingsError> {
    match std::env::var(MTU_VARIABLE).unwrap_or_default().as_str() {
        "" => Ok(MAX_MTU),
        text => parse_mtu(text).map_err(|error| error.in_setting(MTU_VARIABLE)),
    }
}

/// A device that the user has named: `DEVICE`, `DEVICE:PORT` or `DEVICE:PORT:GID_INDEX`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Choice {
    pub(super) device: String,
    /// The port and then the GID index, as far as they were given.
    pub(super) numbers: Vec<u8>,
}

impl Choice {
    pub(super) fn covers(&self, port: &Port) -> bool {
        port.device == self.device && [port.number, port.gid_index].starts_with(&self.numbers)
    }
}

impl FromStr for Choice {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let mut parts = text.trim().split(':');
        let device = parts.next().filter(|name| (1..=64).contains(&name.len()));
        let numbers: Option<Vec<u8>> = parts.map(|part| part.parse().ok()).collect();
        match device.zip(numbers).filter(|(_, numbers)| numbers.len() <= 2) {
            Some((device, numbers)) => Ok(Self { device: device.into(), numbers }),
            None => Err(SettingsError::Device(text.into())),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device)?;
        self.numbers.iter().try_for_each(|number| write!(f, ":{number}"))
    }
}
