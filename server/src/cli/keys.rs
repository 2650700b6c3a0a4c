//! The subcommands `rm` and `ls`, which work on keys and move no value.

use super::connect::Connect;
use crate::text::{escape_json, printable};
use anyhow::Result;
use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use tensortier_client::{KeyInfo, Status};
use tensortier_common::ByteSize;

#[derive(clap::Args)]
pub struct RemoveArgs {
    #[arg(required = true, value_name = "KEY")]
    keys: Vec<OsString>,
    #[command(flatten)]
    connect: Connect,
}

pub async fn remove(args: RemoveArgs) -> Result<()> {
    let keys: Vec<_> = args.keys.iter().map(|key| key.as_bytes()).collect();
    let batch = args.connect.client(None).await?.batch_remove(&keys).await?;
    for (key, result) in keys.iter().zip(batch.results()) {
        match result {
            Ok(Status::Ok) => writeln!(io::stdout(), "removed {}", printable(key))?,
            Ok(_) => writeln!(io::stdout(), "not found: {}", printable(key))?,
            Err(status) => eprintln!("{status}: {}", printable(key)),
        }
    }
    Ok(batch.check().map(drop)?)
}

#[derive(clap::Args)]
pub struct ListArgs {
    prefix: Option<OsString>,
    /// Show size, tier, pins, dtype and shape too
    #[arg(short, long)]
    long: bool,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

pub async fn list(args: ListArgs) -> Result<()> {
    let client = args.connect.client(None).await?;
    let keys = client.list_keys(args.prefix.unwrap_or_default().as_bytes()).await?;
    let mut out = BufWriter::new(io::stdout());
    if args.json {
        let rows: Vec<_> = keys.iter().map(|info| as_json(info).to_string()).collect();
        writeln!(out, "[{}]", escape_json(&rows.join(",\n ")))?;
        return Ok(out.flush()?);
    }
    for KeyInfo { key, stat, pins, .. } in &keys {
        if args.long {
            let layout = format!("{:?}", stat.layout).replace('"', "");
            write!(
                out,
                "{:>11}  {:6} {pins:>3} pins  {layout:28} ",
                ByteSize(stat.size),
                stat.tier.name()
            )?;
        }
        writeln!(out, "{}", printable(key))?;
    }
    Ok(out.flush()?)
}

/// A key that is not UTF-8 has a null `key`, and its bytes in `key_hex`.
fn as_json(KeyInfo { key, stat, pins, .. }: &KeyInfo) -> serde_json::Value {
    let text = str::from_utf8(key).ok();
    let mut row = serde_json::json!({
        "key": text, "size": stat.size, "tier": stat.tier, "pins": pins,
        "dtype": stat.layout.dtype(), "shape": stat.layout.shape(),
    });
    if text.is_none() {
        row["key_hex"] = key.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into();
    }
    row
}
