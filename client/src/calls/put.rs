//! The calls that write values.

use super::arguments::{Key, check_keys, check_one_per_key, pick};
use super::lease::Lease;
use crate::batch::Batch;
use crate::buffer::Value;
use crate::client::Client;
use crate::device::DeviceKeys;
use crate::error::Error;
use crate::ops::Put;
use crate::view::View;
use futures_util::FutureExt;
use std::time::Duration;
use tensortier_common::wire::WriteOptions;
use tensortier_common::{LeaseId, NamespaceKind, Status, limits};
use tensortier_platform::cuda::{self, Device, copy_all};
use tensortier_platform::{Cursor, SegmentMut};
use tokio::time::Instant;

/// A value may be on a GPU, so it is copied to the host in pieces of this size to be compared.
const COMPARED_BYTES: usize = 1 << 20;

/// The options of one put. Start from the default, and set fields or call its methods.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct PutOptions {
    /// The values expire this long after their commit.
    pub ttl: Option<Duration>,
    /// Answer only once the values are synced to the node's file tier.
    pub durable: bool,
    lease: Option<LeaseId>,
    pin_ttl: Option<Duration>,
    if_version: Option<u64>,
    /// Has the node look for the key in its object tier too. A single put sets this, because it
    /// must learn of any existing value that a cache would keep in place of its own.
    check_object_tier: bool,
}

impl PutOptions {
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// The values are removed when the lease ends, unless they are overwritten without it.
    #[must_use]
    pub fn lease(mut self, lease: &Lease) -> Self {
        self.lease = Some(lease.id());
        self
    }

    /// Pins each key as it is stored, or is found to exist, as [`Client::batch_pin`] would. A cache's key
    /// that cannot be pinned has the status `Full`, and its value is not stored.
    #[must_use]
    pub fn pin(mut self, ttl: Duration) -> Self {
        self.pin_ttl = Some(ttl);
        self
    }

    pub(super) fn pins(&self) -> bool {
        self.pin_ttl.is_some()
    }

    /// Stores the value only if its retained key has this [version](crate::Stat::version), or with 0 only
    /// if it is absent. Otherwise the result is `Ok(Conflict)`, which is an answer and no failure. The put must have exactly one key.
    #[must_use]
    pub fn if_version(mut self, version: u64) -> Self {
        self.if_version = Some(version);
        self
    }

    #[must_use]
    pub fn durable(mut self) -> Self {
        self.durable = true;
        self
    }
}

impl Client {
    /// `Ok` for each key, or `Exists` where a cache already had it. The cache then keeps its value
    /// without comparing it, and marks it as recently used. A value that is too large for one node is split.
    pub async fn batch_put(
        &self,
        keys: &[impl Key],
        values: &[Value<'_>],
        options: PutOptions,
    ) -> Result<Batch<Status>, Error> {
        check_one_per_key(keys.len(), values.len(), "values")?;
        let largest = values.iter().map(|value| value.len as u64).max().unwrap_or(0);
        // Small calls are spared the look at every node's size.
        if largest <= limits::INLINE_BYTES || largest <= self.split_threshold() {
            return self.put_unsplit(keys, values, options).await;
        }
        self.check_put_options(&options, keys.len())?;
        self.put_splitting(&check_keys(keys)?, values, options).boxed().await
    }

    /// [`Client::batch_put`], for values that are stored as they are.
    pub(crate) async fn put_unsplit(
        &self,
        keys: &[impl Key],
        values: &[Value<'_>],
        options: PutOptions,
    ) -> Result<Batch<Status>, Error> {
        self.check_put_options(&options, keys.len())?;
        let keys = check_keys(keys)?;
        let start = Instant::now();
        let mut batch = match options.lease {
            None => self.put_once(&keys, values, options).await?,
            Some(lease) => {
                self.check_lease(lease).await?;
                Box::pin(self.with_time_left(start).put_once(&keys, values, options)).await?
            }
        };

        // A value that was damaged in transit is sent once more, unless that would overwrite a
        // later value of the same key in this batch.
        let mut corrupt = batch.corrupt_indices();
        if !corrupt.is_empty() {
            let last_index: foldhash::HashMap<_, _> = keys.iter().zip(0..).collect();
            corrupt.retain(|&index| last_index[&keys[index]] == index);
            let keys = pick(&keys, &corrupt);
            let values = pick(values, &corrupt);
            let retry =
                Box::pin(self.with_time_left(start).put_once(&keys, &values, options)).await;
            if let Ok(retry) = retry {
                for (index, result) in corrupt.into_iter().zip(retry.results) {
                    batch.results[index] = result;
                }
                batch.cause = batch.cause.or(retry.cause);
            }
        }
        if options.if_version.is_some() && batch.results == [Err(Status::Conflict)] {
            return Ok(batch.map(|_| Ok(Status::Conflict)));
        }
        Ok(batch.answers_as_statuses())
    }

    pub(super) fn check_put_options(&self, options: &PutOptions, keys: usize) -> Result<(), Error> {
        if options.if_version.is_some() && (keys != 1 || self.kind() != NamespaceKind::Retained) {
            return Err(Error::Invalid("if_version needs one key, of a retained namespace".into()));
        }
        options.ttl.into_iter().chain(options.pin_ttl).try_for_each(limits::check_ttl)?;
        if options.ttl.is_some() && options.lease.is_some() {
            return Err(Error::Invalid("a put takes a ttl or a lease, not both".into()));
        }
        if options.durable && !self.router().seed_node.peer.welcome().durable {
            let address = self.address();
            let why = format!("a durable put needs a file tier, and node {address} has no [file]");
            return Err(Error::Invalid(why.into()));
        }
        Ok(())
    }

    async fn put_once(
        &self,
        keys: &[&[u8]],
        values: &[Value<'_>],
        PutOptions { ttl, durable, lease, pin_ttl, if_version, check_object_tier }: PutOptions,
    ) -> Result<Batch<()>, Error> {
        let on_gpu = DeviceKeys::of(values, &self.failed_waits);
        let device = self.options().device.or(on_gpu.device.map(Device::ordinal));
        let options = WriteOptions { ttl, durable, device: device.unwrap_or(0), lease };
        let mut put = Put {
            keys,
            values,
            options,
            check_object_tier,
            on_gpu,
            pin_ttl,
            if_version,
            omitted: Vec::new(),
        };
        let mut batch = match self.kind() {
            NamespaceKind::Cache => self.put_in_cache(&mut put).await?,
            _ => self.run(&put).await?,
        };
        put.on_gpu.fail_withdrawn(&mut batch);
        Ok(batch)
    }

    /// Puts one value. Unlike [`Client::batch_put`], it fails with `Conflict` if a cache has
    /// another value under the key. So the key has this value after `Exists` too.
    pub async fn put(&self, key: impl Key, value: Value<'_>) -> Result<Status, Error> {
        self.put_with(key, value, PutOptions::default()).await?.into_single()
    }

    /// [`Client::put`], with options. The batch has one result.
    pub async fn put_with(
        &self,
        key: impl Key,
        value: Value<'_>,
        options: PutOptions,
    ) -> Result<Batch<Status>, Error> {
        let keys = [key.as_ref()];
        let values = [value];
        let options = PutOptions { check_object_tier: true, ..options };
        let start = Instant::now();
        // There are two attempts, since the existing value may be evicted before it is compared.
        for is_last_attempt in [false, true] {
            let mut batch = self.with_time_left(start).batch_put(&keys, &values, options).await?;
            if batch.results != [Ok(Status::Exists)] {
                return Ok(batch);
            }
            let stored = Box::pin(self.with_time_left(start).batch_view(&keys)).await?;
            match stored.into_single() {
                Ok(Some(stored)) => match is_same(&values[0], &stored) {
                    Ok(true) => {}
                    Ok(false) => batch.results[0] = Err(Status::Conflict),
                    Err(error) => batch.fail(0, Status::Unavailable, error),
                },
                _ if !is_last_attempt => continue,
                _ => batch.fail(0, Status::Unavailable, "the key has a value that cannot be read"),
            }
            return Ok(batch);
        }
        unreachable!("the last attempt returns")
    }
}

/// Whether the two have the same dtype, shape and bytes.
fn is_same(value: &Value<'_>, stored: &View) -> Result<bool, cuda::Error> {
    if value.len != stored.len()
        || value.layout.dtype() != stored.layout().dtype()
        || value.layout.shape() != stored.layout().shape()
    {
        return Ok(false);
    }
    let mut unread = Cursor::new(&value.segments);
    let mut scratch = vec![0; COMPARED_BYTES.min(value.len)];
    for expected in stored.chunks(COMPARED_BYTES) {
        let piece = &mut scratch[..expected.len()];
        let from: Vec<_> = unread.pieces(piece.len()).collect();
        let copied = copy_all(&from, [SegmentMut::from(&mut *piece)]);
        copied.map_err(|failures| cuda::Error::new(failures.to_string()))?;
        if piece != expected {
            return Ok(false);
        }
    }
    Ok(true)
}
