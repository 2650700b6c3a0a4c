//! Simulated clients, which route their calls with the real client's logic, and a mock of the
//! server's request handler, which passes each call to its node.

use crate::network::{CALL_TIMEOUT, Reply, fill_block, read_block};
use crate::world::{Node, Sim};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::Map;
use tensortier_cluster::node::{Caller, Name, Payload, Write};
use tensortier_cluster::routing::{self, Call, Delivery, Nodes, Part, Results, Routes};
use tensortier_common::cluster::{NodeNumber, key_hash};
use tensortier_common::wire::Sequence;
use tensortier_common::wire::{GetItem, WriteOptions};
use tensortier_common::{Layout, NamespaceKind, Status};
use tensortier_platform::checksum;
use tensortier_storage::{Lookup, Namespace, Value};
use tokio::time::{Instant, timeout};

pub const NAMESPACE: Namespace = Namespace { name: "n", kind: NamespaceKind::Retained };

/// Bytes that occur only in this value, so a test can find the value on a simulated disk.
pub fn signature(value: u32) -> Vec<u8> {
    format!("<value {value}>").into_bytes()
}

fn content(value: u32) -> Vec<u8> {
    let mut bytes = [&value.to_le_bytes()[..], &signature(value)].concat();
    bytes.resize(32 + value as usize % 7 * 100, value as u8);
    bytes
}

#[derive(Debug, Clone, Copy)]
pub enum Action {
    Get,
    Remove,
    /// Puts the value `first + index` under the key at each index.
    Put {
        first: u32,
        durable: bool,
    },
}

/// One key's result. A miss and a successful write are both `Ok(None)`.
type Found = Result<Option<u32>, Status>;

async fn read_once(node: &Node, key: &[u8]) -> Result<Value, Status> {
    let item = GetItem::any(key);
    let lookup = {
        let state = node.state();
        state.serves(NAMESPACE.name, key_hash(NAMESPACE.name, key), Instant::now())?;
        node.storage().with_guard(NAMESPACE, |guard| guard.get(&item, |_| true))
    };
    match lookup {
        Ok(Ok(Some(Lookup::Ready(value)))) => value,
        Ok(Ok(Some(Lookup::Loading(mut loading)))) => {
            loading.finished().await;
            loading.outcome().unwrap()
        }
        _ => Err(Status::Timeout),
    }
}

/// Reads a key as the server does: a value that cannot be read is repaired, and read again.
async fn read(node: &Node, key: &[u8]) -> Found {
    if !node.until_readable(NAMESPACE.name, &[key]).await {
        return Err(Status::Unavailable);
    }
    let mut found = read_once(node, key).await;
    if let (Err(Status::Corrupt | Status::Unavailable), Some(map)) = (&found, node.map())
        && node.repair_value(&name_in(&map, key)).await
    {
        found = read_once(node, key).await;
    }
    let bytes = match found {
        Err(Status::NotFound) => return Ok(None),
        found => read_block(&found?.block),
    };
    let value = u32::from_le_bytes(*bytes.first_chunk().unwrap());
    assert!(bytes == content(value), "a read has returned wrong bytes");
    Ok(Some(value))
}

pub fn name_in(map: &Map, key: &[u8]) -> Name {
    Name {
        namespace: NAMESPACE.name.into(),
        generation: map.generation(NAMESPACE.name),
        key: key.into(),
    }
}

/// Handles one request at a node. Each key comes with its index in the client's call.
async fn serve(
    node: Node,
    caller: Caller,
    action: Action,
    keys: Vec<(u32, Vec<u8>)>,
) -> Vec<Found> {
    let mut results = Vec::new();
    let mut writes = Vec::new();
    let Some(map) = node.map() else { return vec![Err(Status::Unavailable); keys.len()] };
    for (index, key) in &keys {
        let value = match action {
            Action::Get => {
                results.push(read(&node, key).await);
                continue;
            }
            Action::Remove => None,
            Action::Put { first, durable } => {
                let bytes = content(first + index);
                let Ok(block) =
                    node.storage().reserve(NAMESPACE, key, bytes.len() as u64, CALL_TIMEOUT).await
                else {
                    return vec![Err(Status::Full); keys.len()];
                };
                let block = fill_block(block, &bytes);
                let value = Value {
                    block,
                    layout: Layout::default(),
                    checksum: checksum::of([&bytes[..]]),
                };
                Some(Payload::new(value, WriteOptions { durable, ..WriteOptions::default() }))
            }
        };
        writes.push(Write { name: name_in(&map, key), value, index: Some(*index) });
    }
    if !writes.is_empty() {
        let statuses = node.write(caller, writes).await;
        results.extend(
            statuses.into_iter().map(|it| if it.is_failure() { Err(it) } else { Ok(None) }),
        );
    }
    results
}

pub struct Client {
    sim: Arc<Sim>,
    pub id: u128,
    calls: Mutex<u64>,
    routes: Mutex<Arc<Routes>>,
    /// For each incarnation whose latest call failed, when its calls began to fail.
    failing: Mutex<BTreeMap<u128, Instant>>,
}

/// One call of a client, as routing sees it.
struct Request<'a> {
    client: &'a Client,
    call: u64,
    action: Action,
    keys: &'a [&'a [u8]],
    deadline: Option<Instant>,
}

impl Client {
    pub fn new(sim: &Arc<Sim>, id: u128) -> Self {
        let routes = Mutex::new(Routes::new((*sim.map().unwrap()).clone()));
        Self { sim: sim.clone(), id, calls: Mutex::new(0), routes, failing: Mutex::default() }
    }

    pub async fn call(
        &self,
        action: Action,
        keys: &[&[u8]],
        deadline: Option<Duration>,
    ) -> Vec<Found> {
        let call = {
            let mut calls = self.calls.lock();
            *calls += 1;
            *calls
        };
        let deadline = deadline.map(|limit| Instant::now() + limit);
        let request = Request { client: self, call, action, keys, deadline };
        let writes = !matches!(action, Action::Get);
        let namespace = NAMESPACE.name;
        let call = Call {
            namespace,
            recipients: routing::Recipients::Primaries,
            keys,
            writes,
            timeout: 2 * self.sim.shape.lease,
            deadline,
        };
        let Ok(finished) = routing::run(&request, call).await;
        finished
            .results
            .each
            .into_iter()
            .map(|it| it.or_else(|it| if it.is_failure() { Err(it) } else { Ok(None) }))
            .collect()
    }
}

impl Nodes for Request<'_> {
    type Output = Option<u32>;
    /// The node's incarnation, and its reply. `None` means that the deadline has passed.
    type Attempt = (u128, Option<Reply<Vec<Found>>>);
    type Error = Infallible;

    fn routes(&self) -> Arc<Routes> {
        self.client.routes.lock().clone()
    }

    async fn refresh(&self, _: Option<NodeNumber>, _: &[NodeNumber]) {
        let sim = &self.client.sim;
        tokio::time::sleep(sim.millis(100)).await;
        let mut routes = self.client.routes.lock();
        let maps = [sim.any_host(), sim.any_host()].map(|host| sim.node(host)?.map());
        if let Some(map) = maps
            .into_iter()
            .flatten()
            .max_by_key(|it| it.epoch)
            .filter(|it| it.epoch > routes.map.epoch)
        {
            *routes = Routes::new((*map).clone());
        }
    }

    async fn send(&self, part: Part<'_>) -> Result<Self::Attempt, Infallible> {
        let caller = Caller {
            client: self.client.id,
            sequence: Sequence { call: self.call, running: Vec::new() },
            first_epoch: part.first_epoch,
            memory: Duration::from_secs(600),
        };
        let keys: Vec<_> =
            part.indices.iter().map(|&it| (it, self.keys[it as usize].to_vec())).collect();
        let action = self.action;
        let member = &part.map.nodes[&part.node];
        let reply =
            self.client.sim.request(None, member, 1, move |node| serve(node, caller, action, keys));
        let left = self.deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
        Ok((member.incarnation, timeout(left, reply).await.ok()))
    }

    fn conclude(
        &self,
        (node, reply): Self::Attempt,
        indices: &[u32],
        results: &mut Results<Option<u32>>,
    ) -> Delivery {
        let mut failing = self.client.failing.lock();
        let mut delivery = Delivery { deadline_passed: reply.is_none(), ..Delivery::default() };
        let found = match reply {
            Some(Reply::Answered(found)) => {
                failing.remove(&node);
                found
            }
            None => vec![Err(Status::Timeout); indices.len()],
            Some(failure) => {
                delivery.failing_for =
                    Some(failing.entry(node).or_insert_with(Instant::now).elapsed());
                let status = if matches!(failure, Reply::Refused) {
                    Status::Unavailable
                } else {
                    Status::Timeout
                };
                vec![Err(status); indices.len()]
            }
        };
        for (&index, found) in indices.iter().zip(found) {
            results.each[index as usize] = found;
        }
        delivery
    }

    fn refusal(_: &Infallible) -> Option<String> {
        None
    }
}
