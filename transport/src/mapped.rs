//! Payloads on shared memory: the node names extents of its arena, and the client copies.

use crate::{Error, Receiver, Sender};
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use tensortier_common::chunks;
use tensortier_common::gpu::GpuShare;
use tensortier_common::wire::{Extent, Reply};
use tensortier_platform::cuda::{Allocation, Device};
use tensortier_platform::exit::own_pidfd;
use tensortier_platform::fork::PerProcess;
use tensortier_platform::{Access, ClaimError, SharedMapping, SharedPages, SharedView};

const EXTENTS_PER_FRAME: usize = 16_384;
/// Populating holds a lock of the whole process, so it goes in pieces.
const POPULATE_BYTES: usize = 32 << 20;

/// A node's arena, as a client on its host sees it.
#[derive(Debug)]
pub struct SharedArena {
    incarnation: u128,
    mapping: Arc<SharedMapping>,
    /// The devices that have used it, each with the node's GPU tier if it could open that.
    attached: Mutex<Vec<(Device, Option<Arc<Allocation>>)>>,
    attaching: Mutex<()>,
}

static ARENAS: PerProcess<Mutex<Vec<Weak<SharedArena>>>> = PerProcess::new(Mutex::default);

impl SharedArena {
    /// Clients in one process share a mapping, and with it the page tables and the claims.
    pub(crate) fn map(incarnation: u128, fd: BorrowedFd<'_>) -> Result<Arc<Self>, Error> {
        let mut arenas = ARENAS.get().lock();
        arenas.retain(|arena| arena.strong_count() > 0);
        if let Some(mapped) =
            arenas.iter().filter_map(Weak::upgrade).find(|arena| arena.incarnation == incarnation)
        {
            return Ok(mapped);
        }
        let arena = Arc::new(Self {
            incarnation,
            mapping: SharedMapping::new(fd)?,
            attached: Mutex::default(),
            attaching: Mutex::default(),
        });
        let weak = Arc::downgrade(&arena);
        let size = arena.mapping.size();
        arenas.push(weak.clone());
        crate::background().spawn_blocking(move || {
            chunks(size, NonZeroUsize::new(POPULATE_BYTES)?)
                .try_for_each(|range| weak.upgrade()?.mapping.populate(range).ok())
        });
        Ok(arena)
    }

    /// Pins the arena and opens the node's GPU tier, at a device's first call. Both only add speed.
    pub async fn attach(
        self: &Arc<Self>,
        device: Device,
        tier: Option<GpuShare>,
    ) -> Option<Arc<Allocation>> {
        // Without a pidfd, no GPU copies the node's pages: see `Stream::route_for_gpu`.
        own_pidfd().ok()?;
        if let Some(known) = self.tier_for(device) {
            return known;
        }
        let arena = self.clone();
        let attach = move || {
            let _alone = arena.attaching.lock();
            arena.tier_for(device).unwrap_or_else(|| {
                if let Err(error) = arena.mapping.pin(device) {
                    tracing::warn!(
                        "the arena is not pinned, so copies to and from the GPU are slower: {error}"
                    );
                }
                let opened = tier
                    .map(|tier| Allocation::import(device, &tier.handle, tier.bytes))
                    .transpose();
                let opened = opened.inspect_err(|error| {
                    tracing::warn!("the GPU tier is reached through DRAM: {error}")
                });
                arena
                    .attached
                    .lock()
                    .push_mut((device, opened.ok().flatten().map(Arc::new)))
                    .1
                    .clone()
            })
        };
        crate::background().spawn_blocking(attach).await.ok()?
    }

    fn tier_for(&self, device: Device) -> Option<Option<Arc<Allocation>>> {
        self.attached
            .lock()
            .iter()
            .find(|(known, _)| *known == device)
            .map(|(_, tier)| tier.clone())
    }

    /// Fails if an extent is neither in the arena nor in `tier`, or if its use would race with another
    /// in this process. Drop the result before telling the node that the extents have been copied.
    pub fn claim<'a>(
        &'a self,
        extents: &[Extent],
        tier: Option<&'a Allocation>,
        access: Access,
    ) -> Result<SharedPages<'a>, Error> {
        self.mapping.claim(extents, tier, access).map_err(wrong_extents)
    }

    /// Fails as [`SharedArena::claim`] does. Drop the result before returning the view to the node.
    pub fn view(&self, extent: Extent) -> Result<SharedView, Error> {
        self.mapping.view(extent).map_err(wrong_extents)
    }
}

fn wrong_extents(error: ClaimError) -> Error {
    Error::unexpected(match error {
        ClaimError::OutOfBounds => "extents in the arena",
        _ => "extents that nothing else uses",
    })
}

pub fn queue_extents(sender: &mut Sender, extents: impl Iterator<Item = Extent>) {
    let mut extents = extents.peekable();
    while extents.peek().is_some() {
        sender.queue(&Reply::Extents(extents.by_ref().take(EXTENTS_PER_FRAME).collect()));
    }
}

/// Reads the extents of a window of `bytes` bytes.
pub async fn receive_extents(
    receiver: &mut Receiver,
    mut bytes: u64,
) -> Result<Vec<Extent>, Error> {
    let mut all = Vec::new();
    while bytes > 0 {
        let Reply::Extents(extents) = receiver.reply().await? else {
            return Err(Error::unexpected("extents"));
        };
        for extent in &extents {
            let rest = bytes.checked_sub(extent.len).filter(|_| extent.len > 0);
            bytes = rest.ok_or_else(|| Error::unexpected("extents that add up to the values"))?;
        }
        all.extend(extents);
    }
    Ok(all)
}
