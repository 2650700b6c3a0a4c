//! The subcommands that work on values and keys: `put`, `get`, `rm` and `ls`.

use super::connect::Connect;
use super::{flags, progress};
use crate::text::{self, escape_json, printable};
use anyhow::{Context, Result, bail};
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tensortier_client::{KeyInfo, NamespaceKind, PutOptions, Status, Value};
use tensortier_common::ByteSize;

#[derive(clap::Args)]
pub struct PutArgs {
    key: OsString,
    /// The file to store, or - for standard input
    file: PathBuf,
    /// cache or retained [default: the namespace's kind, else cache]
    #[arg(long, value_parser = flags::keyword::<NamespaceKind>)]
    kind: Option<NamespaceKind>,
    /// Expire the value after this time, such as 90 (seconds) or 2h
    #[arg(long, value_name = "TIME", value_parser = flags::ttl)]
    ttl: Option<Duration>,
    /// Return only once the value is synced to the file tier
    #[arg(long)]
    durable: bool,
    #[command(flatten)]
    connect: Connect,
}

pub async fn put(args: PutArgs) -> Result<()> {
    let text::Source { reader, size } = text::open(&args.file)?;
    let client = args.connect.client(args.kind).await?;
    let limit = ByteSize(client.max_value_bytes());
    let mut bytes = Vec::new();
    // A file that is known to be too large is not read at all.
    if size.is_none_or(|size| size <= limit.0) {
        let mut source = progress::bytes("reading", size).wrap_read(reader.take(limit.0 + 1));
        source.read_to_end(&mut bytes).with_context(|| format!("cannot read {:?}", args.file))?;
    }
    if size.unwrap_or(0).max(bytes.len() as u64) > limit.0 {
        bail!(
            "{}: {:?} is larger than the node's DRAM tier of {limit}",
            Status::TooLarge,
            args.file
        );
    }
    let mut options = PutOptions::default();
    options.ttl = args.ttl;
    options.durable = args.durable;
    let spinner = progress::spinner("storing");
    let batch = client.put_with(args.key.as_bytes(), Value::new(&bytes), options).await?;
    drop(spinner);
    let key = printable(args.key.as_bytes());
    let remedy = r#"use another namespace with --kind retained (in Python, kind="retained")"#;
    if batch.results()[0] == Err(Status::Conflict) {
        bail!(
            "{key} was not stored: namespace {:?} is a cache, which keeps a key's first value; \
             remove the key first, or {remedy}",
            client.namespace()
        );
    }
    batch.check()?;
    let size = ByteSize(bytes.len() as u64);
    match args.durable && client.kind() == NamespaceKind::Cache {
        true => writeln!(
            io::stdout(),
            "stored {key} ({size}) in a cache, which may evict it; to keep it, {remedy}"
        )?,
        false => writeln!(io::stdout(), "stored {key} ({size})")?,
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct GetArgs {
    key: OsString,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    connect: Connect,
}

pub async fn get(args: GetArgs) -> Result<()> {
    let client = args.connect.client(None).await?;
    let spinner = progress::spinner("fetching");
    let view = client.batch_view(&[args.key.as_bytes()]).await?.check()?.pop().flatten();
    drop(spinner);
    let key = printable(args.key.as_bytes());
    let stats = client.stats();
    let view = view.with_context(|| match (stats.unreachable_misses, stats.corrupt_misses) {
        (0, 0) => format!("{key} is not in namespace {:?}", client.namespace()),
        (0, _) => format!("{key} is damaged, on the node or in transit"),
        _ => format!("node {} stopped answering", client.address()),
    })?;
    match args.output.filter(|path| path != Path::new("-")) {
        Some(path) => save(&path, &view).with_context(|| format!("cannot write {path:?}")),
        None => Ok(io::stdout().write_all(&view)?),
    }
}

/// Replaces a regular file atomically, so that a failure leaves the old content. A device or a pipe
/// is written directly.
fn save(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let write = |file: &File| {
        let mut file = progress::bytes("writing", Some(bytes.len() as u64)).wrap_write(file);
        bytes.chunks(8 << 20).try_for_each(|piece| file.write_all(piece))
    };
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return write(&File::create(path)?);
    }
    let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
    let permissions =
        existing.map_or(Permissions::from_mode(0o666), |existing| existing.permissions());
    let temporary = tempfile::Builder::new()
        .permissions(permissions)
        .tempfile_in(path.parent().unwrap_or(&path))?;
    write(temporary.as_file())?;
    temporary.persist(path)?;
    Ok(())
}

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
