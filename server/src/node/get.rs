//! A get, in windows that keep the client within its allowance.

use super::byte_budget::BytePermit;
use super::errors::refusal;
use super::handler::RequestHandler;
use std::collections::VecDeque;
use tensortier_common::wire::{Found, GetItem, Reply, Route};
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{Block, Gate, Lookup, StallTimeout, Value, Window, WouldBlock};
use tensortier_transport::Error;

impl<'a> RequestHandler<'a, '_> {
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
            let count = self.storage.prepare_reads(self.namespace, keys).await;
            let mut prepared = items.split_off(..count).expect("within the request");
            while !prepared.is_empty() {
                let (mut window, _permit) = self.find_window(prepared, &mut timeout).await?;
                while !window.is_empty() {
                    let mut values = self.take_ready(&mut window, &mut timeout).await;
                    let asked =
                        prepared.split_off(..values.len()).expect("within the prepared items");
                    for (item, value) in asked.iter().zip(&mut values) {
                        if matches!(value, Err(Status::Corrupt | Status::Unavailable)) {
                            self.retry_mended(item, value).await?;
                        }
                    }
                    self.deliver(values, route, view).await?;
                }
            }
        }
        self.storage.finish_gets(self.namespace, all).await;
        Ok(())
    }

    /// Looks a value up again that could not be read, if another node had a good copy of it.
    async fn retry_mended(
        &mut self,
        item: &GetItem<'_>,
        value: &mut Result<Value, Status>,
    ) -> Result<(), Error> {
        // The key may never have been read, or have been failed over since.
        if let Err(status) = self.gate().hold(|check| check(item.key)) {
            *value = Err(status);
            return Ok(());
        }
        if !self.repair(item.key).await {
            return Ok(());
        }
        let found =
            self.with_keys(|turn, gate| gate(item.key).map(|()| turn.get(item, |_| true)))?;
        *value = match found {
            Ok(Ok(Some(Lookup::Ready(found)))) => found,
            // It has left DRAM again already, so the client has to ask once more.
            Ok(_) => Err(Status::Moved),
            Err(status) => Err(status),
        };
        Ok(())
    }

    /// What a value is that the disk has not brought in time.
    fn overdue(&self) -> Status {
        if self.namespace.kind == NamespaceKind::Cache { Status::NotFound } else { Status::Timeout }
    }

    /// Looks up as many leading items as the client may hold, and at least one.
    async fn find_window(
        &mut self,
        items: &[GetItem<'_>],
        timeout: &mut StallTimeout,
    ) -> Result<(VecDeque<Lookup>, BytePermit<'a>), Error> {
        let mut permit = self.session.byte_budget.empty_permit();
        loop {
            let change = self.storage.pool().change();
            let if_blocked = timeout.has_elapsed().then(|| self.overdue());
            let mut wanted = 0;
            let may_hold = |bytes| {
                wanted = bytes;
                permit.try_spend(bytes)
            };
            let window =
                self.storage.get(self.namespace, items, &self.gate(), may_hold, if_blocked);
            let Window { lookups, blocked } = window.map_err(refusal)?;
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

    /// Waits for the first value, and takes all that are ready behind it. The rest go on loading
    /// while those are delivered.
    async fn take_ready(
        &mut self,
        window: &mut VecDeque<Lookup>,
        patience: &mut StallTimeout,
    ) -> Vec<Result<Value, Status>> {
        if let Some(Lookup::Loading(loading)) = window.front_mut() {
            patience.wait(WouldBlock::Transfers, loading.finished()).await;
        }
        let mut values = Vec::with_capacity(window.len());
        let spent = patience.has_elapsed();
        while let Some(lookup) = window.pop_front() {
            values.push(match lookup {
                Lookup::Ready(value) => value,
                Lookup::Loading(loading) => match loading.outcome() {
                    Some(value) => {
                        patience.reset();
                        value
                    }
                    None if spent => Err(self.overdue()),
                    None => {
                        window.push_front(Lookup::Loading(loading));
                        break;
                    }
                },
            });
        }
        values
    }

    async fn deliver(
        &mut self,
        values: Vec<Result<Value, Status>>,
        route: Route,
        view: bool,
    ) -> Result<(), Error> {
        if values.is_empty() {
            return Ok(());
        }
        let mut blocks = Vec::with_capacity(values.len());
        let mut view_ids = Vec::new();
        let mut describe = |Value { block, layout, checksum }| {
            let lend = || self.session.create_view(self.storage, &block, self.namespace.kind);
            let view_id = (view && route == Route::Mapped).then(lend).flatten();
            let found = Found { len: block.size(), layout, checksum, view_id };
            view_ids.extend(view_id);
            blocks.push(block);
            found
        };
        let reply =
            Reply::Values(values.into_iter().map(|value| value.map(&mut describe)).collect());
        if route != Route::Mapped || blocks.is_empty() {
            let bytes = blocks.iter().map(Block::size).sum();
            self.send(route.for_window(bytes), &reply, &blocks).await
        } else {
            self.expose_to_read(&reply, blocks, view_ids).await
        }
    }
}
