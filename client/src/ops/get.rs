//! The client's side of a get.
//!
//! The client sends [`Request::Get`]. The node answers in windows, each a [`Reply::Values`] for the
//! next few keys. For each window, the client finds or allocates the target memory, lets the
//! request's route fill it, and compares the checksums.

use super::{Answers, Buffers, Exchange, Fault, Operation, Outgoing, check_count};
use crate::device::DeviceKeys;
use crate::view::ViewHandle;
use crate::{Allocator, Layout, Status};
use tensortier_common::range::ByteRange;
use tensortier_common::wire::{Found, GetItem, Reply, Request, Route};
use tensortier_platform::cuda::Failures;
use tensortier_platform::fork::Process;
use tensortier_platform::{Piece, SegmentMut, checksum};
use tensortier_transport::{Activity, Error, GetWindow, Payload, Received, Sender};

/// Where a get leaves its values.
pub enum Target<'a, 'b> {
    Buffers(&'a mut [crate::Buffer<'b>]),
    Allocated,
    /// In the node's own pages if the node allows a view, and otherwise in allocated memory.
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

/// Where one value of a get has ended up.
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
    /// Whether to check each value against its checksum.
    pub verify: bool,
    pub on_gpu: DeviceKeys,
}

impl<A: Allocator> Get<'_, '_, A> {
    /// Refuses a value that does not fit its buffer, or a view that was not asked for.
    fn check(&self, index: u32, found: &Found, route: Route) -> Result<(), Error> {
        let may_be_view = self.wants_views && route.shares_pages() && found.len > 0;
        let fits = self.size(index as usize).is_none_or(|len| len == found.len);
        if fits && (may_be_view || found.view_id.is_none()) {
            Ok(())
        } else {
            Err(Error::unexpected("the value that was asked for"))
        }
    }

    /// Each key's range, if any buffer of the request takes only a part of its value.
    fn ranges(&self, request: &Outgoing<'_>) -> Option<Vec<ByteRange>> {
        let buffers = self.buffers.as_ref()?.lock();
        let range = |index: usize| {
            buffers[index].range.unwrap_or(ByteRange::contiguous(0, buffers[index].len as u64))
        };
        let has_any = request.indices.iter().any(|&index| buffers[index as usize].range.is_some());
        has_any.then(|| request.pick(range))
    }

    fn items(&self, request: &Outgoing<'_>) -> Vec<GetItem<'_>> {
        let buffers = self.buffers.as_ref().map(Buffers::lock);
        request.pick(|index| {
            let buffer = buffers.as_ref().map(|buffers| &buffers[index]);
            let on_gpu = &self.on_gpu;
            GetItem {
                key: self.keys[index],
                len: self.size(index).filter(|_| buffer.is_none_or(|it| it.range.is_none())),
                layout: buffer.map(|buffer| buffer.layout.clone()).unwrap_or_default(),
                placement: match buffer {
                    Some(buffer) => on_gpu.placement(index as u32, buffer.devices(), request.tier),
                    None => on_gpu.placement(index as u32, on_gpu.device.into_iter(), request.tier),
                },
            }
        })
    }

    /// Allocates memory for the copied values, unless the caller has given buffers.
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

    /// Withdraws the keys whose copy CUDA has failed, so that the call can go on without them.
    fn withdraw_failed(&self, copied: &[(u32, &Found)], memory: &mut [A::Memory], error: &Error) {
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

    /// Receives the payload of one window into `to`.
    async fn receive_payload(
        &self,
        values: &[Result<Found, Status>],
        to: &mut [SegmentMut<'_>],
        exchange: &mut Exchange<'_, '_>,
    ) -> Result<Received, Error> {
        let window = GetWindow { values, to, verify: self.verify };
        *exchange.last_payload_bytes = window.bytes();
        let route = exchange.route.for_window(*exchange.last_payload_bytes);
        route.receive_get(&mut exchange.route_context(), window).await
    }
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

    fn first_address(&self) -> Option<u64> {
        let buffers = self.buffers.as_ref()?.lock();
        buffers.first()?.segments.first().filter(|it| !it.is_empty()).map(Piece::address)
    }

    fn size(&self, index: usize) -> Option<u64> {
        self.buffers.as_ref().map(|buffers| buffers.len_of(index) as u64)
    }

    async fn send(&self, mut request: Outgoing<'_>, sender: &mut Sender) -> Result<(), Error> {
        if let Some(ranges) = self.ranges(&request) {
            sender.queue(&Request::RangesNext { ranges, checksums_only: false });
            // The node can sum a part only in DRAM.
            request.tier = None;
        }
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
        let mut copied = Vec::with_capacity(values.len());
        for (&index, value) in waiting.iter().zip(&values) {
            let Ok(found) = value else { continue };
            self.check(index, found, exchange.route)?;
            if found.view_id.is_none() {
                copied.push((index, found));
            }
        }
        let mut memory = self.allocate(&copied)?;
        if self.allocator.device().is_some() {
            Box::pin(self.await_allocation(&copied, exchange.halves.activity)).await?;
        }
        let received = match &self.buffers {
            Some(buffers) => {
                let mut taken = buffers.take(copied.iter().map(|(index, _)| *index).collect());
                self.receive_payload(&values, taken.segments(), exchange).await
            }
            None => {
                let mut to: Vec<_> = memory.iter_mut().map(A::segment).collect();
                self.receive_payload(&values, &mut to, exchange).await
            }
        };
        let received =
            received.inspect_err(|error| self.withdraw_failed(&copied, &mut memory, error))?;

        // Nothing may be awaited from here on. The node keeps each view until it is released, so
        // every view must reach a `ViewHandle` before this future can be dropped.
        let mut memory = memory.into_iter();
        let viewed = received.views.iter().filter(|_| self.verify);
        let viewed: Vec<_> = viewed.map(|view| view.bytes().unwrap_or_default().into()).collect();
        let mut view_checksums = checksum::of_each(&viewed).into_iter();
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
            let _arena = exchange.connection.link.arena().expect("views are in the arena").clone();
            let pages = Some(views.next().expect("each view has pages"));
            let intact = view_checksums.next().is_none_or(|sum| sum == found.checksum);
            let returns = Some(exchange.connection.returns.clone());
            intact.then_some(Got::InPlace(
                ViewHandle { id, pages, _arena, returns, process: Process::current() },
                found.layout,
            ))
        };
        Ok(values.into_iter().map(|value| finish(value?).ok_or(Status::Corrupt)).collect())
    }
}
