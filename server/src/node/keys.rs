//! Requests that move no payload.

use super::clear::{Clearing, begin_clear};
use super::handler::RequestHandler;
use super::refusal;
use std::convert::Infallible;
use std::time::Duration;
use tensortier_common::wire::{Edit, Reply, RequestId};
use tensortier_common::{Stat, Status};
use tensortier_storage::{KeyCheck, StoreGuard};
use tensortier_transport::Error;

impl RequestHandler<'_, '_> {
    /// Applies the write at each of `count` positions, unless an earlier send of it already has.
    /// It stops at the first that `apply` puts off, and returns the statuses so far.
    pub fn write_once<E>(
        &self,
        request_id: &RequestId,
        count: usize,
        mut apply: impl FnMut(&mut StoreGuard<'_>, KeyCheck<'_>, usize) -> Result<Status, E>,
    ) -> Result<Vec<Status>, Error> {
        // The ledger stays locked, so that no later call slips in between the check and the write.
        let mut ledger = self.session.ledger.lock();
        let Some(outcomes) = ledger.results_of(&request_id.sequence) else {
            return Ok(vec![Status::Timeout; count]);
        };
        self.with_keys(|turn, gate| {
            (0..count)
                .map_while(|at| {
                    outcomes.apply_once(request_id.first + at as u32, || apply(turn, gate, at)).ok()
                })
                .collect()
        })
    }

    /// Waits until a crash would not undo the writes that have succeeded. If that cannot be had,
    /// their outcome is unknown.
    pub async fn wait_durable(&mut self, keys: &[&[u8]], statuses: &mut [Status]) {
        // A replicated write has waited already.
        if self.replicating().is_none() {
            let safe = self.storage.wait_durable(self.namespace, keys, self.timeout).await;
            for (status, _) in
                statuses.iter_mut().zip(safe).filter(|(status, safe)| !safe && !status.is_failure())
            {
                *status = Status::Timeout;
            }
        }
    }

    pub async fn stat(&mut self, keys: &[&[u8]]) -> Result<Vec<Result<Stat, Status>>, Error> {
        let gate = self.gate();
        self.storage.stat(self.namespace, keys, &gate).await.map_err(refusal)
    }

    pub async fn exists(&mut self, keys: &[&[u8]], leading: bool) -> Result<Vec<Status>, Error> {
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
        let each = |apply: &dyn Fn(&mut StoreGuard<'_>, &[u8]) -> Status| {
            self.write_once::<Infallible>(request_id, keys.len(), |turn, gate, at| {
                Ok(gate(keys[at]).err().unwrap_or_else(|| apply(turn, keys[at])))
            })
        };
        match edit {
            Edit::Pin { ttl } => self.pin(request_id.clone(), keys, ttl, false).await,
            Edit::PinPrefix { ttl } => self.pin(request_id.clone(), keys, ttl, true).await,
            Edit::Unpin => each(&|turn, key| turn.unpin(key, owner)),
            Edit::Retract { ttl } => each(&|turn, key| turn.retract(key, owner, ttl)),
            Edit::Remove => {
                let mut statuses = match self.replicating() {
                    None => each(&|turn, key| turn.remove(key))?,
                    Some(cluster) => {
                        self.replicate(
                            cluster,
                            request_id,
                            keys.iter().map(|&key| (key, Ok(None))).collect(),
                        )
                        .await?
                    }
                };
                if !statuses.contains(&Status::Moved) {
                    self.storage.finish_removals(self.namespace, keys, &mut statuses).await;
                }
                self.wait_durable(keys, &mut statuses).await;
                Ok(statuses)
            }
        }
    }

    /// Only what the node holds can be pinned, so each stage of the keys is prepared first.
    async fn pin(
        &mut self,
        mut request_id: RequestId,
        keys: &[&[u8]],
        ttl: Duration,
        prefix: bool,
    ) -> Result<Vec<Status>, Error> {
        let gate = self.gate();
        let unprepared = self.storage.unprepared_keys(self.namespace, keys, &gate, prefix).await;
        let unprepared = unprepared.map_err(refusal)?;
        let mut unprepared = &unprepared[..];
        let mut statuses = Vec::with_capacity(keys.len());
        let mut unbroken = true;
        while statuses.len() < keys.len() {
            if !unbroken {
                unprepared = &[];
            }
            let wanted: Vec<_> = unprepared.iter().map(|&at| keys[at]).collect();
            let prepared = self.storage.prepare_reads(self.namespace, wanted.into_iter()).await;
            unprepared = &unprepared[prepared..];
            let stage = &keys[statuses.len()..unprepared.first().copied().unwrap_or(keys.len())];
            statuses.extend(self.write_once::<Infallible>(
                &request_id,
                stage.len(),
                |turn, gate, at| {
                    if let Err(status) = gate(stage[at]) {
                        return Ok(status);
                    }
                    let status = if unbroken {
                        turn.pin(stage[at], self.session.owner, ttl)
                    } else {
                        Status::NotFound
                    };
                    unbroken = status == Status::Ok || !prefix;
                    Ok(status)
                },
            )?);
            request_id.first += stage.len() as u32;
        }
        if statuses.contains(&Status::Full) {
            self.session.first_refused_pin.call_once(|| {
                tracing::warn!(
                    namespace = self.namespace.name,
                    by = self.author(),
                    "refused pins, since they would hold more than a client's share of the cache"
                )
            });
        }
        if prefix {
            // A prefix ends where its pins do, which leaves an engine the blocks before.
            let refused = statuses.iter_mut().filter(|status| **status == Status::Full);
            refused.for_each(|status| *status = Status::NotFound);
        }
        if prefix {
            let pinned = statuses.iter().take_while(|status| **status == Status::Ok).count();
            self.with_guard(|turn| turn.preload(&keys[..pinned]))?;
        }
        Ok(statuses)
    }

    pub async fn clear(
        &mut self,
        request_id: &RequestId,
        delete: bool,
        ticket: Option<u64>,
    ) -> Result<Reply, Error> {
        if let (Some(cluster), None) = (self.cluster, ticket) {
            let ticket = begin_clear(cluster, self.namespace, self.timeout).await;
            return Ok(ticket.map_or_else(|status| Reply::Statuses(vec![status]), Reply::Ticket));
        }
        let author = &self.author();
        let clearing =
            Clearing { namespace: self.namespace, delete, ticket, author, patience: self.timeout };
        let once = |step: &mut dyn FnMut(&mut StoreGuard<'_>)| {
            let statuses = self.write_once::<Infallible>(request_id, 1, |turn, _, _| {
                step(turn);
                Ok(Status::Ok)
            });
            Ok(statuses?[0])
        };
        Ok(Reply::Statuses(vec![self.node.clear(clearing, once).await?]))
    }

    pub async fn scrub(&mut self, keys: &[&[u8]]) -> Result<Reply, Error> {
        let mut statuses = Vec::with_capacity(keys.len());
        for key in keys {
            statuses.push(match self.with_guard(|turn| turn.peek(key))? {
                None => Status::NotFound,
                Some(value) if self.storage.is_intact(&value).await => Status::Ok,
                Some(value) => {
                    tracing::error!(
                        namespace = self.namespace.name,
                        key = crate::text::printable(key),
                        "a value in DRAM is damaged"
                    );
                    self.with_guard(|turn| turn.report_damage(key, &value))?;
                    // The caller's next get then succeeds.
                    self.mend(key).await;
                    Status::Corrupt
                }
            });
        }
        Ok(Reply::Statuses(statuses))
    }
}
