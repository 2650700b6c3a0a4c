//! A stream's queue pairs, and the state that all streams to one peer share.

use super::backoff::PathBackoff;
use super::fabric::{Fabric, Pinned};
use super::settings::{DeviceSet, members, set_of};
use crate::staging::StagingQuota;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Duration;
use tensortier_platform::rdma::QueuePair;
use tensortier_platform::topology::Place;
use tokio::time::Instant;

/// One end of the path between two devices.
#[derive(Debug)]
pub(crate) struct Path {
    pub queue_pair: QueuePair,
    /// An index into this side's [`Fabric::cards`].
    pub device: usize,
}

impl Path {
    pub fn works(&self) -> bool {
        self.queue_pair.works()
    }
}

/// A stream's working paths, indexed by the passive side's device.
pub(crate) type Paths = Vec<Option<Path>>;

/// A bit for each entry that is set.
pub(crate) fn mask<T>(paths: &[Option<T>]) -> DeviceSet {
    set_of((0..paths.len()).filter(|&at| paths[at].is_some()))
}

/// The RDMA state of one stream, which is empty until the stream first moves a large payload.
///
/// Dropping a transfer destroys its queue pairs, which revokes the peer's access to this side's memory.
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
    pub fn paths(&self, is_so: impl Fn(&PathBackoff, usize) -> bool) -> DeviceSet {
        let backoff = self.backoff.lock();
        set_of((0..self.fabric.cards().len()).filter(|&device| is_so(&backoff, device)))
    }

    /// The devices that a stream, which has paths on those in `had`, should use for memory at this place.
    pub fn devices_for(&self, place: &Place, had: DeviceSet) -> DeviceSet {
        let now = Instant::now();
        let mut usable = self.paths(|backoff, device| backoff.is_worth_trying(device, now));
        if usable == 0 && !self.required {
            return 0;
        } else if usable | had == 0 {
            usable = self.paths(|_, _| true);
        }
        self.fabric.nearest(place, usable | had)
    }

    pub fn is_working(&self) -> bool {
        self.required || self.paths(PathBackoff::is_working) != 0
    }

    pub(crate) fn back_off(&self, device: usize) {
        self.backoff.lock().failed(device, Instant::now());
    }

    /// Backs off from these devices. If no other works, payloads go inline for a while, unless RDMA is
    /// required.
    pub(crate) fn back_off_all(&self, devices: DeviceSet, why: impl std::fmt::Display) {
        members(devices).for_each(|device| self.back_off(device));
        if !self.is_working() {
            self.fabric.note_fallback(format_args!("it has failed on a payload ({why})"));
        }
    }
}

impl Channel {
    /// Whether this side opened the stream, and has set up RDMA on it.
    pub(crate) fn is_passive(&self) -> bool {
        matches!(self.side, Some(Side::Passive(_)))
    }

    /// This side's devices that have a path.
    pub(crate) fn devices(&self) -> DeviceSet {
        set_of(self.paths.iter().flatten().map(|path| path.device))
    }

    /// Whether an offer has failed in a way that its next attempt, on another stream, will avoid.
    pub fn may_resend(&self) -> bool {
        self.may_resend
    }
}
