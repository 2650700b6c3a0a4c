//! The `get` subcommand, which writes out a value of any size, and never a mix of two values.

use super::connect::Connect;
use super::destination::Destination;
use super::progress;
use crate::text::printable;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::Errno;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use tensortier_client::{Allocator, Buffer, Client, Layout, SegmentMut, Stat, Status};
use tensortier_platform::FileMapping;

/// A value up to this size is fetched whole, and a larger one in ranges of this size.
const RANGE_BYTES: u64 = 32 << 20;

#[derive(clap::Args)]
pub struct Args {
    key: OsString,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    connect: Connect,
}

pub async fn run(args: Args) -> Result<()> {
    let client = args.connect.client(None).await?;
    let get = Get { client, key: args.key.as_bytes() };
    let path = args.output.unwrap_or_else(|| "-".into());
    Destination::write(&path, async |destination| get.write_to(destination).await).await
}

struct Get<'a> {
    client: Client,
    key: &'a [u8],
}

impl Get<'_> {
    async fn write_to(&self, destination: &mut Destination) -> Result<()> {
        let Some(stat) = self.stat().await?.filter(|stat| stat.size > RANGE_BYTES) else {
            return self.whole(destination).await;
        };
        // A cache's value has no version, so its ranges could be those of two values.
        if stat.version.is_some() {
            if self.in_ranges(&stat, destination).await? {
                return Ok(());
            }
            let key = printable(self.key);
            ensure!(
                destination.is_temporary(),
                "{key} was replaced or removed while it was read, so the output ends early; get it again, \
                 or with -o FILE"
            );
        }
        if destination.is_temporary() {
            let file = destination.file().await?;
            match self.fill(&file).await? {
                Err(error) if is_unmappable(&error) => {
                    destination.explain(file.set_len(0).and_then(|()| (&*file).rewind()))?
                }
                filled => return destination.explain(filled),
            }
        }
        if stat.size <= self.client.max_value_bytes() {
            return self.whole(destination).await;
        }
        let no_room =
            || format!("cannot write a file in {:?}, which TMPDIR sets", std::env::temp_dir());
        let mut copy = tempfile::tempfile().with_context(no_room)?;
        self.fill(&copy).await?.with_context(no_room)?;
        let copied = io::copy(&mut copy, &mut &*destination.file().await?);
        destination.explain(copied).map(drop)
    }

    async fn stat(&self) -> Result<Option<Stat>> {
        Ok(self.client.batch_stat(&[self.key]).await?.check()?.pop().flatten())
    }

    fn miss(&self) -> anyhow::Error {
        let (key, stats) = (printable(self.key), self.client.stats());
        match (stats.unreachable_misses, stats.corrupt_misses) {
            (0, 0) => anyhow!("{key} is not in namespace {:?}", self.client.namespace()),
            (0, _) => anyhow!("{key} is damaged, on the node or in transit"),
            _ => anyhow!("node {} stopped answering", self.client.address()),
        }
    }

    async fn whole(&self, destination: &mut Destination) -> Result<()> {
        let spinner = progress::spinner("fetching");
        let view = self.client.batch_view(&[self.key]).await?.check()?.pop().flatten();
        drop(spinner);
        let view = view.ok_or_else(|| self.miss())?;
        let written = (&*destination.file().await?).write_all(&view);
        destination.explain(written)
    }

    /// Returns false if the key no longer has the value that `stat` describes. No key gets a version twice, so
    /// a range is of that value if the key still has its version afterwards.
    async fn in_ranges(&self, stat: &Stat, destination: &mut Destination) -> Result<bool> {
        let bar = progress::bytes("fetching", Some(stat.size));
        let mut bytes = Vec::new();
        for offset in (0..stat.size).step_by(RANGE_BYTES as usize) {
            bytes.resize(RANGE_BYTES.min(stat.size - offset) as usize, 0);
            let buffer = Buffer::new(&mut bytes).at(offset);
            let got = self.client.batch_get_into(&[self.key], &mut [buffer]).await?;
            if self.stat().await?.and_then(|latest| latest.version) != stat.version {
                return Ok(false);
            }
            if got.check()? != [Status::Ok] {
                bail!(self.miss());
            }
            bar.inc(bytes.len() as u64);
            bytes = destination.append(bytes).await?;
        }
        Ok(true)
    }

    /// Makes the value the file's content, in one get. The inner error is the file's.
    async fn fill(&self, file: &File) -> Result<io::Result<()>> {
        let _spinner = progress::spinner("fetching");
        let mut allocator = InFile { file, failure: OnceLock::new() };
        let got = self.client.batch_get_with(&[self.key], &allocator).await;
        if let Some(failure) = allocator.failure.take() {
            return Ok(Err(failure));
        }
        got?.check()?.pop().flatten().ok_or_else(|| self.miss())?;
        Ok(Ok(()))
    }
}

/// Whether the file system maps no file for writing, as with some mounts of FUSE and 9P.
fn is_unmappable(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NODEV | Errno::INVAL))
}

/// Gives a get of one key a file to fill. The kernel can write a mapping's pages out and drop them.
struct InFile<'a> {
    file: &'a File,
    failure: OnceLock<io::Error>,
}

impl Allocator for InFile<'_> {
    /// It is `None` for an empty value.
    type Memory = Option<FileMapping<true>>;

    fn allocate(&self, values: &[(usize, &Layout)]) -> Option<Vec<Self::Memory>> {
        let map = |&(len, _): &(usize, &Layout)| match len {
            0 => self.file.set_len(0).map(|()| None),
            _ => FileMapping::for_writing(self.file, len as u64).map(Some),
        };
        let mapped: io::Result<_> = values.iter().map(map).collect();
        mapped.map_err(|error| self.failure.set(error)).ok()
    }

    fn segment(memory: &mut Self::Memory) -> SegmentMut<'_> {
        match memory {
            Some(mapping) => mapping.segment_mut(),
            None => <&mut [u8]>::default().into(),
        }
    }
}
