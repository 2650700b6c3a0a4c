//! What goes wrong, and what operators do meanwhile.

use crate::client::{NAMESPACE, name_in, signature};
use crate::etcd::Etcd;
use crate::scenario::{KEYS, Run};
use crate::world::Sim;
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::wire::{Operation, Outcome};
use tokio::time::{sleep, timeout};

/// As on real disks, a write is torn only between sectors.
const SECTOR_BYTES: usize = 512;

impl Sim {
    /// Lets the disks stop in the middle of whatever they are doing, and ends the processes.
    async fn cut_power(&self, hosts: &[usize]) {
        for &host in hosts {
            let changes = self.draw(6) as usize;
            let mut state = self.host(host);
            state.unplugged = true;
            state.held_down = true;
            state.disk.iter().for_each(|disk| disk.fail_after(Some(changes)));
        }
        sleep(Duration::from_millis(10)).await;
        for &host in hosts {
            self.kill(host);
            let mut state = self.host(host);
            state.unplugged = false;
            if let Some(disk) = &state.disk {
                disk.fail_after(None);
                disk.cut_power(&mut self.rng.lock(), SECTOR_BYTES);
            }
        }
    }

    async fn return_after(&self, host: usize, time: Duration) {
        self.host(host).held_down = true;
        sleep(time).await;
        self.host(host).held_down = false;
    }

    /// Runs an operator's command at some node.
    pub async fn operate(self: &Arc<Self>, operation: Operation) -> Option<Outcome> {
        let limit = 2 * self.shape.lease;
        let done = self.on(self.any_host(), async move |node| {
            node.operate(&operation, "the operator", limit).await
        });
        timeout(2 * limit, done).await.ok()??.ok()
    }
}

impl Run {
    /// Causes one fault, and undoes it after a while.
    pub async fn fault(&self) {
        let sim = &self.sim;
        let host = sim.any_host();
        let lasting = sim.millis(5000);
        let all: Vec<_> = (0..sim.shape.nodes).collect();
        let name = |what: &'static str| {
            self.count(what);
            sim.note(format_args!("FAULT at host {host} for {lasting:?}: {what}"));
        };
        let disk = sim.host(host).disk.clone();
        match (sim.draw(19), disk) {
            (0, _) => {
                name("stops");
                sim.host(host).stop.notify_one();
                sim.return_after(host, lasting).await;
            }
            (1, _) => {
                name("kills");
                sim.kill(host);
                sim.return_after(host, lasting).await;
            }
            (2, _) => {
                name("power cuts of one host");
                sim.cut_power(&[host]).await;
                sim.return_after(host, lasting).await;
            }
            (3 | 4, Some(_)) => {
                name("power cuts of all hosts");
                sim.cut_power(&all).await;
                let returns = all.iter().map(|&host| sim.return_after(host, sim.millis(3000)));
                futures_util::future::join_all(returns).await;
            }
            (5, _) => {
                name("pauses");
                sim.host(host).paused_until = Some(tokio::time::Instant::now() + lasting);
                sleep(lasting).await;
            }
            (6, _) => {
                name("partitions from etcd");
                sim.host(host).cut_from_etcd = true;
                sleep(lasting).await;
                sim.host(host).cut_from_etcd = false;
            }
            (7, _) => {
                name("closed data ports");
                sim.host(host).port_closed = true;
                sleep(lasting).await;
                sim.host(host).port_closed = false;
            }
            (kind @ 8..=10, _) => {
                name(if kind == 8 { "partitions from all peers" } else { "one-way partitions" });
                let others =
                    all.iter().filter(|&&other| other != host && (kind == 8 || sim.draw(3) > 0));
                let both_ways = |&other: &usize| {
                    [(kind != 9).then_some((host, other)), (kind != 10).then_some((other, host))]
                };
                let links: Vec<_> = others.flat_map(both_ways).flatten().collect();
                links.iter().for_each(|&(from, to)| _ = sim.host(from).cannot_reach.insert(to));
                sleep(2 * lasting).await;
                links.iter().for_each(|(from, to)| _ = sim.host(*from).cannot_reach.remove(to));
            }
            (11, Some(disk)) => {
                name("disks that fail for a while");
                disk.set_dead(true);
                sleep(lasting).await;
                disk.set_dead(false);
            }
            (12 | 13, Some(disk)) if self.may_ruin(host, false) => {
                name("disks that die for good");
                self.note_holders();
                self.destroyed.lock().insert(host);
                disk.set_dead(true);
                sleep(lasting / 2).await;
                sim.kill(host);
                {
                    let state = &mut *sim.host(host);
                    state.lost_disks.append(&mut state.disk_ids);
                    state.disk = Some(Arc::default());
                }
                sim.return_after(host, lasting).await;
            }
            (14, Some(disk)) if self.is_steady(host) && self.may_ruin(host, true) => {
                name("rotten disks");
                self.note_holders();
                for value in self
                    .values()
                    .into_iter()
                    .filter(|&it| sim.draw(2) == 0 && disk.holds(&signature(it)))
                {
                    disk.rot(&signature(value));
                    self.rotten.lock().insert((host, value));
                }
                sleep(lasting).await;
                let scrub = async move |node: crate::world::Node| {
                    for key in 0..KEYS {
                        node.scrub(&name_in(&*node.map()?, &[key])).await;
                    }
                    Some(())
                };
                drop(sim.on(host, scrub));
            }
            (15, _) => {
                name("drains");
                let node = format!("tensortier-{host}");
                sim.operate(Operation::Drain { node: node.clone(), force: false }).await;
                sleep(lasting).await;
                sim.operate(Operation::Undrain { node }).await;
            }
            (16, _) if sim.draw(4) == 0 => {
                name("accept-loss while nodes are away");
                self.accept_loss_early().await;
            }
            (16, _) => {
                name("set-replicas");
                sim.operate(Operation::SetReplicas(2 + sim.draw(2) as u8)).await;
            }
            (17, _) => {
                name("clears");
                self.clear().await;
            }
            (18, Some(_)) if self.may_lose_etcd() => {
                let backup = sim.etcd.lock().clone();
                sleep(lasting).await;
                let epoch = backup.map.as_ref().map_or(0, |map| map.epoch);
                // A node that has seen nothing since the backup cannot know that it is old.
                let is_noticed = all.iter().all(|&host| sim.host(host).recorded_epoch > epoch);
                name(if is_noticed { "restores of etcd" } else { "losses of etcd" });
                sim.etcd.lock().restore(sim, if is_noticed { backup } else { Etcd::default() });
                sleep(2 * sim.shape.lease).await;
                sim.operate(Operation::Recover { force: false }).await;
            }
            _ => {}
        }
    }

    /// Whether the host's node has been running on a working disk for a while.
    fn is_steady(&self, host: usize) -> bool {
        let state = self.sim.host(host);
        let is_old =
            state.process.as_ref().is_some_and(|it| it.started.elapsed() > Duration::from_secs(1));
        is_old && state.paused_until.is_none() && !state.unplugged
    }

    async fn accept_loss_early(&self) {
        *self.gave_up.lock() = true;
        self.sim.operate(Operation::AcceptLoss { at_most: u64::MAX }).await;
    }

    /// Both halves may go to different nodes, and the client may give up at any point.
    async fn clear(&self) {
        let sim = &self.sim;
        let called = self.tick();
        let clear = async {
            let begin = sim.on(sim.any_host(), async |node| {
                node.begin_clear(NAMESPACE.name, NAMESPACE.kind).await
            });
            let ticket = begin.await?.ok()?;
            let delay = sim.millis(if sim.draw(4) == 0 { 4000 } else { 10 });
            let finish = sim.on(sim.any_host(), async move |node| {
                sleep(delay).await;
                node.finish_clear(NAMESPACE.name, false, ticket, "the operator").await
            });
            finish.await?.ok()
        };
        let cleared = timeout(sim.millis(4000), clear).await;
        self.record_clear(called, cleared == Ok(Some(true)));
    }
}
