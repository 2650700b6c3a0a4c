//! A get, in windows that keep the client within its allowance.

use super::allowance::BytePermit;
use super::clustered::Gate;
use super::conversation::RequestHandler;
use std::collections::VecDeque;
use std::time::Duration;
use tensortier_common::gpu::Placement;
use tensortier_common::wire::{Found, GetItem, Reply, Route};
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{Block, Lookup, StallTimeout, StoreGuard, Value, WouldBlock};
use tensortier_transport::Error;

/// Promoting is optional, so a GPU that hangs holds a stream up for no longer than this.
const PROMOTION_WAIT: Duration = Duration::from_secs(1);

impl<'a> RequestHandler<'a, '_> {
    pub async fn get(
        &mut self,
        route: Route,
        view: bool,
        all: &[GetItem<'_>],
    ) -> Result<(), Error> {
        let mut items = all;
        let mut patience = StallTimeout::new(self.timeout);
        while !items.is_empty() {
            let mut count = items.len();
            if self.storage.has_objects(self.namespace) {
                let keys: Vec<_> = items.iter().map(|item| item.key).collect();
                count = self.storage.bring_back(self.namespace, &keys).await;
            }
            let mut stage = items.split_off(..count).expect("within the request");
            let mut unseen = stage;
            while !stage.is_empty() {
                let (mut window, _hold) =
                    self.find_window(stage, &mut unseen, &mut patience).await?;
                while !window.is_empty() {
                    let mut values = self.take_ready(&mut window, &mut patience).await;
                    let asked = stage.split_off(..values.len()).expect("within the stage");
                    for (item, value) in asked.iter().zip(&mut values) {
                        if matches!(value, Err(Status::Corrupt | Status::Unavailable)) {
                            self.retry_mended(item, value).await?;
                        }
                    }
                    self.deliver(values, route, view).await?;
                }
            }
        }
        // Only now, so that no answer waits for the node's GPU, or is evicted to make room there.
        self.promote(all.iter().map(|item| (item.key, item.placement))).await;
        Ok(())
    }

    /// Looks a value up again that could not be read, if another node had a good copy of it.
    async fn retry_mended(
        &mut self,
        item: &GetItem<'_>,
        value: &mut Result<Value, Status>,
    ) -> Result<(), Error> {
        // The key may never have been read, or have been failed over since.
        if let Err(status) = self.with_keys(|_, gate| gate(item.key))? {
            *value = Err(status);
            return Ok(());
        }
        if !self.mend(item.key).await {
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

    /// Copies to the GPU tier those values that the client has in CUDA memory.
    pub fn promote<'k>(
        &self,
        items: impl Iterator<Item = (&'k [u8], Placement)>,
    ) -> impl Future<Output = ()> {
        let storage = self.storage;
        let namespace = self.namespace;
        let in_cuda = items
            .take_while(|_| storage.has_gpu())
            .filter(|(_, placement)| matches!(placement, Placement::Device | Placement::Ipc));
        let keys: Vec<_> = in_cuda.map(|(key, _)| key).collect();
        async move { storage.raise(namespace, &keys, PROMOTION_WAIT).await }
    }

    /// What a value is that the disk has not brought in time.
    fn overdue(&self) -> Status {
        if self.namespace.kind == NamespaceKind::Cache { Status::NotFound } else { Status::Timeout }
    }

    /// Looks up as many leading items as the client may hold, and at least one. It prefetches
    /// `unseen`, and empties it so that no later window does.
    async fn find_window(
        &mut self,
        items: &[GetItem<'_>],
        unseen: &mut &[GetItem<'_>],
        patience: &mut StallTimeout,
    ) -> Result<(VecDeque<Lookup>, BytePermit<'a>), Error> {
        let mut hold = self.session.transfers.hold();
        loop {
            let change = self.storage.pool().change();
            let overdue = patience.is_spent().then(|| self.overdue());
            let mut window = VecDeque::with_capacity(items.len());
            let mut wanted = 0;
            let mut delay = None;
            let mut look_up = |turn: &mut StoreGuard<'_>, gate: Gate<'_>, item: &GetItem<'_>| {
                if let Err(status) = item.placement.check().and_then(|()| gate(item.key)) {
                    return Some(Lookup::Ready(Err(status)));
                }
                let may_hold = |bytes| {
                    wanted = bytes;
                    hold.try_spend(bytes)
                };
                turn.get(item, may_hold).unwrap_or_else(|put_off| {
                    delay = Some(put_off);
                    overdue
                        .filter(|_| put_off != WouldBlock::Yield)
                        .map(|status| Lookup::Ready(Err(status)))
                })
            };
            self.with_keys(|turn, gate| {
                turn.prefetch(std::mem::take(unseen).iter().map(|item| item.key));
                window.extend(items.iter().map_while(|item| look_up(turn, gate, item)))
            })?;
            if !window.is_empty() {
                return Ok((window, hold));
            }
            drop(hold);
            if let Some(delay) = delay {
                patience.wait(delay, change).await;
            }
            hold = self.session.transfers.hold_for(wanted).await;
        }
    }

    /// Waits for the first value, and takes all that are ready behind it. The rest go on loading
    /// while those are delivered.
    async fn take_ready(
        &mut self,
        window: &mut VecDeque<Lookup>,
        patience: &mut StallTimeout,
    ) -> Vec<Result<Value, Status>> {
        if let Some(Lookup::Cold(loading)) = window.front_mut() {
            patience.wait(WouldBlock::Transfers, loading.finished()).await;
        }
        let mut values = Vec::with_capacity(window.len());
        let spent = patience.is_spent();
        while let Some(lookup) = window.pop_front() {
            values.push(match lookup {
                Lookup::Ready(value) => value,
                Lookup::Cold(loading) => match loading.outcome() {
                    Some(value) => {
                        patience.renew();
                        value
                    }
                    None if spent => Err(self.overdue()),
                    None => {
                        window.push_front(Lookup::Cold(loading));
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
        let mut loans = Vec::new();
        let mut describe = |Value { block, layout, checksum }| {
            let lend = || self.session.lend(self.storage, &block, self.namespace.kind);
            let loan = (view && route == Route::Mapped).then(lend).flatten();
            let found = Found { len: block.size(), layout, checksum, loan };
            loans.extend(loan);
            blocks.push(block);
            found
        };
        let reply =
            Reply::Values(values.into_iter().map(|value| value.map(&mut describe)).collect());
        if route != Route::Mapped || blocks.is_empty() {
            let bytes = blocks.iter().map(Block::size).sum();
            self.send(route.for_window(bytes), &reply, &blocks).await
        } else {
            self.expose_to_read(&reply, blocks, loans).await
        }
    }
}
