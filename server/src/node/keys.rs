//! The requests that move no payload, and the deduplication of writes that are not replicated.

use super::clear::{ClearRequest, take_ticket};
use super::errors::refusal;
use super::handler::RequestHandler;
use std::convert::Infallible;
use std::time::Duration;
use tensortier_common::wire::{Edit, Place, Purpose, Reply, RequestId};
use tensortier_common::{LeaseId, NamespaceKind, Stat, Status};
use tensortier_storage::{KeyCheck, StoreGuard};
use tensortier_transport::Error;
use tokio::time::timeout;

impl RequestHandler<'_, '_> {
    /// Calls `apply` with each position from 0 to `count`, and returns the statuses. A write that an
    /// earlier send of the request has applied gets its recorded status instead, and all writes of
    /// an abandoned call get `Timeout`. An `Err` from `apply` postpones that write and the later
    /// ones, so fewer statuses are returned.
    pub fn write_once<E>(
        &self,
        request_id: &RequestId,
        count: usize,
        mut apply: impl FnMut(&mut StoreGuard<'_>, KeyCheck<'_>, usize) -> Result<Status, E>,
    ) -> Result<Vec<Status>, Error> {
        // The entry stays locked, so that no later call can come between the check and the write.
        let mut dedup = self.session.dedup.lock();
        self.with_keys(|guard, check_key| {
            let Some(results) = dedup.results_of(&request_id.sequence) else {
                return vec![Status::Timeout; count];
            };
            let write = |at| {
                results
                    .apply_once(request_id.first + at as u32, || apply(guard, check_key, at))
                    .ok()
            };
            let statuses = (0..count).map_while(write).collect();
            self.session.save_dedup(guard, &dedup, self.timeout);
            statuses
        })
    }

    /// Waits until a crash would not undo the writes that have succeeded. Where that takes too long,
    /// the outcome is unknown, so the status becomes `Timeout`.
    pub async fn wait_synced(&mut self, keys: &[&[u8]], statuses: &mut [Status]) {
        // A replicated write has waited already.
        if self.replicating().is_some() {
            return;
        }
        let synced = self.storage.wait_synced(self.namespace, keys, self.timeout).await;
        for (status, is_synced) in statuses.iter_mut().zip(synced) {
            if !is_synced && !status.is_failure() {
                *status = Status::Timeout;
            }
        }
    }

    pub async fn stat(&mut self, keys: &[&[u8]]) -> Result<Vec<Result<Stat, Status>>, Error> {
        let gate = self.gate();
        self.storage.stat(self.namespace, keys, &gate, false).await.map_err(refusal)
    }

    pub async fn exists(&mut self, keys: &[&[u8]], leading: bool) -> Result<Vec<Status>, Error> {
        if leading && self.namespace.kind == NamespaceKind::Cache {
            let status = |place| match place {
                Ok(Place::At(_) | Place::Described(_)) => Status::Ok,
                Ok(Place::Missing(_)) => Status::NotFound,
                Err(status) => status,
            };
            let places = self.look_up(keys, Purpose::Match, None).await?;
            return Ok(places.into_iter().map(status).collect());
        }
        let gate = self.gate();
        self.storage.exists(self.namespace, keys, &gate, leading).await.map_err(refusal)
    }

    pub async fn edit(
        &mut self,
        request_id: &RequestId,
        edit: Edit,
        keys: &[&[u8]],
    ) -> Result<Vec<Status>, Error> {
        let owner = self.session.owner;
        match edit {
            Edit::Pin { ttl } => self.pin(request_id.clone(), keys, ttl, false).await,
            Edit::PinPrefix { ttl } => self.pin(request_id.clone(), keys, ttl, true).await,
            Edit::Unpin => self.edit_each(request_id, keys, |guard, key| guard.unpin(key, owner)),
            Edit::Retract { ttl } => {
                self.edit_each(request_id, keys, |guard, key| guard.retract(key, owner, ttl))
            }
            Edit::Remove => self.remove(request_id, keys).await,
        }
    }

    /// Applies `edit` once to each key that this node answers for.
    fn edit_each(
        &self,
        request_id: &RequestId,
        keys: &[&[u8]],
        edit: impl Fn(&mut StoreGuard<'_>, &[u8]) -> Status,
    ) -> Result<Vec<Status>, Error> {
        self.write_once::<Infallible>(request_id, keys.len(), |guard, check_key, at| {
            Ok(check_key(keys[at]).err().unwrap_or_else(|| edit(guard, keys[at])))
        })
    }

    async fn remove(
        &mut self,
        request_id: &RequestId,
        keys: &[&[u8]],
    ) -> Result<Vec<Status>, Error> {
        if let Some(cluster) = self.pooling() {
            // A resent removal must not take what another client has put since.
            let mut statuses = self.write_once(request_id, keys.len(), |_, _, _| Err(()))?;
            let call = self.cache_call(request_id)?;
            let recorded = statuses.len();
            if recorded < keys.len() {
                let name = self.namespace.name;
                statuses.extend(
                    cluster.remove_cached(name, &keys[recorded..], &call, self.timeout).await,
                );
            }
            return self
                .write_once::<Infallible>(request_id, keys.len(), |_, _, at| Ok(statuses[at]));
        }
        let split_values = self.with_guard(|guard| guard.leases_of_heads(keys))?;
        let mut statuses = match self.replicating() {
            None => self.edit_each(request_id, keys, |guard, key| guard.remove(key))?,
            Some(cluster) => {
                let removals = keys.iter().map(|&key| (key, Ok(None))).collect();
                self.replicate(cluster, request_id, removals).await?.statuses().await
            }
        };
        // After `Moved`, the client sends the removal again with a newer map.
        if !statuses.contains(&Status::Moved) {
            self.storage.finish_removals(self.namespace, keys, &mut statuses).await;
        }
        self.wait_synced(keys, &mut statuses).await;
        if !split_values.is_empty() {
            self.review_briefly(&split_values).await;
        }
        Ok(statuses)
    }

    /// Frees the values of the leases that are unused, so that the client's next put finds the room. It
    /// does not wait long for a node that is silent, which does that later by itself.
    pub async fn review_briefly(&mut self, leases: &[LeaseId]) {
        let _ = timeout(self.timeout / 4, Box::pin(self.node.review_everywhere(leases))).await;
    }

    /// Pins the keys, or with `prefix` only those before the first that cannot be pinned.
    ///
    /// The storage may have to fetch a value before it can be pinned, and fetches only so many at a
    /// time. So the keys are taken in groups, and each is pinned before the next is fetched.
    async fn pin(
        &mut self,
        mut request_id: RequestId,
        keys: &[&[u8]],
        ttl: Duration,
        prefix: bool,
    ) -> Result<Vec<Status>, Error> {
        // In a cluster, the client has looked the keys up first.
        if self.cluster.is_none() && self.namespace.kind == NamespaceKind::Cache {
            self.look_up(keys, if prefix { Purpose::Match } else { Purpose::Pin }, None).await?;
        }
        let owner = self.session.owner;
        let gate = self.gate();
        let unprepared = self.storage.unprepared_keys(self.namespace, keys, &gate, prefix).await;
        let unprepared = unprepared.map_err(refusal)?;
        // The positions of the keys that are still to be fetched.
        let mut unprepared = &unprepared[..];
        let mut statuses = Vec::with_capacity(keys.len());
        let mut prefix_has_ended = false;
        while statuses.len() < keys.len() {
            if prefix_has_ended {
                unprepared = &[];
            }
            let wanted: Vec<_> = unprepared.iter().map(|&at| keys[at]).collect();
            let prepared = self.prepare_reads(wanted.into_iter()).await;
            unprepared = &unprepared[prepared..];
            let group = &keys[statuses.len()..unprepared.first().copied().unwrap_or(keys.len())];
            let pinned =
                self.write_once::<Infallible>(&request_id, group.len(), |guard, check_key, at| {
                    let key = group[at];
                    if let Err(status) = check_key(key) {
                        return Ok(status);
                    }
                    let status = if prefix_has_ended {
                        Status::NotFound
                    } else {
                        guard.pin(key, owner, ttl)
                    };
                    prefix_has_ended = prefix && status != Status::Ok;
                    Ok(status)
                })?;
            statuses.extend(pinned);
            request_id.first += group.len() as u32;
        }
        if statuses.contains(&Status::Full) {
            self.session.refused_pin_warning.call_once(|| {
                tracing::warn!(
                    namespace = self.namespace.name,
                    by = self.author(),
                    "refused pins, since they would hold more than a client's share of the cache"
                )
            });
        }
        if prefix {
            // A refused pin ends the prefix as a miss does, so the caller can still use the keys
            // before it.
            let refused = statuses.iter_mut().filter(|status| **status == Status::Full);
            refused.for_each(|status| *status = Status::NotFound);
        }
        if self.storage.is_persistent() {
            let pinned = keys.iter().zip(&statuses).filter(|(_, status)| **status == Status::Ok);
            let pinned: Vec<_> = pinned.map(|(&key, _)| key).collect();
            self.with_guard(|guard| guard.preload(&pinned))?;
        }
        Ok(statuses)
    }

    /// Clears the namespace. In a cluster, a request without a ticket only gets one, and the client
    /// then asks again with it.
    pub async fn clear(
        &mut self,
        request_id: &RequestId,
        delete: bool,
        ticket: Option<u64>,
    ) -> Result<Reply, Error> {
        if let (Some(cluster), None) = (self.cluster, ticket) {
            let ticket = take_ticket(cluster, self.namespace, self.timeout).await;
            return Ok(ticket.map_or_else(|status| Reply::Statuses(vec![status]), Reply::Ticket));
        }
        let author = &self.author();
        let request =
            ClearRequest { namespace: self.namespace, delete, ticket, author, limit: self.timeout };
        let run_once = |step: &mut dyn FnMut(&mut StoreGuard<'_>)| {
            let statuses = self.write_once::<Infallible>(request_id, 1, |guard, _, _| {
                step(guard);
                Ok(Status::Ok)
            });
            Ok(statuses?[0])
        };
        Ok(Reply::Statuses(vec![self.node.clear(request, run_once).await?]))
    }

    /// Verifies the checksums of values that a client has found damaged. The status is `Corrupt` if
    /// the node's copy is damaged too.
    pub async fn scrub(&mut self, keys: &[&[u8]]) -> Result<Reply, Error> {
        let mut statuses = Vec::with_capacity(keys.len());
        for key in keys {
            statuses.push(match self.with_guard(|guard| guard.peek(key))? {
                None => Status::NotFound,
                Some(value) if self.storage.is_intact(&value).await => {
                    self.node.section_tables.forget(&value);
                    Status::Ok
                }
                Some(value) => {
                    tracing::error!(
                        namespace = self.namespace.name,
                        key = crate::text::printable(key),
                        "a value in DRAM is damaged"
                    );
                    self.with_guard(|guard| guard.report_damage(key, &value))?;
                    // If another node has a good copy, the client's next get succeeds.
                    self.repair(key).await;
                    Status::Corrupt
                }
            });
        }
        Ok(Reply::Statuses(statuses))
    }
}
