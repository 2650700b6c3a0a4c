//! Writes a version as one safetensors file.

use super::blocks::{self, Block};
use super::dtypes::DTYPES;
use super::header::{Entry, Header};
use crate::cli::destination::Destination;
use crate::cli::progress;
use anyhow::{Context, Result};
use std::cmp::Reverse;
use tensortier_client::Buffer;
use tensortier_client::weights::{Tensor, TensorInfo, Version};

/// Returns the number of names and of bytes. The format cannot give bytes two names, so a tied tensor is
/// written once for each, which lets every loader find all of them.
pub async fn pull(version: &Version, destination: &mut Destination) -> Result<(u64, u64)> {
    let mut entries: Vec<_> = version.tensors().map(entry_of).collect::<Result<_>>()?;
    // In this order every tensor is aligned to its elements, which loaders that map the file need.
    entries.sort_by_key(|entry| Reverse(entry.dtype.bytes));
    let total = entries.iter().map(|entry| entry.bytes).sum();
    let bar = progress::bytes("pulling", Some(total));
    let mut bytes = destination.append(Header::encode(&entries)?).await?;
    for step in blocks::steps(&entries) {
        bytes.resize(blocks::bytes_of(&step), 0);
        let mut rest = &mut bytes[..];
        let describe = |block: &Block| {
            let Entry { name, dtype, shape, .. } = &entries[block.entry];
            let own = rest.split_off_mut(..block.bytes).expect("the buffer has the whole step");
            Tensor::new(name, dtype.in_torch, shape, Buffer::new(own)).region(&block.region)
        };
        version.load_into(step.iter().map(describe).collect(), None).await?;
        bar.inc(bytes.len() as u64);
        bytes = destination.append(bytes).await?;
    }
    Ok((entries.len() as u64, total))
}

fn entry_of(TensorInfo { name, dtype, shape, bytes, .. }: &TensorInfo) -> Result<Entry> {
    let size = |element| shape.iter().fold(element, |bytes: u64, &len| bytes.saturating_mul(len));
    let known = DTYPES.into_iter().find(|it| it.in_torch == dtype && size(it.bytes) == *bytes);
    let dtype = known.with_context(|| {
        format!("tensor {name:?} has the dtype {dtype:?}, which safetensors lacks")
    })?;
    Ok(Entry { name: name.clone(), dtype, shape: shape.clone(), bytes: *bytes })
}
