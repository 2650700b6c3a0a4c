//! What a call needs for buffers on a GPU, and which of its keys CUDA has failed.

use crate::buffer::Segments;
use crate::peer::Connection;
use crate::{Batch, Client, Status};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use tensortier_common::gpu::Placement;
use tensortier_platform::Piece;
use tensortier_platform::cuda::{self, Allocation, Device, Fence};
use tokio::time::{Instant, timeout_at};

/// A GPU whose memory a call must leave alone, and the status of the keys that have bytes on it.
pub type Unready = (Device, Status, cuda::Error);

impl Client {
    /// Waits for the work that callers' streams had at these fences, and returns the client for the
    /// one call that needed it. That has the rest of the deadline, and fails the keys on any device
    /// whose wait failed.
    pub async fn after(mut self, fences: &[Fence]) -> Self {
        let start = Instant::now();
        for fence in fences {
            let passed = match self.deadline.and_then(|limit| start.checked_add(limit)) {
                Some(until) => timeout_at(until, fence.passed()).await,
                None => Ok(fence.passed().await),
            };
            let (status, error) = match passed {
                Ok(Ok(())) => continue,
                Ok(Err(error)) => (Status::Unavailable, error),
                Err(_) => (
                    Status::Timeout,
                    cuda::Error::new("the caller's deadline passed while its stream was busy"),
                ),
            };
            self.unready.push((fence.device(), status, error));
        }
        self.deadline = self.deadline.map(|limit| limit.saturating_sub(start.elapsed()));
        self
    }

    /// Whether the wait in [`Client::after`] has made the device's memory safe to touch.
    #[doc(hidden)]
    pub fn is_ready(&self, device: Device) -> bool {
        self.unready.iter().all(|(unready, ..)| *unready != device)
    }
}

/// The GPU's side of one put or get.
///
/// A failed copy ends its stream, since half a payload may have gone. The call then goes on with the
/// keys that it concerns withdrawn, which keeps the positions that stamps refer to.
#[derive(Default)]
pub struct DeviceKeys {
    /// The first GPU that any key has bytes on.
    pub device: Option<Device>,
    withdrawn: Mutex<BTreeMap<u32, (Status, cuda::Error)>>,
}

impl DeviceKeys {
    pub fn of<S: Piece>(items: &[Segments<S>], unready: &[Unready]) -> Self {
        let failure = |item: &Segments<S>| {
            let waited = unready
                .iter()
                .find(|(unready, ..)| item.devices().any(|device| device == *unready));
            let waited = waited.map(|(_, status, error)| (*status, error.clone()));
            waited.or_else(|| Some((Status::Unavailable, item.failure.clone()?)))
        };
        let withdrawn = (0..).zip(items).filter_map(|(index, item)| Some((index, failure(item)?)));
        let device = items.iter().find_map(|item| item.device);
        Self { device, withdrawn: Mutex::new(withdrawn.collect()) }
    }

    /// For `keys` values that are yet to be allocated.
    pub fn allocating(device: Option<Device>, keys: usize, unready: &[Unready]) -> Self {
        let failure = unready.iter().find(|(unready, ..)| Some(*unready) == device);
        let each = |(_, status, error): &Unready| {
            (0..keys as u32).map(|index| (index, (*status, error.clone()))).collect()
        };
        Self { device, withdrawn: Mutex::new(failure.map(each).unwrap_or_default()) }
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

    /// `devices` are those that the key has bytes on, and `tier` the node's, if this call may use it.
    pub fn placement(
        &self,
        index: u32,
        mut devices: impl Iterator<Item = Device>,
        tier: Option<&Allocation>,
    ) -> Placement {
        let Some(first) = devices.next() else { return Placement::Host };
        match tier.map(Allocation::device) {
            _ if self.is_withdrawn(index) => Placement::Withdrawn,
            Some(opener) if first == opener && devices.all(|device| device == opener) => {
                Placement::Ipc
            }
            _ => Placement::Device,
        }
    }

    /// Gives the withdrawn keys their statuses. One that an earlier stream has answered keeps that.
    pub fn report<T>(&self, batch: &mut Batch<T>) {
        for (&index, (status, error)) in self.withdrawn.lock().iter().rev() {
            if matches!(batch.results[index as usize], Err(Status::Unavailable | Status::NotFound))
            {
                batch.fail(index as usize, *status, error);
            }
        }
    }
}

impl Connection {
    /// The node's GPU tier, if the device can reach it. On shared memory this also pins the arena.
    pub async fn attach(&self, device: Device) -> Option<Arc<Allocation>> {
        self.link.arena()?.attach(device, self.link.welcome().gpu).await
    }
}
