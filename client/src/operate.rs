//! An operator's changes to the cluster.

use crate::router::Asked;
use crate::{Client, Error, LossReport, Options};
use tensortier_common::wire::{Capabilities, Hello, Operation, Outcome, Reply, Request};

impl Client {
    /// Starts to move a node's slots to others, and returns their number. It is empty once
    /// [`Client::cluster`] shows none. It is refused if fewer nodes than `replicas` would stay.
    pub async fn drain(&self, id: &str) -> Result<u64, Error> {
        self.count(Operation::Drain { node: id.into(), force: false }).await
    }

    /// [`Client::drain`], even if the values then have fewer copies than `replicas`.
    pub async fn force_drain(&self, id: &str) -> Result<u64, Error> {
        self.count(Operation::Drain { node: id.into(), force: true }).await
    }

    /// Reverses a drain, so that the node gets its share of the slots again.
    pub async fn undrain(&self, id: &str) -> Result<(), Error> {
        self.count(Operation::Undrain { node: id.into() }).await.map(drop)
    }

    /// Changes how many copies each retained value has, and returns the previous number.
    pub async fn set_replicas(&self, replicas: u8) -> Result<u8, Error> {
        self.count(Operation::SetReplicas(replicas)).await.map(|before| before as u8)
    }

    /// What [`Client::accept_loss`] would give up. It changes nothing.
    pub async fn loss_at_stake(&self) -> Result<LossReport, Error> {
        self.loss(Operation::AssessLoss).await
    }

    /// Reopens the slots that have no complete copy, with whatever survived. Returns their number.
    pub async fn accept_loss(&self) -> Result<u64, Error> {
        self.accept_loss_up_to(u64::MAX).await
    }

    /// [`Client::accept_loss`], which is refused if more than `slots` are at stake.
    pub async fn accept_loss_up_to(&self, slots: u64) -> Result<u64, Error> {
        self.loss(Operation::AcceptLoss { at_most: slots }).await.map(|report| report.slots)
    }

    /// Rebuilds the cluster's map from the nodes' disks, after etcd was lost or restored, and returns
    /// the number of nodes. It is refused if some are not running, unless `force` is set.
    ///
    /// It connects by itself, since nodes that wait for this admit no other client.
    pub async fn recover_cluster(
        addresses: &[impl AsRef<str> + Sync],
        options: Options,
        force: bool,
    ) -> Result<u64, Error> {
        let hello =
            Hello { management: true, create: false, ..options.budget().and(options.hello())? };
        let client = Self::connect_with(addresses, options, hello).await?;
        client.count(Operation::Recover { force }).await
    }

    async fn count(&self, operation: Operation) -> Result<u64, Error> {
        match self.operate(operation).await? {
            Outcome::Count(count) => Ok(count),
            Outcome::Loss(_) => Err(Error::Refused("the node answered another command".into())),
        }
    }

    async fn loss(&self, operation: Operation) -> Result<LossReport, Error> {
        match self.operate(operation).await? {
            Outcome::Loss(report) => Ok(report),
            Outcome::Count(_) => Err(Error::Refused("the node answered another command".into())),
        }
    }

    async fn operate(&self, operation: Operation) -> Result<Outcome, Error> {
        if !self.router().seed.peer.welcome().capabilities.has(Capabilities::OPERATE) {
            return Err(Error::Refused("the node's release does not take this command".into()));
        }
        match self.ask(Asked::Any, Request::Operate(operation)).await? {
            Reply::Operated(outcome) => outcome.map_err(|error| Error::Refused(error.0)),
            _ => unreachable!("checked on arrival"),
        }
    }
}
