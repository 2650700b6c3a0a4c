//! The links between the Soft-RoCE devices of `tools/rdma-vm`, which a test can slow and cut.

use crate::eventually;
use std::process::Command;

fn run(line: &str) -> String {
    let mut words = line.split(' ');
    let output = Command::new(words.next().unwrap()).args(words).output().unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The packets that `rxeN` has sent.
pub fn packets_sent(device: u8) -> usize {
    packets_sent_by(&format!("rxe{device}"))
}

pub fn packets_sent_by(device: &str) -> usize {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
    // Otherwise the kernel answers from a cache.
    std::fs::write(format!("{path}/lifespan"), "0").unwrap();
    std::fs::read_to_string(format!("{path}/sent_pkts")).unwrap().trim().parse().unwrap()
}

/// Delays or loses the packets that the device `rxeN` sends, until this is dropped.
pub struct Impairment(u8);

impl Impairment {
    /// `netem` is as `tc` takes it, such as `delay 3s`.
    pub fn on(device: u8, netem: &str) -> Self {
        run(&format!("tc qdisc add dev roce{device} root netem limit 100000 {netem}"));
        Self(device)
    }

    /// Loses the packets that are longer than 2,000 bytes, as a switch with a small MTU does.
    pub fn small_mtu(device: u8) -> Self {
        run(&format!(
            "tc qdisc add dev roce{device} root tbf rate 100mbit burst 2000 limit 1000000"
        ));
        Self(device)
    }

    pub fn held_packets(&self) -> usize {
        let report = run(&format!("tc -s qdisc show dev roce{}", self.0));
        let backlog = report.split_once("backlog ").unwrap().1.split(' ').nth(1).unwrap();
        backlog.trim_end_matches('p').parse().unwrap()
    }

    /// Waits until all that was held back has been delivered.
    pub async fn drain(self) {
        eventually("the link has drained", async || self.held_packets() == 0).await;
    }
}

impl Drop for Impairment {
    fn drop(&mut self) {
        run(&format!("tc qdisc delete dev roce{} root", self.0));
    }
}

/// `rxeN` and the device at the other end of its cable are down, for as long as this lives.
pub struct Outage(u8);

impl Outage {
    pub fn of(device: u8) -> Self {
        run(&format!("ip link set roce{device} down"));
        Self(device)
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        run(&format!("ip link set roce{} up", self.0));
    }
}
