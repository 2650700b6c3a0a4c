//! The node's side of a get.
//!
//! The node first makes a *reservation*: it looks up as many consecutive keys as have room in the
//! client's byte budget, and starts to load the values that are not in DRAM. It then sends those keys
//! in *windows*, one for each reply. A window is the leading keys whose values are ready. So a
//! reservation is one window if all its values are in DRAM, and may be several if they come from disk.
//! A window's blocks keep its pages allocated until the client has the bytes.

use super::byte_budget::BytePermit;
use super::errors::refusal;
use super::handler::RequestHandler;
use std::collections::VecDeque;
use tensortier_common::wire::{Found, GetItem, Reply, Route};
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{Gate, Lookup, Reservation, StallTimeout, Value, WouldBlock};
use tensortier_transport::{Error, Payload};
use tokio::task::spawn_blocking;

/// Taking parts may sum their whole values. For more bytes than this, another thread does it.
const MAX_INLINE_SUM_BYTES: u64 = 4 << 20;

impl<'a> RequestHandler<'a, '_> {
    /// Answers every item, in order. With `view`, the client reads values in place where it can.
    pub async fn get(
        &mut self,
        route: Route,
        view: bool,
        all: &[GetItem<'_>],
    ) -> Result<(), Error> {
        let mut items = all;
        let mut timeout = StallTimeout::new(self.timeout);
        while !items.is_empty() {
            let keys = items.iter().map(|item| item.key);
            let count = self.prepare_reads(keys).await;
            let mut prepared = items.split_off(..count).expect("within the request");
            while !prepared.is_empty() {
                let (mut lookups, _permit) = self.reserve(prepared, &mut timeout).await?;
                while !lookups.is_empty() {
                    let mut values = self.take_ready(&mut lookups, &mut timeout).await;
                    let asked =
                        prepared.split_off(..values.len()).expect("within the prepared items");
                    for (item, value) in asked.iter().zip(&mut values) {
                        if matches!(value, Err(Status::Corrupt | Status::Unavailable)) {
                            self.retry_after_repair(item, value).await?;
                        }
                    }
                    if !self.modifiers.ranges.is_empty() {
                        values = Box::pin(self.take_parts(values)).await;
                    }
                    self.deliver(values, route, view).await?;
                }
            }
        }
        self.storage.finish_gets((self.namespace, self.locality), all).await;
        Ok(())
    }

    /// Replaces the next values of a ranged get with their parts.
    async fn take_parts(
        &mut self,
        values: Vec<Result<Value, Status>>,
    ) -> Vec<Result<Value, Status>> {
        let ranges: Vec<_> = self.modifiers.ranges.drain(..values.len()).collect();
        let checksums_only = self.modifiers.checksums_only;
        let sizes = |values: &[Result<Value, Status>]| -> Vec<u64> {
            values.iter().map(|it| it.as_ref().map_or(0, |value| value.block.size())).collect()
        };
        let whole_sizes = sizes(&values);
        let partly_read = whole_sizes.iter().zip(&ranges).filter(|(size, it)| it.bytes() < **size);
        let is_slow = partly_read.map(|(size, _)| size).sum::<u64>() > MAX_INLINE_SUM_BYTES;
        let tables = self.node.section_tables.clone();
        let cut = move || -> Vec<_> {
            let part = |(value, range): (Result<Value, Status>, _)| {
                let mut part = tables.part(value?, range)?;
                if checksums_only {
                    part.block = part.block.part(std::iter::empty());
                }
                Ok(part)
            };
            values.into_iter().zip(ranges).map(part).collect()
        };
        let parts = match is_slow {
            true => spawn_blocking(cut).await.expect("summing does not panic"),
            false => cut(),
        };
        // The store has counted the whole values as hits.
        let unsent = whole_sizes.iter().sum::<u64>() - sizes(&parts).iter().sum::<u64>();
        if unsent > 0 {
            self.storage.with_store(|store| store.discount_hit_bytes(unsent));
        }
        parts
    }

    /// Asks another node for a good copy of a value that could not be read, and then looks it up
    /// again.
    async fn retry_after_repair(
        &mut self,
        item: &GetItem<'_>,
        value: &mut Result<Value, Status>,
    ) -> Result<(), Error> {
        // The status may have come from the gate and not from a failed read, or another node may
        // have become the key's primary since.
        if let Err(status) = self.gate().hold(|check| check(item.key)) {
            *value = Err(status);
            return Ok(());
        }
        if !self.repair(item.key).await {
            return Ok(());
        }
        let found =
            self.with_keys(|guard, gate| gate(item.key).map(|()| guard.get(item, |_| true)))?;
        *value = match found {
            Ok(Ok(Some(Lookup::Ready(found)))) => found,
            // The repaired value is not ready to be read, so the client has to ask again.
            Ok(_) => Err(Status::Moved),
            Err(status) => Err(status),
        };
        Ok(())
    }

    /// The status of a value that has not been loaded within the timeout.
    fn overdue_status(&self) -> Status {
        if self.namespace.kind == NamespaceKind::Cache { Status::NotFound } else { Status::Timeout }
    }

    /// Looks up as many leading items as the client's byte budget allows, and at least one. The
    /// permit must be kept until their values have been sent.
    async fn reserve(
        &mut self,
        items: &[GetItem<'_>],
        timeout: &mut StallTimeout,
    ) -> Result<(VecDeque<Lookup>, BytePermit<'a>), Error> {
        let mut permit = self.session.byte_budget.empty_permit();
        loop {
            let change = self.storage.pool().change();
            let if_blocked = timeout.has_elapsed().then(|| self.overdue_status());
            let mut wanted = 0;
            let may_hold = |bytes| {
                wanted = bytes;
                permit.try_spend(bytes)
            };
            let gate = self.gate();
            let reservation = self.storage.get(
                (self.namespace, self.locality),
                items,
                &gate,
                may_hold,
                if_blocked,
                &mut self.call.run,
            );
            let Reservation { lookups, blocked } = reservation.map_err(refusal)?;
            if !lookups.is_empty() {
                return Ok((lookups, permit));
            }
            drop(permit);
            if let Some(reason) = blocked {
                timeout.wait(reason, change).await;
            }
            permit = self.session.byte_budget.acquire(wanted).await;
        }
    }

    /// Takes the next window from a reservation: it waits for the first value, and takes all that are
    /// ready behind it. The rest go on loading while those are delivered.
    async fn take_ready(
        &mut self,
        lookups: &mut VecDeque<Lookup>,
        timeout: &mut StallTimeout,
    ) -> Vec<Result<Value, Status>> {
        if let Some(Lookup::Loading(loading)) = lookups.front_mut() {
            timeout.wait(WouldBlock::Transfers, loading.finished()).await;
        }
        let mut values = Vec::with_capacity(lookups.len());
        let has_timed_out = timeout.has_elapsed();
        while let Some(lookup) = lookups.pop_front() {
            values.push(match lookup {
                Lookup::Ready(value) => value,
                Lookup::Loading(loading) => match loading.outcome() {
                    Some(value) => {
                        timeout.reset();
                        value
                    }
                    None if has_timed_out => Err(self.overdue_status()),
                    None => {
                        lookups.push_front(Lookup::Loading(loading));
                        break;
                    }
                },
            });
        }
        values
    }

    /// Sends the values' descriptions and bytes, and creates the views that the client has asked
    /// for.
    async fn deliver(
        &mut self,
        values: Vec<Result<Value, Status>>,
        route: Route,
        view: bool,
    ) -> Result<(), Error> {
        if values.is_empty() {
            return Ok(());
        }
        if self.namespace.kind == NamespaceKind::Cache {
            let found = values.iter().filter(|value| value.is_ok()).count();
            // In a cluster, the client goes on to look for the others elsewhere.
            let missed = if self.cluster.is_some() { 0 } else { values.len() - found };
            self.node.lookups.record_gets(self.namespace.name, found as u64, missed as u64);
        }
        let mut blocks = Vec::with_capacity(values.len());
        let mut view_ids = Vec::new();
        let mut describe = |Value { block, layout, checksum }| {
            let lend = || self.session.create_view(self.storage, &block, self.namespace.kind);
            let view_id = (view && route.shares_pages()).then(lend).flatten();
            let found = Found { len: block.size(), layout, checksum, view_id };
            view_ids.extend(view_id);
            blocks.push(block);
            found
        };
        let reply =
            Reply::Values(values.into_iter().map(|value| value.map(&mut describe)).collect());
        self.send_window(route, &reply, blocks, view_ids).await
    }
}
