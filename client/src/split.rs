//! One call in a cluster. `tensortier_cluster::routing` decides where its keys go, and this carries them.

use crate::call::{Attempt, Caller, Interruption, Part};
use crate::ops::Operation;
use crate::router::{Outcome, Router};
use crate::{Batch, Error, NamespaceKind};
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::routing::{self, Call, Delivery, Finished, Nodes, Results, Routes};
use tensortier_common::cluster::NodeNumber;
use tensortier_common::wire::RequestId;
use tokio::time::{Instant, timeout};

struct Split<'a, O> {
    router: &'a Router,
    operation: &'a O,
    /// The whole call's stamp, if its writes are replicated.
    origin: Option<&'a RequestId>,
    start: Instant,
    deadline: Option<Duration>,
}

pub async fn run<O: Operation>(
    router: &Router,
    operation: &O,
    deadline: Option<Duration>,
) -> Result<Outcome<O::Output>, Error> {
    let start = Instant::now();
    let keys = operation.keys();
    let mut turn = None;
    if router.kind() == NamespaceKind::Retained && operation.writes() {
        turn = timeout(deadline.unwrap_or(Duration::MAX), router.turns.take::<O>(true)).await.ok();
        if turn.is_none() {
            let mut batch = Batch::unanswered(keys.len());
            batch.expire(0..keys.len() as u32, deadline);
            return Ok(Outcome { batch, node_failed: false });
        }
    }
    let origin = turn.as_ref().and_then(|turn| turn.request_id.as_ref());
    let call = Call {
        namespace: &router.options.namespace,
        kind: router.kind(),
        keys,
        writes: operation.writes(),
        timeout: router.options.timeout,
        deadline: deadline.and_then(|limit| start.checked_add(limit)),
    };
    let split = Split { router, operation, origin, start, deadline };
    let Finished { results, overdue, deadline_passed } = routing::run(&split, call).await?;
    let mut batch = Batch { results: results.each, cause: results.cause };
    if !overdue.is_empty() {
        batch.expire(overdue.into_iter(), deadline);
    }
    Ok(Outcome { batch, node_failed: !deadline_passed })
}

impl<O: Operation> Nodes for Split<'_, O> {
    type Output = O::Output;
    type Attempt = (Arc<Caller>, Attempt<O::Output>);
    type Error = Error;

    fn routes(&self) -> Arc<Routes> {
        self.router.routes().expect("it is a cluster")
    }

    async fn refresh(&self, knowing: Option<NodeNumber>, failing: &[NodeNumber]) {
        self.router.refresh(knowing, failing).await;
    }

    async fn send(&self, part: routing::Part<'_>) -> Result<Self::Attempt, Error> {
        let routing::Part { map, node, indices, first_epoch } = part;
        let caller = self.router.caller(map, node)?;
        let part =
            Part { indices: Some(indices), origin: self.origin, epoch: map.epoch, first_epoch };
        let left = self.deadline.map(|limit| limit.saturating_sub(self.start.elapsed()));
        let replaced = self.router.until_replaced(map, node);
        let attempt = caller.run(self.operation, part, left, replaced).await?;
        Ok((caller, attempt))
    }

    fn conclude(
        &self,
        (caller, attempt): Self::Attempt,
        indices: &[u32],
        results: &mut Results<O::Output>,
    ) -> Delivery {
        let failed =
            matches!(&attempt.stopped, Some(Interruption::Node(error)) if !error.is_local());
        let delivery = Delivery {
            resent: attempt.resent().into(),
            deadline_passed: matches!(attempt.stopped, Some(Interruption::Deadline)),
            failing_for: failed.then(|| caller.failing_for()),
        };
        let mut batch =
            Batch { results: std::mem::take(&mut results.each), cause: results.cause.take() };
        caller.conclude(self.operation, Some(indices), attempt, self.deadline, &mut batch);
        *results = Results { each: batch.results, cause: batch.cause };
        delivery
    }

    fn refusal(error: &Error) -> Option<String> {
        if let Error::Refused(why) = error { Some(why.clone()) } else { None }
    }
}
