use super::{Answers, Buffers, Exchange, Fault, Operation, Outgoing, check_count};
use crate::device::DeviceKeys;
use crate::view::ViewHandle;
use crate::{Allocator, Layout, Status};
use tensortier_common::gpu::GPU_OFFSET;
use tensortier_common::wire::{Extent, Found, GetItem, Reply, Request, Route};
use tensortier_platform::cuda::Failures;
use tensortier_platform::fork::Process;
use tensortier_platform::{Access, SegmentMut, SharedView, checksum};
use tensortier_transport::{Activity, Error, Sender, Transfer, mapped};

/// Where a get leaves its values.
pub enum Target<'a, 'b> {
    Buffers(&'a mut [crate::Buffer<'b>]),
    Allocated,
    /// In place where the node agrees, else allocated.
    Views,
}

impl<'b> Target<'_, 'b> {
    pub fn reborrow(&mut self) -> Target<'_, 'b> {
        match self {
            Self::Buffers(buffers) => Target::Buffers(buffers),
            Self::Allocated => Target::Allocated,
            Self::Views => Target::Views,
        }
    }
}

pub enum Got<M> {
    InBuffer,
    Allocated(M, Layout),
    InPlace(ViewHandle, Layout),
}

pub struct Get<'a, 'b, A> {
    pub keys: &'a [&'a [u8]],
    /// `None` if the values are allocated or viewed.
    pub buffers: Option<Buffers<'a, 'b>>,
    pub wants_views: bool,
    pub allocator: &'a A,
    pub verify: bool,
    pub on_gpu: DeviceKeys,
}

/// What the transfer of one window has produced.
struct Received {
    /// Of the copied values, if they are to be verified. One that passed no CPU has none.
    checksums: Vec<Option<u32>>,
    views: Vec<SharedView>,
}

impl<A: Allocator> Get<'_, '_, A> {
    fn check(&self, index: u32, found: &Found, route: Route) -> Result<(), Error> {
        let may_lend = self.wants_views && route == Route::Mapped && found.len > 0;
        let fits = self.size(index as usize).is_none_or(|len| len == found.len);
        if fits && (may_lend || found.view_id.is_none()) {
            Ok(())
        } else {
            Err(Error::unexpected("the value that was asked for"))
        }
    }

    fn items(&self, request: &Outgoing<'_>) -> Vec<GetItem<'_>> {
        let buffers = self.buffers.as_ref().map(Buffers::lock);
        request.pick(|index| {
            let buffer = buffers.as_ref().map(|buffers| &buffers[index]);
            let on_gpu = &self.on_gpu;
            GetItem {
                key: self.keys[index],
                len: self.size(index),
                layout: buffer.map(|buffer| buffer.layout.clone()).unwrap_or_default(),
                placement: match buffer {
                    Some(buffer) => on_gpu.placement(index as u32, buffer.devices(), request.tier),
                    None => on_gpu.placement(index as u32, on_gpu.device.into_iter(), request.tier),
                },
            }
        })
    }

    fn allocate(&self, copied: &[(u32, &Found)]) -> Result<Vec<A::Memory>, Fault> {
        if copied.is_empty() || self.buffers.is_some() {
            return Ok(Vec::new());
        }
        let values: Vec<_> =
            copied.iter().map(|(_, found)| (found.len as usize, &found.layout)).collect();
        let total =
            || copied.iter().fold(0, |total: u64, (_, found)| total.saturating_add(found.len));
        self.allocator
            .allocate(&values)
            .ok_or_else(|| Fault::Call(crate::Error::OutOfMemory(total())))
    }

    /// Waits until memory that has just been allocated on a GPU may be filled.
    async fn await_allocation(
        &self,
        copied: &[(u32, &Found)],
        activity: &Activity,
    ) -> Result<(), Error> {
        let Some(fence) = (!copied.is_empty()).then(|| self.allocator.fence()).flatten() else {
            return Ok(());
        };
        activity.exempt(fence.passed()).await.map_err(|error| {
            copied.iter().for_each(|(index, _)| self.on_gpu.withdraw(*index, &error));
            Failures::default().into()
        })
    }

    /// Withdraws the keys that a CUDA error concerns.
    fn blame(&self, copied: &[(u32, &Found)], memory: &mut [A::Memory], error: &Error) {
        let Error::Device(failures) = error else { return };
        let buffers = self.buffers.as_ref().map(Buffers::lock);
        for (at, &(index, _)) in copied.iter().enumerate() {
            let concerned = match &buffers {
                Some(buffers) => {
                    let segments = buffers[index as usize].segments.iter();
                    failures.concerning(segments.map(SegmentMut::as_segment))
                }
                None => failures.concerning([A::segment(&mut memory[at])]),
            };
            concerned.inspect(|error| self.on_gpu.withdraw(index, error));
        }
    }

    async fn transfer(
        &self,
        hits: &[(u32, &Found)],
        to: &mut [SegmentMut<'_>],
        exchange: &mut Exchange<'_, '_>,
    ) -> Result<Received, Error> {
        let copied = hits.iter().filter(|(_, found)| found.view_id.is_none());
        let lens: Vec<usize> = copied.map(|(_, found)| found.len as usize).collect();
        let chunk_bytes = exchange.halves.chunk_bytes;
        let total = hits.iter().fold(0, |total: u64, (_, found)| total.saturating_add(found.len));
        let route = exchange.route.for_window(total);
        let halves = &mut exchange.halves;
        if route != Route::Mapped || hits.is_empty() {
            let summed = if self.verify { &lens[..] } else { &[] };
            let checksums = match route {
                Route::Rdma => exchange.rdma.offer_target(to, &lens, self.verify, halves).await?,
                _ => halves.receive_inline(to, summed).await?.into_iter().map(Some).collect(),
            };
            return Ok(Received { checksums, views: Vec::new() });
        }
        let Placed { of_copies, extents, on_gpu } =
            split_off_loans(hits, mapped::receive_extents(exchange.halves.receiver, total).await?)?;
        let arena = exchange.arena();
        let views = extents.into_iter().map(|it| arena.view(it)).collect::<Result<_, _>>()?;
        let pages = arena.claim(&of_copies, exchange.tier, Access::Read)?;
        let from = pages.segments();
        let transfer = Transfer { from, to, lens: &lens, chunk_bytes, checksum: self.verify };
        let checksums = transfer.run(exchange.halves.activity).await?;
        drop(pages);
        exchange.acknowledge(Vec::new()).await?;
        let checksums = checksums
            .into_iter()
            .zip(on_gpu)
            .map(|(sum, on_gpu)| (!on_gpu).then_some(sum))
            .collect();
        Ok(Received { checksums, views })
    }
}

/// Where the values of a mapped window are.
struct Placed {
    of_copies: Vec<Extent>,
    /// The single extent of each lent value.
    extents: Vec<Extent>,
    /// For each copied value, whether it is in the GPU tier.
    on_gpu: Vec<bool>,
}

fn split_off_loans(hits: &[(u32, &Found)], extents: Vec<Extent>) -> Result<Placed, Error> {
    let mut copied = Vec::with_capacity(extents.len());
    let mut lent = Vec::new();
    let mut extents = extents.into_iter().peekable();
    let mut on_gpu = Vec::with_capacity(hits.len());
    for (_, found) in hits {
        let mut left = found.len;
        if found.view_id.is_none() {
            on_gpu.push(left > 0 && extents.peek().is_some_and(|it| it.offset >= GPU_OFFSET));
        }
        while left > 0 {
            let fitting = |extent: &Extent| {
                extent.len == left || (extent.len < left && found.view_id.is_none())
            };
            let extent = extents
                .next()
                .filter(fitting)
                .ok_or_else(|| Error::unexpected("the extents of each value"))?;
            left -= extent.len;
            if found.view_id.is_some() { &mut lent } else { &mut copied }.push(extent);
        }
    }
    Ok(Placed { of_copies: copied, extents: lent, on_gpu })
}

impl<A: Allocator> Operation for Get<'_, '_, A> {
    type Output = Got<A::Memory>;
    const MOVES_PAYLOAD: bool = true;

    fn keys(&self) -> &[&[u8]] {
        self.keys
    }

    fn on_gpu(&self) -> Option<&DeviceKeys> {
        Some(&self.on_gpu)
    }

    fn size(&self, index: usize) -> Option<u64> {
        self.buffers.as_ref().map(|buffers| buffers.len_of(index) as u64)
    }

    async fn send(&self, request: Outgoing<'_>, sender: &mut Sender) -> Result<(), Error> {
        let items = self.items(&request);
        sender.send(&Request::Get { route: request.route, view: self.wants_views, items }).await
    }

    async fn receive(
        &self,
        waiting: &[u32],
        exchange: &mut Exchange<'_, '_>,
    ) -> Result<Answers<Self::Output>, Fault> {
        let Reply::Values(values) = exchange.halves.receiver.reply().await? else {
            return Err(Error::unexpected("values").into());
        };
        let values = check_count(values, waiting)?;
        let hits: Vec<_> = waiting
            .iter()
            .zip(&values)
            .filter_map(|(&index, value)| Some((index, value.as_ref().ok()?)))
            .collect();
        hits.iter().try_for_each(|(index, found)| self.check(*index, found, exchange.route))?;
        let copied: Vec<_> =
            hits.iter().copied().filter(|(_, found)| found.view_id.is_none()).collect();
        let mut memory = self.allocate(&copied)?;
        if self.allocator.device().is_some() {
            Box::pin(self.await_allocation(&copied, exchange.halves.activity)).await?;
        }
        let received = match &self.buffers {
            Some(buffers) => {
                let mut taken = buffers.take(copied.iter().map(|(index, _)| *index).collect());
                self.transfer(&hits, taken.segments(), exchange).await
            }
            None => {
                let mut to: Vec<_> = memory.iter_mut().map(A::segment).collect();
                self.transfer(&hits, &mut to, exchange).await
            }
        };
        let received = received.inspect_err(|error| self.blame(&copied, &mut memory, error))?;

        // Nothing is awaited from here on: the node now expects each loan to be returned.
        let mut memory = memory.into_iter();
        let lent = received.views.iter().filter(|_| self.verify);
        let lent: Vec<_> = lent.map(|view| view.bytes().unwrap_or_default().into()).collect();
        let mut lent_checksums = checksum::of_each(&lent).into_iter();
        let mut checksums = received.checksums.into_iter();
        let mut views = received.views.into_iter();
        let mut finish = |found: Found| {
            let Some(id) = found.view_id else {
                let got = memory
                    .next()
                    .map_or(Got::InBuffer, |memory| Got::Allocated(memory, found.layout));
                return checksums
                    .next()
                    .flatten()
                    .is_none_or(|sum| sum == found.checksum)
                    .then_some(got);
            };
            let _arena = exchange.arena().clone();
            let pages = Some(views.next().expect("one for each view_id"));
            let intact = lent_checksums.next().is_none_or(|sum| sum == found.checksum);
            let returns = Some(exchange.connection.returns.clone());
            intact.then_some(Got::InPlace(
                ViewHandle { id, pages, _arena, returns, process: Process::current() },
                found.layout,
            ))
        };
        Ok(values.into_iter().map(|value| finish(value?).ok_or(Status::Corrupt)).collect())
    }
}
