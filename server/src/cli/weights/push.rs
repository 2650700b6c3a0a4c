//! Adds a checkpoint's tensors to a version.

use super::blocks::{self, Block};
use super::checkpoint::{Checkpoint, Shard};
use super::header::Entry;
use crate::cli::progress;
use anyhow::Result;
use foldhash::HashMap;
use indicatif::ProgressBar;
use std::sync::Arc;
use tensortier_client::Value;
use tensortier_client::weights::{Publication, Source, Tensor};
use tokio::task::spawn_blocking;

/// Returns the number of names and of bytes.
pub async fn push(checkpoint: Checkpoint, publication: &mut Publication) -> Result<(u64, u64)> {
    let Checkpoint { shards, ties } = checkpoint;
    let entries = || shards.iter().flat_map(|shard| &shard.header.entries);
    let names = entries().count() + ties.values().map(Vec::len).sum::<usize>();
    let bytes = entries().map(|entry| entry.bytes).sum();
    let bar = progress::bytes("pushing", Some(bytes));
    for shard in shards {
        push_shard(shard.into(), &ties, publication, &bar).await?;
    }
    Ok((names as u64, bytes))
}

/// Reads each step while the one before is stored.
async fn push_shard(
    shard: Arc<Shard>,
    ties: &HashMap<String, Vec<String>>,
    publication: &mut Publication,
    bar: &ProgressBar,
) -> Result<()> {
    let steps = blocks::steps(&shard.header.entries);
    let mut offset = 0;
    let mut start_reading = |step: &Vec<Block>, mut bytes: Vec<u8>| {
        let (shard, at, len) = (shard.clone(), offset, blocks::bytes_of(step));
        offset += len as u64;
        spawn_blocking(move || {
            bytes.resize(len, 0);
            shard.read(at, &mut bytes).map(|()| bytes)
        })
    };
    let mut reading = steps.first().map(|step| start_reading(step, Vec::new()));
    let mut spare = Vec::new();
    for (number, step) in steps.iter().enumerate() {
        let bytes = reading.expect("this step is being read").await??;
        reading = steps.get(number + 1).map(|next| start_reading(next, spare));
        let mut rest = &bytes[..];
        let describe = |block: &Block| {
            let Entry { name, dtype, shape, .. } = &shard.header.entries[block.entry];
            let own = rest.split_off(..block.bytes).expect("the buffer has the whole step");
            let source = Tensor::new(name, dtype.in_torch, shape, Value::new(own));
            ties.get(name).into_iter().flatten().fold(source.region(&block.region), Source::tied)
        };
        publication.add(&Vec::from_iter(step.iter().map(describe))).await?;
        bar.inc(bytes.len() as u64);
        spare = bytes;
    }
    Ok(())
}
