//! A put, in windows: reserve pages, fill them, commit.

use super::byte_budget::BytePermit;
use super::handler::RequestHandler;
use tensortier_cluster::node::Payload;
use tensortier_common::wire::{PutItem, Reply, RequestId, Route, WriteOptions};
use tensortier_common::{NamespaceKind, Status};
use tensortier_storage::{
    Admission, BlockMut, KeyCheck, StallTimeout, StoreGuard, Value, WouldBlock,
};
use tensortier_transport::{Error, TRAILER_BYTES};

/// Who sends a payload, which says where its checksums come from.
#[derive(Clone, Copy)]
pub enum Writer<'a> {
    /// They come with or after the payload.
    Client,
    /// Its message had them. These are those of the values that have pages.
    Peer(&'a [u32]),
}

/// Separates a window into the pages to fill, and for each item the status that it has if it has none.
fn split_window(window: Vec<Admission>) -> (Vec<BlockMut>, Vec<Option<Status>>) {
    let mut blocks = Vec::with_capacity(window.len());
    let status = |admission| match admission {
        Admission::Reserved(block) => {
            blocks.push(block);
            None
        }
        Admission::Decided(status) => Some(status),
    };
    let settled = window.into_iter().map(status).collect();
    (blocks, settled)
}

/// Each item's filled value, or else its status.
fn filled_values(
    items: &[PutItem<'_>],
    settled: Vec<Option<Status>>,
    blocks: Vec<BlockMut>,
    checksums: Vec<Option<u32>>,
) -> Vec<Result<Value, Status>> {
    let mut filled = blocks.into_iter().zip(checksums);
    let value = |(item, settled): (&PutItem<'_>, Option<Status>)| {
        settled.map_or(Ok(()), Err)?;
        let (block, checksum) = filled.next().expect("each item without a status has pages");
        let checksum = checksum.ok_or(Status::Corrupt)?;
        Ok(Value { block: block.freeze(), layout: item.layout.clone(), checksum })
    };
    items.iter().zip(settled).map(value).collect()
}

/// Why a window ends before the request does.
enum Obstacle {
    ByteBudget,
    Store(WouldBlock),
}

/// Admits leading items until one has to wait. With `patient` off, none waits for transfers.
fn admit(
    turn: &mut StoreGuard<'_>,
    gate: KeyCheck<'_>,
    items: &[PutItem<'_>],
    hold: &mut BytePermit<'_>,
    (patient, durable): (bool, bool),
    window: &mut Vec<Admission>,
) -> Result<(), Obstacle> {
    let mut has_pages = false;
    for item in items {
        if let Err(status) = item.placement.check().and_then(|()| gate(item.key)) {
            window.push(Admission::Decided(status));
            continue;
        }
        if !hold.try_spend(item.len) {
            return Err(Obstacle::ByteBudget);
        }
        let admission = turn.admit_item(item, durable, has_pages);
        if !matches!(admission, Ok(Admission::Reserved(_))) {
            hold.refund(item.len);
        }
        let admission = match admission {
            // Committing this window may free the space, by overwriting.
            Ok(Admission::Decided(Status::Full)) if has_pages => break,
            Err(WouldBlock::Transfers | WouldBlock::Disk(_)) if !patient && !has_pages => {
                Admission::Decided(Status::Timeout)
            }
            other => other.map_err(Obstacle::Store)?,
        };
        has_pages |= admission.is_reserved();
        window.push(admission);
    }
    Ok(())
}

impl<'a> RequestHandler<'a, '_> {
    pub async fn put(
        &mut self,
        mut request_id: RequestId,
        route: Route,
        options: WriteOptions,
        mut items: &[PutItem<'_>],
    ) -> Result<(), Error> {
        let mut unseen = items;
        let mut patience = StallTimeout::new(self.timeout);
        while !items.is_empty() {
            let (window, hold) =
                self.admit_window(items, &mut unseen, options.durable, &mut patience).await?;
            let admitted;
            (admitted, items) = items.split_at(window.len());
            let (mut blocks, settled) = split_window(window);
            let places = admitted.iter().zip(&settled).map(|(item, it)| (item.len, it.is_none()));
            let places: Vec<_> = places.collect();
            let checksums = self.fill(route, &places, &mut blocks, Writer::Client).await?;
            self.report_damage(&checksums);
            let values = filled_values(admitted, settled, blocks, checksums);
            let mut statuses = self.commit(&mut request_id, options, admitted, values).await?;
            drop(hold);
            self.storage.finish_puts(self.namespace, admitted, &statuses).await;
            if options.durable || self.namespace.kind == NamespaceKind::Retained {
                self.wait_durable(
                    &admitted.iter().map(|item| item.key).collect::<Vec<_>>(),
                    &mut statuses,
                )
                .await;
            }
            self.answer(&Reply::Statuses(statuses)).await?;
        }
        Ok(())
    }

    /// Admits at least one item. It prefetches `unseen`, and empties it so that no later window does.
    async fn admit_window(
        &mut self,
        items: &[PutItem<'_>],
        unseen: &mut &[PutItem<'_>],
        durable: bool,
        patience: &mut StallTimeout,
    ) -> Result<(Vec<Admission>, BytePermit<'a>), Error> {
        let storage = self.storage;
        let allowance = &self.session.byte_budget;
        let mut window = Vec::with_capacity(items.len());
        let mut hold = allowance.empty_permit();
        loop {
            let patient = !patience.has_elapsed();
            let change = storage.pool().change();
            let obstacle = self
                .with_keys_to_write(|turn, gate| {
                    turn.prefetch(std::mem::take(unseen).iter().map(|item| item.key));
                    admit(turn, gate, items, &mut hold, (patient, durable), &mut window)
                })?
                .err();
            let Some(obstacle) = obstacle.filter(|_| window.is_empty()) else {
                if window.iter().any(Admission::is_reserved) {
                    patience.reset();
                }
                return Ok((window, hold));
            };
            drop(hold);
            if let Obstacle::Store(delay) = obstacle {
                patience.wait(delay, change).await;
            }
            hold = allowance.acquire(items[0].len).await;
        }
    }

    /// Receives a window. `values` has each one's length, and whether the next of `blocks` is for it.
    /// Returns each block's checksum, or `None` if it differs from its writer's.
    pub async fn fill(
        &mut self,
        route: Route,
        values: &[(u64, bool)],
        blocks: &mut Vec<BlockMut>,
        writer: Writer<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let count = blocks.len();
        let granted = || Reply::Granted(values.iter().map(|&(_, has_block)| has_block).collect());
        let one_each = |checksums: Vec<Option<u32>>| match checksums.len() == count {
            true => Ok(checksums),
            false => Err(Error::unexpected("one checksum for each value")),
        };
        let own = match route {
            Route::Inline => self.fill_inline(values, blocks, writer).await?,
            _ if count == 0 => return Ok(Vec::new()),
            // The client sums as it copies. Reading the pages again here would halve the rate, so
            // their readers check them.
            Route::Mapped => one_each(self.expose_to_fill(&granted(), blocks).await?)?,
            Route::Rdma => {
                self.answer(&granted()).await?;
                self.receive(route, blocks).await?.into_iter().map(Some).collect()
            }
        };
        let theirs = match (writer, route) {
            (Writer::Peer(checksums), _) => checksums.iter().copied().map(Some).collect(),
            (Writer::Client, Route::Rdma) => one_each(self.reported_checksums().await?)?,
            (Writer::Client, _) => return Ok(own),
        };
        let agreed = |(own, theirs): (Option<u32>, Option<u32>)| {
            own.filter(|_| theirs.is_none() || theirs == own)
        };
        Ok(own.into_iter().zip(theirs).map(agreed).collect())
    }

    async fn fill_inline(
        &mut self,
        values: &[(u64, bool)],
        mut unfilled: &mut [BlockMut],
        writer: Writer<'_>,
    ) -> Result<Vec<Option<u32>>, Error> {
        let trailer_bytes = if matches!(writer, Writer::Client) { TRAILER_BYTES as u64 } else { 0 };
        let mut checksums = Vec::with_capacity(values.len());
        let stretches: Vec<_> = values.chunk_by(|a, b| a.1 == b.1).collect();
        for stretch in stretches {
            let count = if stretch[0].1 { stretch.len() } else { 0 };
            let blocks = unfilled.split_off_mut(..count).expect("there is a block for each");
            match writer {
                _ if blocks.is_empty() => {
                    let lens = stretch.iter().map(|(len, _)| len.saturating_add(trailer_bytes));
                    let bytes = lens.fold(0, u64::saturating_add);
                    self.discard(bytes).await?
                }
                Writer::Client => checksums.extend(self.receive_checked(blocks).await?),
                Writer::Peer(_) => checksums
                    .extend(self.receive(Route::Inline, blocks).await?.into_iter().map(Some)),
            }
        }
        Ok(checksums)
    }

    /// Counts and logs the values that did not arrive as they were sent.
    pub fn report_damage(&self, checksums: &[Option<u32>]) {
        if let count @ 1.. = checksums.iter().filter(|checksum| checksum.is_none()).count() {
            self.storage.with_store(|store| store.counters().checksum_failures += count as u64);
            tracing::warn!(peer = ?self.peer, "{count} values were damaged on their way, and are not stored");
        }
    }

    /// Advances `stamp` past the window.
    async fn commit<'k>(
        &mut self,
        request_id: &mut RequestId,
        options: WriteOptions,
        items: &[PutItem<'k>],
        values: Vec<Result<Value, Status>>,
    ) -> Result<Vec<Status>, Error> {
        if let Some(cluster) = self.replicating() {
            let write = |(item, value): (&PutItem<'k>, Result<Value, Status>)| {
                (item.key, value.map(|value| Some(Payload::new(value, options))))
            };
            let statuses = self
                .replicate(cluster, request_id, items.iter().zip(values).map(write).collect())
                .await?;
            request_id
                .origin
                .iter_mut()
                .for_each(|origin| drop(origin.indices.drain(..items.len())));
            return Ok(statuses);
        }
        let mut statuses = Vec::with_capacity(items.len());
        let mut patience = StallTimeout::new(self.timeout);
        loop {
            let items = &items[statuses.len()..];
            let values = &values[statuses.len()..];
            let change = self.storage.pool().change();
            let mut delay = None;
            let done =
                self.write_once(request_id, items.len(), |turn, _, at| match &values[at] {
                    Ok(value) => match turn.commit(items[at].key, value.clone(), options) {
                        Err(WouldBlock::Transfers | WouldBlock::Disk(_))
                            if patience.has_elapsed() =>
                        {
                            Ok(Status::Timeout)
                        }
                        outcome => outcome.map_err(|put_off| delay = Some(put_off)),
                    },
                    Err(status) => Ok(turn.finish_without_payload(items[at].key, *status, options)),
                })?;
            request_id.first += done.len() as u32;
            statuses.extend(&done);
            let Some(delay) = delay else { return Ok(statuses) };
            if !done.is_empty() {
                patience.reset();
            }
            patience.wait(delay, change).await;
        }
    }
}
