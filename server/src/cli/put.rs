//! The `put` subcommand, which stores a file of any size in bounded memory.

use super::connect::Connect;
use super::stamp::Stamp;
use super::{flags, progress};
use crate::text::printable;
use anyhow::{Context, Result, bail, ensure};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tensortier_client::{Client, NamespaceKind, PutOptions, Status, Value};
use tensortier_common::ByteSize;
use tensortier_platform::FileMapping;

/// A larger file is mapped. A put takes its whole value at once, and the kernel can drop a mapping's pages.
const MAX_IN_MEMORY_BYTES: u64 = 32 << 20;

#[derive(clap::Args)]
pub struct Args {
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

pub async fn run(args: Args) -> Result<()> {
    let path = &args.file;
    let file = match path == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    };
    let file = file.with_context(|| format!("cannot open {path:?}"))?;
    let client = args.connect.client(args.kind).await?;
    let content = read(file, &client).await.with_context(|| format!("cannot read {path:?}"))?;
    let (value, size) = match &content {
        Content::InMemory(bytes) => (Value::new(bytes), bytes.len() as u64),
        Content::Mapped(mapping, _, stamp) => {
            (Value::from_segments([mapping.segment()]), stamp.len)
        }
    };
    let mut options = PutOptions::default();
    options.ttl = args.ttl;
    options.durable = args.durable;
    let spinner = progress::spinner("storing");
    let batch = client.put_with(args.key.as_bytes(), value, options).await?;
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
    if let Content::Mapped(_, file, stamp) = &content {
        ensure!(
            Stamp::of(file)? == *stamp,
            "{path:?} changed while it was read, so {key} may have a mix of old and new bytes; remove \
             the key, and put the file again"
        );
    }
    batch.check()?;
    let size = ByteSize(size);
    match args.durable && client.kind() == NamespaceKind::Cache {
        true => writeln!(
            io::stdout(),
            "stored {key} ({size}) in a cache, which may evict it; to keep it, {remedy}"
        )?,
        false => writeln!(io::stdout(), "stored {key} ({size})")?,
    }
    Ok(())
}

enum Content {
    InMemory(Vec<u8>),
    Mapped(FileMapping<false>, File, Stamp),
}

fn map(file: File) -> io::Result<Content> {
    let stamp = Stamp::of(&file)?;
    Ok(Content::Mapped(FileMapping::for_reading(&file, stamp.len)?, file, stamp))
}

/// Takes the rest of a file. A long pipe goes through a temporary file, since it cannot be mapped.
async fn read(mut file: File, client: &Client) -> Result<Content> {
    let metadata = file.metadata()?;
    if metadata.is_file() && metadata.len() > MAX_IN_MEMORY_BYTES && file.stream_position()? == 0 {
        // Some file systems map no files.
        if let Ok(mapped) = file.try_clone().and_then(map) {
            return Ok(mapped);
        }
    }
    let mut source = progress::bytes("reading", None).wrap_read(file);
    let mut start = Vec::new();
    (&mut source).take(MAX_IN_MEMORY_BYTES + 1).read_to_end(&mut start)?;
    if start.len() as u64 <= MAX_IN_MEMORY_BYTES {
        return Ok(Content::InMemory(start));
    }
    let limit = client.cluster().await?.nodes.iter().map(|node| node.capacity_bytes).sum::<u64>();
    let mut whole = io::Cursor::new(start).chain(source).take(limit + 1);
    let copy = tempfile::tempfile().and_then(|mut it| Ok((io::copy(&mut whole, &mut it)?, it)));
    let (size, copy) = copy.with_context(|| {
        format!("cannot copy it to a file in {:?}, which TMPDIR sets", std::env::temp_dir())
    })?;
    ensure!(size <= limit, "{}: the whole store holds only {}", Status::TooLarge, ByteSize(limit));
    Ok(map(copy)?)
}
