//! Requests that move no payload.

use super::conversation::Conversation;
use std::convert::Infallible;
use std::num::NonZeroUsize;
use tensortier_common::wire::{Edit, Reply, Stamp};
use tensortier_common::{Status, chunks};
use tensortier_platform::{Cursor, checksum};
use tensortier_storage::{Turn, Value};
use tensortier_transport::Error;

const SCRUB_STEP_BYTES: NonZeroUsize = NonZeroUsize::new(8 << 20).unwrap();

impl Conversation<'_, '_> {
    pub fn each<T>(
        &self,
        keys: &[&[u8]],
        mut ask: impl FnMut(&mut Turn<'_>, &[u8]) -> T,
    ) -> Result<Vec<T>, Error> {
        self.with_turn(|turn| keys.iter().map(|key| ask(turn, key)).collect())
    }

    /// Applies the write at each of `count` positions, unless an earlier send of it already has.
    /// It stops at the first that `apply` puts off, and returns the statuses so far.
    pub fn write_once<E>(
        &self,
        stamp: &Stamp,
        count: usize,
        mut apply: impl FnMut(&mut Turn<'_>, usize) -> Result<Status, E>,
    ) -> Result<Vec<Status>, Error> {
        // The ledger stays locked, so that no later call slips in between the check and the write.
        let mut ledger = self.session.ledger.lock();
        let Some(outcomes) = ledger.call(stamp) else { return Ok(vec![Status::Timeout; count]) };
        self.with_turn(|turn| {
            (0..count)
                .map_while(|at| outcomes.once(stamp.first + at as u32, || apply(turn, at)).ok())
                .collect()
        })
    }

    pub fn edit(&self, stamp: &Stamp, edit: Edit, keys: &[&[u8]]) -> Result<Reply, Error> {
        let (owner, mut unbroken) = (self.session.owner, true);
        let statuses = self.write_once::<Infallible>(stamp, keys.len(), |turn, at| {
            Ok(match edit {
                Edit::Remove => turn.remove(keys[at]),
                Edit::Pin { ttl } => turn.pin(keys[at], owner, ttl),
                Edit::PinPrefix { ttl } if unbroken => {
                    let status = turn.pin(keys[at], owner, ttl);
                    unbroken = status == Status::Ok;
                    status
                }
                Edit::PinPrefix { .. } => Status::NotFound,
                Edit::Retract { ttl } => turn.retract(keys[at], owner, ttl),
                Edit::Unpin => turn.unpin(keys[at], owner),
            })
        });
        statuses.map(Reply::Statuses)
    }

    pub async fn clear(&mut self, stamp: &Stamp, delete: bool) -> Result<Reply, Error> {
        let statuses = self.write_once::<Infallible>(stamp, 1, |turn, _| {
            turn.clear(delete);
            Ok(Status::Ok)
        })?;
        self.node.tidy().await;
        Ok(Reply::Statuses(statuses))
    }

    pub async fn scrub(&mut self, keys: &[&[u8]]) -> Result<Reply, Error> {
        let mut statuses = Vec::with_capacity(keys.len());
        for key in keys {
            statuses.push(match self.with_turn(|turn| turn.peek(key))? {
                None => Status::NotFound,
                Some(value) if self.is_intact(&value).await => Status::Ok,
                Some(value) => {
                    tracing::error!(
                        namespace = self.namespace.name,
                        key = crate::text::printable(key),
                        "a value in DRAM is damaged"
                    );
                    self.with_turn(|turn| turn.report_damage(key, &value))?;
                    Status::Corrupt
                }
            });
        }
        Ok(Reply::Statuses(statuses))
    }

    async fn is_intact(&self, value: &Value) -> bool {
        let spans: Vec<_> = self.node.spans(&value.block).collect();
        let (mut unread, mut sum) = (Cursor::new(&spans), 0);
        for step in chunks(value.block.size() as usize, SCRUB_STEP_BYTES) {
            sum = unread
                .pieces(step.len())
                .fold(sum, |sum, piece| checksum::append(sum, piece.into()));
            tokio::task::yield_now().await;
        }
        sum == value.checksum
    }
}
