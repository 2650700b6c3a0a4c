//! What a call needs for buffers on a GPU, and which of its keys CUDA has failed.

use crate::batch::Batch;
use crate::buffer::Segments;
use crate::peer::Connection;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::Status;
use tensortier_common::gpu::Placement;
use tensortier_platform::Piece;
use tensortier_platform::cuda::{self, Device, OpenedTier};

/// A GPU whose earlier work did not end in time, or failed. A call must leave its memory alone.
#[derive(Clone)]
pub struct FailedWait {
    pub device: Device,
    /// The status of the keys that have bytes on this GPU.
    pub status: Status,
    pub error: cuda::Error,
}

impl FailedWait {
    fn failure(&self) -> (Status, cuda::Error) {
        (self.status, self.error.clone())
    }
}

/// The GPU's side of one put or get. All the parts of the call share it.
///
/// A key is *withdrawn* once CUDA has failed for it. A failed copy closes the stream to the node,
/// since half a payload may have gone, and the call goes on with another. Withdrawn keys stay in
/// its requests, without payload, so that the other keys keep the positions that request ids refer
/// to.
#[derive(Default)]
pub struct DeviceKeys {
    /// The first GPU that any key has bytes on.
    pub device: Option<Device>,
    /// By the key's index in the batch.
    withdrawn: Mutex<BTreeMap<u32, (Status, cuda::Error)>>,
}

impl DeviceKeys {
    /// For values or buffers that the caller has supplied.
    pub fn of<S: Piece>(items: &[Segments<S>], failed_waits: &[FailedWait]) -> Self {
        let failure = |item: &Segments<S>| {
            let is_on = |wait: &&FailedWait| item.devices().any(|device| device == wait.device);
            match failed_waits.iter().find(is_on) {
                Some(wait) => Some(wait.failure()),
                None => Some((Status::Unavailable, item.failure.clone()?)),
            }
        };
        let withdrawn = (0..).zip(items).filter_map(|(index, item)| Some((index, failure(item)?)));
        let device = items.iter().find_map(|item| item.device);
        Self { device, withdrawn: Mutex::new(withdrawn.collect()) }
    }

    /// For a get of `keys` values that it will allocate on `device`, or else on the host.
    pub fn allocating(device: Option<Device>, keys: usize, failed_waits: &[FailedWait]) -> Self {
        let withdrawn = match failed_waits.iter().find(|wait| Some(wait.device) == device) {
            Some(wait) => (0..keys as u32).map(|index| (index, wait.failure())).collect(),
            None => BTreeMap::new(),
        };
        Self { device, withdrawn: Mutex::new(withdrawn) }
    }

    pub fn withdraw(&self, index: u32, error: &cuda::Error) {
        self.withdrawn.lock().insert(index, (Status::Unavailable, error.clone()));
    }

    pub fn is_withdrawn(&self, index: u32) -> bool {
        self.device.is_some() && self.withdrawn.lock().contains_key(&index)
    }

    pub fn count_withdrawn(&self) -> usize {
        self.withdrawn.lock().len()
    }

    /// What to tell the node about where a key's bytes are. `devices` are the GPUs that the key has
    /// bytes on, and `gpu_tier` is the node's, if this call may use it.
    pub fn placement(
        &self,
        index: u32,
        mut devices: impl Iterator<Item = Device>,
        gpu_tier: Option<&OpenedTier>,
    ) -> Placement {
        let Some(first) = devices.next() else { return Placement::Host };
        match gpu_tier.map(OpenedTier::device) {
            _ if self.is_withdrawn(index) => Placement::Withdrawn,
            // Only the GPU that has opened the tier can copy to and from it directly.
            Some(opener) if first == opener && devices.all(|device| device == opener) => {
                Placement::Ipc
            }
            _ => Placement::Device,
        }
    }

    /// Fails the withdrawn keys with CUDA's errors. A key that was answered before it was withdrawn
    /// keeps its answer.
    pub fn fail_withdrawn<T>(&self, batch: &mut Batch<T>) {
        // In reverse, so that the batch ends up with the cause of its first failure.
        for (&index, (status, error)) in self.withdrawn.lock().iter().rev() {
            if matches!(batch.results[index as usize], Err(Status::Unavailable | Status::NotFound))
            {
                batch.fail(index as usize, *status, error.clone());
            }
        }
    }
}

impl Connection {
    /// Prepares a GPU for copies to and from a node on this host: it page-locks the node's arena
    /// for CUDA, and returns the node's GPU tier if this GPU can open that.
    pub async fn attach(&self, device: Device) -> Option<Arc<OpenedTier>> {
        self.link.arena()?.attach(device, self.link.gpu_pools()).await
    }
}
