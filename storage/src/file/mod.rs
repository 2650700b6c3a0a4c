//! The file tier's I/O. The store decides what is written and read; see its `filer`.

mod catalog;
#[cfg(any(test, feature = "simulation"))]
pub mod fake;
pub mod format;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod gds;
mod medium;
mod private;
mod registry;
mod scan;
#[cfg(test)]
mod simulation;
pub mod transfer;
mod volume;

pub use medium::Medium;
pub use private::create_private_dir;
pub use volume::Volume;

use crate::envelope::{self, FORMAT};
use crate::gpu::GpuMemory;
use crate::{OpenError, PAGE_BYTES, Store, Timestamp, heap};
use format::{CrashFlags, Manifest, StoredGroup};
use medium::Directory;
use registry::PathRecord;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tensortier_common::ByteSize;
use tensortier_platform::disk::probe_io_uring;
use volume::Survey;

pub const MAX_PATHS: usize = 64;
pub const MIN_PATH_BYTES: u64 = 64 << 10;
/// A header numbers pages in 32 bits.
const MAX_PATH_BYTES: u64 = u32::MAX as u64 * PAGE_BYTES;
/// A start keeps headers in this part of the index's budget, and reads the others twice.
const HEADER_SHARE: u64 = 8;
/// Past its budget, a start looks at the memory that is left whenever the index has grown by this.
const BYTES_PER_MEMORY_CHECK: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Sharding {
    #[default]
    ByKey,
    ByGpu,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Backend {
    #[default]
    Auto,
    IoUring,
    Posix,
    Gds,
}

/// `docs/configuration.md` describes each field.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileSettings {
    pub paths: Vec<PathBuf>,
    pub capacity_bytes: u64,
    pub max_objects: u32,
    pub sharding: Sharding,
    pub backend: Backend,
    pub put_wait: Duration,
    pub flush_timeout: Duration,
    /// In bytes a second. With 0, nothing is scrubbed.
    pub scrub_rate: u64,
    /// Where the node records which disk each path has.
    pub state_dir: Option<PathBuf>,
    /// Missing disks that the operator has chosen to go on without.
    pub without_disks: Vec<u64>,
}

impl FileSettings {
    fn record_of(&self, path: &Path) -> Option<PathRecord> {
        PathRecord::new(self.state_dir.as_ref()?, path).ok()
    }
}

impl Default for FileSettings {
    fn default() -> Self {
        Self {
            paths: Vec::new(),
            capacity_bytes: 0,
            max_objects: 10_000_000,
            sharding: Sharding::default(),
            backend: Backend::default(),
            put_wait: Duration::from_millis(100),
            flush_timeout: Duration::from_secs(25),
            scrub_rate: 8 << 20,
            state_dir: None,
            without_disks: Vec::new(),
        }
    }
}

pub type Media = Vec<io::Result<Arc<dyn Medium>>>;

/// Opens and locks each path. One that is in use stops the start; other failures are its own.
pub fn open_paths(
    settings: &FileSettings,
    gpu: Option<&Arc<GpuMemory>>,
) -> Result<Media, OpenError> {
    let io_uring = match (settings.backend, probe_io_uring()) {
        (Backend::IoUring, Err(error)) => {
            return Err(OpenError(format!(
                "io_uring is not available ({error}); set file.backend to auto or posix"
            )));
        }
        (backend, probe) => backend != Backend::Posix && probe.is_ok(),
    };
    settings.state_dir.iter().for_each(|dir| private::restrict_own(dir, registry::PREFIX));
    let open = |path: &PathBuf| match Directory::open(path, io_uring, settings.record_of(path)) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(OpenError(format!(
            "{path:?} is in use by another node, or is named twice in file.paths"
        ))),
        opened => Ok(opened),
    };
    let mut opened: Vec<_> = settings.paths.iter().map(open).collect::<Result<_, _>>()?;
    gds::enable(opened.iter_mut().flatten(), settings.backend, gpu)?;
    Ok(opened.into_iter().map(|opened| Ok(Arc::new(opened?) as _)).collect())
}

/// The note of each path that has one.
pub fn read_notes(media: &[Arc<dyn Medium>]) -> Vec<Vec<u8>> {
    let read = |medium: &Arc<dyn Medium>| {
        let sealed = medium.read_file(medium::NOTE).ok()?;
        envelope::unseal::<(u32, Vec<u8>)>(format::NOTE, 0, &sealed).ok()
    };
    media.iter().filter_map(read).map(|(_paths, note)| note).collect()
}

/// One path that works is enough, since a start needs them all and reads every note.
pub fn write_note(media: &[Arc<dyn Medium>], note: &[u8]) -> io::Result<()> {
    let bytes = envelope::seal(format::NOTE, 0, &(media.len() as u32, note));
    media
        .iter()
        .map(|medium| medium.replace_file(medium::NOTE, &bytes))
        .reduce(Result::or)
        .unwrap_or(Ok(()))
}

/// Refuses what must not be touched, and returns the latest manifest.
fn agree(surveys: &[&Survey]) -> Result<Option<Manifest>, OpenError> {
    let refuse =
        |survey: &Survey, why: String| Err(OpenError(format!("{:?} {why}", survey.medium)));
    let mut first = None;
    for (at, survey) in surveys.iter().enumerate() {
        if let Some(format) = survey.newer_format() {
            return refuse(
                survey,
                format!(
                    "has format {format}, and this release reads up to {FORMAT}; upgrade, or use another path"
                ),
            );
        }
        let volume = |survey: &Survey| survey.identity().map(|identity| identity.volume);
        if let Some(twin) = surveys[..at]
            .iter()
            .find(|other| volume(survey).is_some() && volume(other) == volume(survey))
        {
            return refuse(survey, format!("is a copy of {:?}; empty one of them", twin.medium));
        }
        for store in survey
            .identity()
            .map(|identity| identity.store)
            .into_iter()
            .chain(survey.manifests().map(|manifest| manifest.store))
        {
            let (known, other) = *first.get_or_insert((store, survey));
            if store != known {
                return refuse(
                    survey,
                    format!("holds another node's data than {:?}; empty one of them", other.medium),
                );
            }
        }
    }
    let latest = surveys
        .iter()
        .flat_map(|survey| survey.manifests())
        .max_by_key(|manifest| manifest.sequence);
    Ok(latest.cloned().or(first.map(|(store, _)| Manifest { store, ..Manifest::default() })))
}

/// The disks that may hold retained values, each with the path that it was at if that is known.
struct NeededDisks<'a> {
    settings: &'a FileSettings,
    disks: BTreeMap<u64, Option<&'a PathBuf>>,
}

impl<'a> NeededDisks<'a> {
    fn new(settings: &'a FileSettings, manifest: &Manifest) -> Self {
        let mut disks: BTreeMap<_, _> = manifest.needed_volumes().map(|id| (id, None)).collect();
        for path in &settings.paths {
            let recorded = settings.record_of(path).and_then(|record| record.read());
            // The manifest knows better, if it knows the disk.
            let is_needed = |id: &u64| {
                disks.contains_key(id) || manifest.members.iter().all(|it| it.volume != *id)
            };
            disks.extend(recorded.filter(is_needed).map(|id| (id, Some(path))));
        }
        Self { settings, disks }
    }

    /// Refuses to start unless each is `present` or has been given up. Returns those given up.
    fn check(&self, present: &[u64], failures: &[String]) -> Result<Vec<u64>, OpenError> {
        let missing = self.disks.iter().filter(|(id, _)| !present.contains(id));
        let (given_up, wanted): (Vec<_>, Vec<_>) =
            missing.partition(|(id, _)| self.settings.without_disks.contains(id));
        if wanted.is_empty() {
            return Ok(given_up.into_iter().map(|(&id, _)| id).collect());
        }
        let places = wanted.iter().filter_map(|(_, path)| Some(format!("{:?} had one", (**path)?)));
        let hints: Vec<_> = places.chain(failures.iter().cloned()).collect();
        let ids: Vec<_> = wanted.iter().map(|(id, _)| **id).collect();
        Err(OpenError(tensortier_common::cluster::missing_disks(&ids, &hints)))
    }
}

fn failures<T>(settings: &FileSettings, results: &[io::Result<T>]) -> Vec<String> {
    let describe = |(path, result): (&PathBuf, &io::Result<T>)| {
        Some(format!("{path:?}: {}", result.as_ref().err()?))
    };
    settings.paths.iter().zip(results).filter_map(describe).collect()
}

/// Fills an empty store from the paths that work, and returns their volumes.
pub fn recover(
    store: &mut Store,
    settings: &FileSettings,
    media: Media,
    now: Timestamp,
) -> Result<Vec<Volume>, OpenError> {
    let share = (settings.capacity_bytes / media.len() as u64).min(MAX_PATH_BYTES) / PAGE_BYTES
        * PAGE_BYTES;
    let surveys: Vec<_> = media.into_iter().map(|medium| Survey::new(medium?)).collect();
    let readable: Vec<_> = surveys.iter().flatten().collect();
    let manifest =
        agree(&readable)?.unwrap_or(Manifest { store: fastrand::u128(..), ..Manifest::default() });
    let needed = NeededDisks::new(settings, &manifest);
    // Before any path is formatted.
    let surveyed: Vec<_> = readable.iter().filter_map(|it| Some(it.identity()?.volume)).collect();
    needed.check(&surveyed, &failures(settings, &surveys))?;
    let mut found = CrashFlags::default();
    let lost = |survey: &&&Survey| {
        survey.is_lost() || (manifest.sequence == 0 && survey.has_been_written())
    };
    for survey in readable.iter().filter(lost) {
        tracing::error!(path = ?survey.medium, "its files are missing or damaged, and its values are lost");
        store.counters().file_errors += 1;
        found.damaged = true;
    }
    let header_room = store.index_budget() / HEADER_SHARE / surveys.len() as u64;
    let opened: Vec<_> = std::thread::scope(|scope| {
        let open = |survey: io::Result<Survey>| {
            let id = fastrand::u64(..);
            scope.spawn(move || Volume::open(survey?, manifest.store, id, share, header_room))
        };
        let threads: Vec<_> = surveys.into_iter().map(open).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a path's recovery panicked"))
            .collect()
    });
    let failures = failures(settings, &opened);
    let (volumes, recovered): (Vec<_>, Vec<_>) = opened.into_iter().flatten().unzip();
    let present: Vec<_> = recovered.iter().map(|volume| volume.id).collect();
    let given_up = needed.check(&present, &failures)?;
    if volumes.is_empty() {
        return Err(OpenError(format!(
            "no path of file.paths can hold its share of file.capacity: {}",
            failures.join("; ")
        )));
    }
    for failure in &failures {
        tracing::error!("going on without {failure}");
    }
    for disk in given_up {
        tracing::error!("going on without disk {disk:016x}, as asked: its values are lost here");
        found.damaged = true;
    }
    store.counters().file_errors += failures.len() as u64;
    let mut checked_bytes = store.index_budget();
    let complete = |store: &Store, at: usize, group: &mut StoredGroup| {
        check_memory(store, &mut checked_bytes)?;
        let volume: &Volume = &volumes[at];
        volume
            .complete(group)
            .map_err(|error| OpenError(format!("cannot read {:?}: {error}", volume.medium)))
    };
    store.restore(settings.clone(), manifest, recovered, found, now, complete)?;
    Ok(volumes)
}

/// Retained keys may take the index past its budget, since none may be dropped. This refuses the
/// start before they take it past the memory.
fn check_memory(store: &Store, checked_bytes: &mut u64) -> Result<(), OpenError> {
    let index_bytes = store.index_bytes();
    if index_bytes.saturating_sub(*checked_bytes) < BYTES_PER_MEMORY_CHECK {
        return Ok(());
    }
    *checked_bytes = index_bytes;
    if heap::can_grow(index_bytes) {
        return Ok(());
    }
    Err(OpenError(format!(
        "the retained keys in file.paths need an index of more than {}, and no more memory is left; \
         every value is still there, so raise the memory limit and start again",
        ByteSize(index_bytes)
    )))
}
