use super::connect::Connect;
use crate::text::printable;
use anyhow::Result;
use std::fmt;
use tensortier_common::{ByteSize, NodeStats, Tier};

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

#[derive(serde::Serialize)]
struct Report {
    nodes: Vec<NodeReport>,
}

#[derive(serde::Serialize)]
struct NodeReport {
    address: String,
    state: &'static str,
    #[serde(flatten)]
    stats: NodeStats,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connect.client(None).await?;
    let node =
        NodeReport { address: client.address(), state: "up", stats: client.node_stats().await? };
    super::print_report(&Report { nodes: vec![node] }, args.json)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for NodeReport { address, state, stats } in &self.nodes {
            let NodeStats { uptime_seconds, clients, counters, .. } = stats;
            let (id, version) =
                (printable(stats.id.as_bytes()), printable(stats.version.as_bytes()));
            writeln!(
                f,
                "node {id} at {address}: {state} for {uptime_seconds} s, version {version}, {clients} clients"
            )?;
            for (tier, held) in &stats.tiers {
                let waiting = match held.pending_objects {
                    0 => String::new(),
                    count => format!(", {count} on their way"),
                };
                if *tier == Tier::Object {
                    writeln!(f, "  object {} objects known{waiting}", held.objects)?;
                    continue;
                }
                let (used, capacity) = (ByteSize(held.used_bytes), ByteSize(held.capacity_bytes));
                writeln!(
                    f,
                    "  {:7}{used} of {capacity}, {} objects{waiting}",
                    tier.name(),
                    held.objects
                )?;
            }
            writeln!(
                f,
                "  {} pinned, {} in flight",
                ByteSize(stats.pinned_bytes),
                ByteSize(stats.in_flight_bytes)
            )?;
            writeln!(
                f,
                "  {} puts, {} hits, {} misses, {} evictions",
                counters.puts, counters.hits, counters.misses, counters.evictions
            )?;
        }
        Ok(())
    }
}
