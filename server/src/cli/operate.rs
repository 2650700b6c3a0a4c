//! `drain` and `accept-loss`.

use super::connect::Connect;
use super::progress;
use crate::text::printable;
use anyhow::{Result, bail};
use std::io::{self, Write};
use std::time::Duration;
use tensortier_client::NodeState;

#[derive(clap::Args)]
pub struct DrainArgs {
    /// The node's id. One that is down is forgotten
    node: String,
    /// Return once the drain has begun
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    connect: Connect,
}

pub async fn drain(args: DrainArgs) -> Result<()> {
    let (client, name) = (args.connect.client(None).await?, printable(args.node.as_bytes()));
    let (before, slots) = (client.cluster().await?.epoch, client.drain(&args.node).await?);
    if args.no_wait {
        return Ok(writeln!(io::stdout(), "draining {slots} slots off {name}")?);
    }
    let bar = progress::spinner("draining");
    loop {
        let report = client.cluster().await?;
        match report.nodes.iter().find(|node| node.id == args.node) {
            Some(node) if node.state == NodeState::Draining && node.slots > 0 => {
                if report.unavailable_slots > 0 && node.slots <= report.unavailable_slots {
                    bail!(
                        "{} slots have no complete copy, and cannot move before accept-loss",
                        report.unavailable_slots
                    );
                }
                bar.set_message(format!("draining: {} of {slots} slots left", node.slots));
            }
            Some(node) if node.state != NodeState::Draining && report.epoch > before + 1 => {
                bail!("{name} is {} before it was empty", node.state)
            }
            Some(node) if node.state != NodeState::Draining => {}
            _ => break,
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    drop(bar);
    Ok(writeln!(io::stdout(), "{name} holds no retained data, and can be stopped")?)
}

#[derive(clap::Args)]
pub struct AcceptLossArgs {
    #[command(flatten)]
    connect: Connect,
}

pub async fn accept_loss(args: AcceptLossArgs) -> Result<()> {
    let slots = args.connect.client(None).await?.accept_loss().await?;
    Ok(writeln!(io::stdout(), "reopened {slots} slots, with whatever survived in them")?)
}
