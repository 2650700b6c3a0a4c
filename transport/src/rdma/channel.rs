//! A stream's queue pairs, and the state that all streams to one peer share.

use super::backoff::PathBackoff;
use super::fabric::{Fabric, Pinned};
use crate::staging::StagingQuota;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;
use tensortier_platform::rdma::QueuePair;
use tokio::time::Instant;

/// One end of the path between two devices.
#[derive(Debug)]
pub(crate) struct Path {
    pub queue_pair: QueuePair,
    /// An index into this side's [`Fabric::devices`].
    pub device: usize,
}

/// A stream's working paths, indexed by the passive side's device.
pub(crate) type Paths = Vec<Option<Path>>;

/// A bit for each entry that is set.
pub(crate) fn mask<T>(paths: &[Option<T>]) -> u8 {
    paths.iter().rev().fold(0, |mask, path| mask << 1 | u8::from(path.is_some()))
}

/// The RDMA state of one stream, which is empty until the stream first moves a large payload.
///
/// A transfer takes the queue pairs out, and puts them back when it completes. Dropping a transfer
/// therefore destroys them, which revokes the peer's access to this side's memory.
#[derive(Debug, Default)]
pub struct Channel {
    pub(crate) paths: Paths,
    pub(crate) side: Option<Side>,
    /// On the active side, memory that stays in use even if it is deregistered.
    pub(crate) held: Vec<Arc<Pinned>>,
    pub(crate) may_resend: bool,
}

#[derive(Debug, Clone)]
pub(crate) enum Side {
    Passive(Arc<RdmaPeer>),
    Active(Arc<Fabric>),
}

/// What the passive side's streams to one peer share.
#[derive(Debug)]
pub(crate) struct RdmaPeer {
    pub(crate) fabric: Arc<Fabric>,
    pub(crate) quota: StagingQuota,
    pub(crate) timeout: Duration,
    /// The user has asked for RDMA, so payloads never fall back to the inline route.
    pub(crate) required: bool,
    pub(crate) backoff: Mutex<PathBackoff>,
}

impl RdmaPeer {
    /// A bit for each device for which `is_so` holds.
    pub fn paths(&self, is_so: impl Fn(&PathBackoff, usize) -> bool) -> u8 {
        let backoff = self.backoff.lock();
        let devices = 0..self.fabric.devices().len();
        devices.filter(|&device| is_so(&backoff, device)).map(|device| 1 << device).sum()
    }

    pub fn is_working(&self) -> bool {
        self.required || self.paths(PathBackoff::is_working) != 0
    }

    pub(crate) fn back_off(&self, device: usize) {
        self.backoff.lock().failed(device, Instant::now());
    }

    /// Backs off from every device, so that payloads go inline for a while, unless RDMA is
    /// required.
    pub(crate) fn back_off_all(&self, why: impl std::fmt::Display) {
        (0..self.fabric.devices().len()).for_each(|device| self.back_off(device));
        if !self.required {
            self.fabric.note_fallback(format_args!("it has failed on a payload ({why})"));
        }
    }
}

impl Channel {
    /// Whether this side opened the stream, and has set up RDMA on it.
    pub(crate) fn is_passive(&self) -> bool {
        matches!(self.side, Some(Side::Passive(_)))
    }

    pub(crate) fn has_paths(&self) -> bool {
        mask(&self.paths) != 0
    }

    /// Whether an offer has failed in a way that its next attempt, on another stream, will avoid.
    pub fn may_resend(&self) -> bool {
        self.may_resend
    }
}
