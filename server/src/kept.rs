//! Where a node keeps the changes that were made while it ran: on its disks and in etcd.

use crate::cluster::Etcd;
use crate::config::{Changes, Config};
use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tensortier_common::ByteSize;
use tensortier_storage::create_private_dir;

/// In each of `file.paths`.
const DIRECTORY: &str = "tensortier.settings";
const FILE: &str = "changes.json";
/// Twice the most quotas that there may be, with the longest names, fit this.
const MAX_BYTES: ByteSize = ByteSize(256 << 20);

#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Record {
    /// Rises with each write, which tells a disk that has missed one.
    pub sequence: u64,
    pub changes: Changes,
}

/// It uses both places, so that adding or removing one of them loses nothing.
pub struct Store {
    paths: Vec<PathBuf>,
    etcd: Option<Etcd>,
    node: String,
}

fn read_copy(path: &Path) -> Result<Record> {
    let file = path.join(DIRECTORY).join(FILE);
    if !file.exists() {
        return Ok(Record::default());
    }
    let bytes = crate::text::read_bytes(&file, MAX_BYTES)?;
    serde_json::from_slice(&bytes).with_context(|| format!("{file:?} is damaged"))
}

/// The newest record on the disks, and why any copy could not be read.
pub fn read_disks(paths: &[PathBuf]) -> (Record, Vec<anyhow::Error>) {
    let mut newest = Record::default();
    let mut failures = Vec::new();
    for path in paths {
        match read_copy(path) {
            Ok(record) if record.sequence > newest.sequence => newest = record,
            Ok(_) => {}
            Err(error) => failures.push(error),
        }
    }
    (newest, failures)
}

fn write_copy(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let directory = path.join(DIRECTORY);
    create_private_dir(&directory)?;
    // A temporary file has the mode 0600.
    let mut draft = tempfile::NamedTempFile::new_in(&directory)?;
    draft.write_all(bytes)?;
    draft.as_file().sync_data()?;
    draft.persist(directory.join(FILE))?;
    File::open(directory)?.sync_all()?;
    File::open(path)?.sync_all()
}

/// One disk that takes it is enough.
fn write_disks(paths: &[PathBuf], bytes: &[u8]) -> Result<()> {
    let write = |path: &PathBuf| {
        write_copy(path, bytes).with_context(|| format!("cannot write to {path:?}"))
    };
    paths.iter().map(write).reduce(Result::or).unwrap_or(Ok(()))
}

impl Store {
    pub fn of(config: &Config, node: &str) -> Result<Self> {
        Ok(Self {
            paths: config.file().map(|file| file.paths.clone()).unwrap_or_default(),
            etcd: config.cluster().map(Etcd::new).transpose()?,
            node: node.into(),
        })
    }

    /// Fails only while etcd does not answer, and the disks have no record. A damaged record is logged,
    /// and counts as none.
    pub async fn read(&self) -> Result<Record> {
        let paths = self.paths.clone();
        let (mut record, mut failures) =
            tokio::task::spawn_blocking(move || read_disks(&paths)).await?;
        if let Some(etcd) = self.etcd.as_ref().filter(|_| record.sequence == 0)
            && let Some(bytes) = etcd.read_settings(&self.node).await?
        {
            match serde_json::from_slice(&bytes) {
                Ok(found) => record = found,
                Err(error) => failures.push(error.into()),
            }
        }
        for error in failures {
            tracing::warn!("cannot read the settings that were changed live: {error:#}");
        }
        Ok(record)
    }

    /// Where the node has disks, they decide whether it has worked.
    pub async fn write(&self, record: &Record) -> Result<()> {
        let bytes = serde_json::to_vec(record)?;
        let in_etcd = match &self.etcd {
            Some(etcd) => etcd.write_settings(&self.node, &bytes).await,
            None => Err(anyhow!("the node has neither a [file] tier nor a [cluster]")),
        };
        if self.paths.is_empty() {
            return in_etcd;
        }
        let paths = self.paths.clone();
        tokio::task::spawn_blocking(move || write_disks(&paths, &bytes)).await?
    }

    pub fn is_nowhere(&self) -> bool {
        self.paths.is_empty() && self.etcd.is_none()
    }
}
