//! A node's GPU tier, as one device of a client on its host has opened it.

use super::memory::Allocation;
use crate::cuda_driver::{Device, Error};
use tensortier_common::gpu::{GpuShare, Locality, MAX_GPU_POOLS};

#[derive(Debug)]
pub struct OpenedTier {
    device: Device,
    /// `None` for a pool that the device cannot reach.
    pools: Vec<Option<Allocation>>,
    nearest: u8,
}

impl OpenedTier {
    /// Opens each pool that it can, and tells `report` why it cannot open any other. It returns `None` if
    /// none has opened.
    pub fn open(
        device: Device,
        shares: &[Option<GpuShare>],
        report: impl Fn(Error),
    ) -> Option<Self> {
        let shares = &shares[..shares.len().min(MAX_GPU_POOLS)];
        let import = |share: &Option<GpuShare>| {
            Allocation::import(device, &share.as_ref()?.handle, share.as_ref()?.bytes)
                .map_err(&report)
                .ok()
        };
        let pools: Vec<_> = shares.iter().map(import).collect();
        let opened: Vec<_> = (0..pools.len()).filter(|&number| pools[number].is_some()).collect();
        let is_own =
            |&&number: &&usize| shares[number].is_some_and(|it| it.device == device.pci_address());
        // Devices without a pool of their own spread over the others.
        let other = || opened.get(usize::from(device.ordinal()) % opened.len().max(1));
        let nearest = *opened.iter().find(is_own).or_else(other)? as u8;
        Some(Self { device, pools, nearest })
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// What the node must know of a call that uses this.
    pub fn locality(&self) -> Locality {
        let unopened = self.pools.iter().enumerate().filter(|(_, pool)| pool.is_none());
        Locality {
            numa_node: self.device.place().numa_node,
            gpu_pool: self.nearest,
            unopened_pools: unopened.map(|(number, _)| 1 << number).sum(),
        }
    }

    /// The address of a range of a pool, if that is open and has the range.
    pub(crate) fn locate(&self, pool: usize, offset: u64, len: u64) -> Option<u64> {
        self.pools.get(pool)?.as_ref()?.locate_import(offset, len)
    }
}
