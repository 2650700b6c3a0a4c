//! One run: clients work while faults are injected, then the faults end, the cluster must heal, and
//! the history is checked.

use crate::checks::{Failure, History, OPERATOR, Record};
use crate::client::{Action, Client, NAMESPACE, signature};
use crate::world::{Flaw, Shape, Sim, simulate};
use futures_util::future::join_all;
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tensortier_cluster::Map;
use tensortier_cluster::history::Access;
use tensortier_common::Status;
use tensortier_common::cluster::key_hash;
use tensortier_common::wire::Operation;
use tokio::time::{Instant, sleep};

pub const LEASE: Duration = Duration::from_secs(2);
pub const KEYS: u8 = 10;
/// These keys are put only once, so they test copies that no later write refreshes.
const COLD_KEYS: std::ops::Range<u8> = 6..KEYS;

/// How often each kind of event has happened.
#[derive(Debug, Default)]
pub struct Coverage(BTreeMap<&'static str, u64>);

impl Coverage {
    pub fn add(&mut self, other: &Self) {
        for (what, count) in &other.0 {
            *self.0.entry(what).or_default() += count;
        }
    }

    pub fn get(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }
}

pub struct Outcome {
    pub verdict: Result<(), Failure>,
    pub coverage: Coverage,
    /// The key and the two ticks of each record, for checking that a seed replays exactly.
    pub trace: Vec<(u8, i64, i64)>,
}

/// The state of one run, which its clients and faults share.
pub struct Run {
    pub sim: Arc<Sim>,
    /// Keys below this are put without `durable`.
    first_durable: u8,
    clock: Mutex<i64>,
    records: Mutex<Vec<Record>>,
    coverage: Mutex<Coverage>,
    /// The one host whose disk may be destroyed or corrupted. With two replicas, a second such host
    /// could lose any value.
    damaged_host: Mutex<Option<usize>>,
    loses_etcd: Mutex<bool>,
    /// The hosts whose disk has been destroyed.
    pub destroyed: Mutex<BTreeSet<usize>>,
    /// Each host and value for which the bytes on disk have been corrupted.
    pub corrupted: Mutex<BTreeSet<(usize, u32)>>,
    /// Whether an operator has run `accept-loss` while faults were still being injected.
    pub accepted_loss: Mutex<bool>,
}

impl Run {
    /// Advances the logical clock. Ticks also serve as unique values to put, and the step of four
    /// leaves room for a batch.
    pub fn tick(&self) -> i64 {
        let mut clock = self.clock.lock();
        *clock += 4;
        *clock
    }

    pub fn count(&self, what: &'static str) {
        *self.coverage.lock().0.entry(what).or_default() += 1;
    }

    /// Whether this host's disk may be destroyed or corrupted, and if so reserves that for it. With
    /// `again`, an earlier corruption of the same disk is no obstacle. A run never has both this
    /// and a loss of etcd, because a node with a new disk would found a new cluster in the empty
    /// etcd.
    pub fn may_damage_disk(&self, host: usize, again: bool) -> bool {
        let mut damaged_host = self.damaged_host.lock();
        let is_first = damaged_host.is_none();
        !*self.loses_etcd.lock()
            && *damaged_host.get_or_insert(host) == host
            && (is_first || again)
            && self.destroyed.lock().is_empty()
    }

    pub fn may_lose_etcd(&self) -> bool {
        self.damaged_host.lock().is_none() && !std::mem::replace(&mut self.loses_etcd.lock(), true)
    }

    /// The values of each key's last two puts, including puts that timed out.
    pub fn values(&self) -> Vec<u32> {
        let records = self.records.lock();
        let put =
            |record: &Record| if let Access::Write(value) = record.access { value } else { None };
        let of_key =
            |key| records.iter().rev().filter(move |it| it.key == key).filter_map(put).take(2);
        (0..KEYS).flat_map(of_key).collect()
    }

    /// The hosts whose disk holds the value.
    fn holders(&self, value: u32) -> impl Iterator<Item = usize> {
        let holds = move |&host: &usize| {
            self.sim.host(host).disk.as_ref().is_some_and(|it| it.holds(&signature(value)))
        };
        (0..self.sim.shape.nodes).filter(holds)
    }

    /// Notes which disks hold the latest values now.
    pub fn record_holders(&self) {
        let values = self.values();
        for record in self.records.lock().iter_mut().filter(|it| it.key >= self.first_durable) {
            if let Access::Write(Some(value)) = record.access
                && values.contains(&value)
            {
                record.held_by.extend(self.holders(value));
            }
        }
    }

    pub fn record_clear(&self, called: i64, acknowledged: bool) {
        let returned = self.tick();
        self.sim.note(format_args!("clear {called}..{returned}: {acknowledged}"));
        let record = |key| {
            let access = Access::Write(None);
            Record {
                client: OPERATOR,
                key,
                access,
                called,
                returned,
                acknowledged,
                held_by: BTreeSet::new(),
            }
        };
        self.records.lock().extend((0..KEYS).map(record));
    }

    /// Makes a client's call, and records each key's operation unless it certainly had no effect.
    async fn call(
        &self,
        client: &Client,
        action: Action,
        keys: &[u8],
        deadline: Option<Duration>,
    ) -> Vec<Result<Option<u32>, Status>> {
        let called = self.tick();
        let results = client.call(action, &keys.chunks(1).collect::<Vec<_>>(), deadline).await;
        let returned = self.tick();
        self.sim.note(format_args!(
            "client {} {called}..{returned}: {action:?} {keys:?} {results:?}",
            client.id
        ));
        for ((&key, result), index) in keys.iter().zip(&results).zip(0..) {
            let mut held_by = BTreeSet::new();
            let access = match (action, result) {
                (Action::Get, Ok(found)) => Access::Read(*found),
                (Action::Remove, Ok(_) | Err(Status::Timeout)) => Access::Write(None),
                (Action::Put { first, durable }, Ok(_) | Err(Status::Timeout)) => {
                    if durable && result.is_ok() {
                        held_by.extend(self.holders(first + index));
                    }
                    Access::Write(Some(first + index))
                }
                _ => continue,
            };
            let acknowledged = result.is_ok();
            if acknowledged && matches!(access, Access::Write(_)) {
                self.count("acknowledged writes");
            }
            self.records.lock().push(Record {
                client: client.id,
                key,
                access,
                called,
                returned,
                acknowledged,
                held_by,
            });
        }
        results
    }

    fn put(&self, key: u8) -> Action {
        Action::Put { first: self.tick() as u32, durable: key >= self.first_durable }
    }

    /// One client's loop of random calls.
    async fn work(&self, id: u128, until: Instant) {
        let sim = &self.sim;
        let client = Client::new(sim, id);
        while Instant::now() < until {
            // Both keys of a pair are durable, or neither is.
            let key = sim.draw(COLD_KEYS.start.into()) as u8;
            let mut keys = if sim.draw(3) == 0 { vec![key, key ^ 1] } else { vec![key] };
            let action = match sim.draw(10) {
                0..4 => self.put(key),
                4 => Action::Remove,
                5 => {
                    keys = COLD_KEYS.collect();
                    Action::Get
                }
                _ => Action::Get,
            };
            let deadline = (sim.draw(2) == 0).then(|| sim.millis(1500));
            self.call(&client, action, &keys, deadline).await;
            sleep(sim.millis(if sim.draw(20) == 0 { 3000 } else { 250 })).await;
        }
    }

    /// Waits until all nodes are healthy members, and `is_done` holds.
    pub async fn until_healthy(&self, limit: Duration, is_done: impl Fn(&Map) -> bool) -> bool {
        let deadline = Instant::now() + limit;
        let sim = &self.sim;
        while Instant::now() < deadline {
            let is_current = |map: &Map, host| {
                sim.node(host).is_some_and(|it| {
                    it.state().is_member() && it.map().unwrap().epoch == map.epoch
                })
            };
            if let Some(map) = sim.map()
                && (0..sim.shape.nodes).all(|host| is_current(&map, host))
                && map.nodes.values().all(|member| member.is_healthy())
                && map.clears.is_empty()
                && is_done(&map)
            {
                return true;
            }
            if (0..sim.shape.nodes)
                .any(|host| sim.node(host).is_some_and(|it| it.state().refusal().is_some()))
            {
                sim.operate(Operation::Recover { force: false }).await;
            }
            sleep(Duration::from_millis(200)).await;
        }
        false
    }

    /// Waits until all keys are available again. That may take `accept-loss` only if copies have
    /// been destroyed.
    async fn heal(&self) -> Result<(), Failure> {
        let is_available = |map: &Map| map.report().unavailable_slots == 0;
        // Messages that are still in flight arrive within this time.
        sleep(2 * LEASE).await;
        if !self.until_healthy(20 * LEASE, |_| true).await {
            return Err(Failure::NotHealed);
        }
        if self.until_healthy(3 * LEASE, is_available).await {
            return Ok(());
        }
        if self.sim.shape.has_disks && self.destroyed.lock().is_empty() {
            return Err(Failure::NeedsOperator);
        }
        self.count("runs that need accept-loss");
        self.sim.operate(Operation::AcceptLoss { at_most: u64::MAX }).await;
        self.until_healthy(10 * LEASE, is_available).await.then_some(()).ok_or(Failure::NotHealed)
    }

    /// Heals the cluster, reads every key, and checks the histories. Last, the cluster must repair
    /// all its slots.
    async fn check(&self) -> Result<(), Failure> {
        let given_up = if *self.accepted_loss.lock() {
            self.sim.etcd.lock().salvaged.clone()
        } else {
            BTreeSet::new()
        };
        self.heal().await?;
        let client = Client::new(&self.sim, 100);
        let keys: Vec<_> = (0..KEYS).collect();
        let found = self.call(&client, Action::Get, &keys, None).await;
        let map = self.sim.map().unwrap();
        let survives = |host, value| {
            !self.destroyed.lock().contains(&host)
                && !self.corrupted.lock().contains(&(host, value))
        };
        let mut broken = Vec::new();
        for (key, found) in (0..).zip(found) {
            let records = self.records.lock();
            let history = History(records.iter().filter(|record| record.key == key).collect());
            let slot = map.slot_of(key_hash(NAMESPACE.name, &[key]));
            if let Some(value) =
                history.lost_value(found, survives).filter(|_| !given_up.contains(&slot))
            {
                return Err(Failure::Lost { key, value });
            }
            if found
                .is_err_and(|status| status != Status::Corrupt || self.corrupted.lock().is_empty())
            {
                return Err(Failure::NotHealed);
            }
            let etcd = self.sim.etcd.lock();
            if !etcd.salvaged.contains(&slot)
                && (key >= self.first_durable || !etcd.lossy.contains(&slot))
            {
                self.count("linearizable keys");
                if !history.is_linearizable() {
                    broken.push(Failure::NotLinearizable { key });
                }
            }
        }
        if let Some(failure) = broken.pop() {
            return Err(failure);
        }
        // A value whose only copy is corrupt keeps its slot from being repaired, so remove all
        // keys.
        self.call(&client, Action::Remove, &keys, None).await;
        let is_repaired = |map: &Map| {
            let report = map.report();
            report.under_replicated_slots + report.moving_slots == 0
        };
        self.until_healthy(20 * LEASE, is_repaired).await.then_some(()).ok_or(Failure::NotHealed)
    }

    pub async fn form_cluster(&self) {
        let sim = &self.sim;
        for host in 0..sim.shape.nodes {
            sim.start(host);
        }
        tokio::spawn(sim.clone().supervise_forever());
        assert!(self.until_healthy(10 * LEASE, |_| true).await, "the cluster has not formed");
        sim.on(0, async |node| {
            node.namespace(NAMESPACE.name, NAMESPACE.kind, 5 * LEASE).await.unwrap()
        })
        .await;
    }

    /// Injects faults while `work` runs, which is to end at the time that it is given.
    pub async fn under_faults(&self, work: impl AsyncFnOnce(Instant)) {
        let sim = &self.sim;
        *sim.loss.lock() = sim.draw(7).saturating_sub(2);
        let until = Instant::now() + 8 * LEASE;
        let inject_faults = async || {
            loop {
                sleep(sim.millis(4000)).await;
                if Instant::now() >= until {
                    return;
                }
                self.fault().await;
            }
        };
        let faults = join_all((0..=sim.draw(3)).map(|_| inject_faults()));
        tokio::join!(biased; work(until), faults);
        *sim.loss.lock() = 0;
        sim.note(format_args!("all faults are over"));
    }
}

/// A run with the traffic of a retained namespace.
pub fn run(seed: u64, flaw: Flaw) -> Outcome {
    run_scenario(seed, flaw, async |run| {
        run.form_cluster().await;
        let cold_keys: Vec<_> = COLD_KEYS.collect();
        run.call(&Client::new(&run.sim, 99), run.put(KEYS), &cold_keys, None).await;
        run.under_faults(async |until| drop(join_all((0..3).map(|id| run.work(id, until))).await))
            .await;
        run.check().await
    })
}

pub fn run_scenario(
    seed: u64,
    flaw: Flaw,
    play: impl AsyncFnOnce(&Run) -> Result<(), Failure>,
) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(!seed);
    let keeps_dram = seed % 3 == 2;
    let shape = Shape {
        nodes: rng.usize(3..=4),
        slots: 4,
        replicas: rng.u8(2..=3).min(rng.u8(2..=3)),
        has_disks: rng.u8(..if keeps_dram { 2 } else { 8 }) > 0,
        keeps_dram,
        lease: LEASE,
        repair_delay: LEASE * rng.u32(0..=4),
        flaw,
    };
    simulate(seed, shape, async |sim| {
        let run = Run {
            sim: sim.clone(),
            first_durable: if shape.has_disks { 2 * rng.u8(..2) } else { u8::MAX },
            clock: Mutex::default(),
            records: Mutex::default(),
            coverage: Mutex::default(),
            damaged_host: Mutex::default(),
            loses_etcd: Mutex::default(),
            destroyed: Mutex::default(),
            corrupted: Mutex::default(),
            accepted_loss: Mutex::default(),
        };
        let verdict = play(&run).await;
        let trace = run.records.lock().iter().map(|it| (it.key, it.called, it.returned)).collect();
        Outcome { verdict, coverage: run.coverage.into_inner(), trace }
    })
}
