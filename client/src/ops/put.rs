//! The client's side of a put.
//!
//! On the inline route, the values follow [`Request::Put`] at once. On the others, the node first
//! reserves pages for a window of values and answers with [`Reply::Granted`], and the client then
//! sends only those values. Either way, each window ends with [`Reply::Statuses`]. While a window is
//! being replicated, the node may grant the next one before it answers.

use super::{Answers, Exchange, Fault, Operation, Outgoing, check_count, statuses};
use crate::Value;
use crate::device::DeviceKeys;
use std::time::Duration;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{PutItem, Reply, Request, WriteOptions};
use tensortier_platform::Segment;
use tensortier_transport::{ChecksumDelivery, Error, Payload, Sender};

pub struct Put<'a, 'b> {
    pub keys: &'a [&'a [u8]],
    pub values: &'a [Value<'b>],
    pub options: WriteOptions,
    pub check_object_tier: bool,
    pub on_gpu: DeviceKeys,
    pub pin_ttl: Option<Duration>,
    pub if_version: Option<u64>,
    /// Says for each key whether it is believed to exist, so that its bytes are not sent. It may be empty.
    pub omitted: Vec<bool>,
}

impl<'b> Put<'_, 'b> {
    fn is_omitted(&self, index: usize) -> bool {
        self.omitted.get(index) == Some(&true)
    }

    fn segments(&self, indices: &[u32]) -> Vec<Segment<'b>> {
        indices
            .iter()
            .filter(|&&index| !self.on_gpu.is_withdrawn(index) && !self.is_omitted(index as usize))
            .flat_map(|&index| self.values[index as usize].segments.iter().copied())
            .collect()
    }

    /// Withdraws the keys whose copy CUDA has failed, so that the call can go on without them.
    fn withdraw_failed(&self, indices: &[u32], error: &Error) {
        let Error::Device(failures) = error else { return };
        for &index in indices {
            let segments = self.values[index as usize].segments.iter().copied();
            failures.concerning(segments).inspect(|error| self.on_gpu.withdraw(index, error));
        }
    }

    /// Sends the values for which the node has reserved pages.
    async fn send_granted(
        &self,
        indices: &[u32],
        exchange: &mut Exchange<'_, '_>,
    ) -> Result<(), Error> {
        let lens: Vec<usize> =
            indices.iter().map(|&index| self.values[index as usize].len).collect();
        let from = self.segments(indices);
        let route = exchange.route;
        route
            .send_put(&mut exchange.route_context(), &from, &lens, ChecksumDelivery::WithPayload)
            .await
    }
}

impl Operation for Put<'_, '_> {
    type Output = ();
    const MOVES_PAYLOAD: bool = true;

    fn keys(&self) -> &[&[u8]] {
        self.keys
    }

    fn writes(&self) -> bool {
        true
    }

    fn changes_values(&self) -> bool {
        true
    }

    fn pin_ttl(&self) -> Option<Duration> {
        self.pin_ttl
    }

    fn on_gpu(&self) -> Option<&DeviceKeys> {
        Some(&self.on_gpu)
    }

    fn first_address(&self) -> Option<u64> {
        Some(self.values.first()?.segments.first()?.address())
    }

    fn size(&self, index: usize) -> Option<u64> {
        Some(if self.is_omitted(index) { 0 } else { self.values[index].len as u64 })
    }

    async fn send(&self, request: Outgoing<'_>, sender: &mut Sender) -> Result<(), Error> {
        let items = request.pick(|index| {
            let value = &self.values[index];
            let (placement, len) =
                match self.on_gpu.placement(index as u32, value.devices(), request.tier) {
                    Placement::Withdrawn => (Placement::Withdrawn, 0),
                    _ if self.is_omitted(index) => (Placement::Omitted, 0),
                    placement => (placement, value.len as u64),
                };
            PutItem { key: self.keys[index], len, layout: value.layout.clone(), placement }
        });
        let lens: Vec<_> = items.iter().map(|item| item.len as usize).collect();
        if let Some(ttl) = self.pin_ttl {
            sender.queue(&Request::PinNext { ttl });
        }
        if let Some(version) = self.if_version {
            sender.queue(&Request::IfVersionNext(version));
        }
        sender.queue(&Request::Put {
            request_id: request.request_id,
            route: request.route,
            options: self.options,
            items,
            check_object_tier: self.check_object_tier,
        });
        if request.route.needs_grant() {
            return sender.flush().await;
        }
        let Outgoing { indices, mut stage, chunk_bytes, .. } = request;
        let sent =
            stage.send_inline(sender, &self.segments(indices), Some(&lens), chunk_bytes).await;
        sent.inspect_err(|error| self.withdraw_failed(indices, error))
    }

    async fn receive(
        &self,
        waiting: &[u32],
        exchange: &mut Exchange<'_, '_>,
    ) -> Result<Answers<()>, Fault> {
        loop {
            match exchange.halves.receiver.reply().await? {
                Reply::Granted(granted) if exchange.route.needs_grant() => {
                    let ungranted = waiting.get(exchange.granted_keys..).unwrap_or_default();
                    let granted = check_count(granted, ungranted)?;
                    exchange.granted_keys += granted.len();
                    let pairs = granted.into_iter().zip(ungranted);
                    let indices: Vec<_> =
                        pairs.filter_map(|(granted, &index)| granted.then_some(index)).collect();
                    self.send_granted(&indices, exchange)
                        .await
                        .inspect_err(|error| self.withdraw_failed(&indices, error))?;
                }
                reply => {
                    let answers = statuses(reply, waiting)?;
                    exchange.granted_keys = exchange.granted_keys.saturating_sub(answers.len());
                    return Ok(answers);
                }
            }
        }
    }
}
