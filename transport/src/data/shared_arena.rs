//! A client's mapping of a node's arena, which is the shared memory that holds the node's values.

use crate::Error;
use parking_lot::Mutex;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};
use tensortier_common::chunks;
use tensortier_common::gpu::GpuShare;
use tensortier_common::wire::Extent;
use tensortier_platform::cuda::{Device, OpenedTier, pin_in_background};
use tensortier_platform::exit::own_pidfd;
use tensortier_platform::fork::PerProcess;
use tensortier_platform::{Access, ClaimError, SharedMapping, SharedPages, SharedView};

/// Filling the page tables holds a lock of the whole process, so it is done in pieces of this size.
const POPULATE_BYTES: usize = 32 << 20;

/// A node's arena, as a client on its host sees it.
///
/// The client touches the arena only through a *claim* on the extents that the node has named.
/// Claims keep two calls of this process from racing on the same bytes, even if the node names them
/// twice. `attaching` is locked before `attached`.
#[derive(Debug)]
pub struct SharedArena {
    incarnation: u128,
    mapping: Arc<SharedMapping>,
    /// The devices that have used it, each with the node's GPU tier if it could open that.
    attached: Mutex<Vec<(Device, Option<Arc<OpenedTier>>)>>,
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

    /// At a device's first call, starts to pin the arena and opens the node's GPU tier. Returns that
    /// tier, if the device can use it. Both steps only add speed. If dropped, they finish in the
    /// background.
    pub async fn attach(
        self: &Arc<Self>,
        device: Device,
        pools: &[Option<GpuShare>],
    ) -> Option<Arc<OpenedTier>> {
        // Without a pidfd, no GPU copies the node's pages: see `Stream::route_for_gpu`.
        own_pidfd().ok()?;
        if let Some(known) = self.tier_for(device) {
            return known;
        }
        let (arena, pools) = (self.clone(), pools.to_vec());
        let attach = move || {
            let _alone = arena.attaching.lock();
            arena.tier_for(device).unwrap_or_else(|| {
                if arena.attached.lock().is_empty() {
                    let weak = Arc::downgrade(&arena.mapping);
                    pin_in_background(
                        move || weak.upgrade().map_or(Ok(false), |it| it.pin_more(device)),
                        |error| tracing::warn!("the arena is not pinned, so copies to and from the GPU are slower: {error}"),
                    );
                }
                let warn = |error| tracing::warn!("the GPU tier is reached through DRAM: {error}");
                let opened = OpenedTier::open(device, &pools, warn).map(Arc::new);
                arena.attached.lock().push((device, opened.clone()));
                opened
            })
        };
        crate::background().spawn_blocking(attach).await.ok()?
    }

    fn tier_for(&self, device: Device) -> Option<Option<Arc<OpenedTier>>> {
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
        tier: Option<&'a OpenedTier>,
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
