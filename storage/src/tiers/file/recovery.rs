//! The start of the tier: which paths belong together, and whether all that are needed are there.
//!
//! No stored data is changed before all paths have been surveyed and found to agree.

use super::error::Error;
use super::format::Manifest;
use super::medium::Medium;
use super::restore::restore;
use super::settings::FileSettings;
use super::volume::{Survey, Volume};
use super::workers::Recovered;
use crate::engine::Storage;
use crate::ports::Findings;
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use tensortier_platform::pages::PAGE_BYTES;

/// A header numbers pages in 32 bits.
const MAX_PATH_BYTES: u64 = u32::MAX as u64 * PAGE_BYTES;
/// The headers that a start keeps in memory take at most 1/8 of the index's budget. It reads the others
/// a second time when it restores their records.
const HEADER_SHARE: u64 = 8;

/// For each of `file.paths`, its files or why they could not be opened.
pub type Media = Vec<io::Result<Arc<dyn Medium>>>;

/// Refuses paths that must not be touched, and returns the latest manifest.
fn agree(surveys: &[&Survey]) -> Result<Option<Manifest>, Error> {
    let volume_of = |survey: &Survey| survey.identity().map(|identity| identity.volume);
    let mut first = None;
    for (at, survey) in surveys.iter().enumerate() {
        let path = survey.medium.path().to_owned();
        if let Some(format) = survey.newer_format() {
            return Err(Error::NewerFormat { path, format });
        }
        let is_twin =
            |other: &&&Survey| volume_of(survey).is_some() && volume_of(other) == volume_of(survey);
        if let Some(twin) = surveys[..at].iter().find(is_twin) {
            return Err(Error::Copied { path, other: twin.medium.path().to_owned() });
        }
        let in_manifests = survey.manifests().map(|manifest| manifest.store_id);
        for store_id in
            survey.identity().map(|identity| identity.store_id).into_iter().chain(in_manifests)
        {
            let (known, other) = *first.get_or_insert((store_id, survey));
            if store_id != known {
                return Err(Error::OtherNode { path, other: other.medium.path().to_owned() });
            }
        }
    }
    let manifests = surveys.iter().flat_map(|survey| survey.manifests());
    let latest = manifests.max_by_key(|manifest| manifest.sequence);
    Ok(latest.cloned().or(first.map(|(store_id, _)| Manifest { store_id, ..Manifest::default() })))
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
            // If the manifest knows the disk, it also knows better whether that is needed.
            let is_needed = |id: &u64| {
                disks.contains_key(id) || manifest.volumes.iter().all(|it| it.volume != *id)
            };
            disks.extend(recorded.filter(is_needed).map(|id| (id, Some(path))));
        }
        Self { settings, disks }
    }

    /// Refuses to start unless each disk is `present` or has been given up. Returns those given up.
    fn check(&self, present: &[u64], failures: &[String]) -> Result<Vec<u64>, Error> {
        let missing = self.disks.iter().filter(|(id, _)| !present.contains(id));
        let (given_up, wanted): (Vec<_>, Vec<_>) =
            missing.partition(|(id, _)| self.settings.without_disks.contains(id));
        if wanted.is_empty() {
            return Ok(given_up.into_iter().map(|(&id, _)| id).collect());
        }
        let places = wanted.iter().filter_map(|(_, path)| Some(format!("{:?} had one", (**path)?)));
        Err(Error::MissingDisks {
            hints: places.chain(failures.iter().cloned()).collect(),
            disks: wanted.iter().map(|(id, _)| **id).collect(),
        })
    }
}

fn describe_failures<T>(settings: &FileSettings, results: &[io::Result<T>]) -> Vec<String> {
    let describe = |(path, result): (&PathBuf, &io::Result<T>)| {
        Some(format!("{path:?}: {}", result.as_ref().err()?))
    };
    settings.paths.iter().zip(results).filter_map(describe).collect()
}

/// Registers the tier with an empty `storage`, and fills that from the paths that work.
pub fn recover(
    storage: &Arc<Storage>,
    settings: &FileSettings,
    media: Media,
) -> Result<Recovered, Error> {
    let path_bytes = (settings.capacity_bytes / media.len() as u64).min(MAX_PATH_BYTES);
    let path_bytes = path_bytes / PAGE_BYTES * PAGE_BYTES;
    let surveys: Vec<_> = media.into_iter().map(|medium| Survey::new(medium?)).collect();
    let readable: Vec<_> = surveys.iter().flatten().collect();
    let manifest = agree(&readable)?
        .unwrap_or(Manifest { store_id: fastrand::u128(..), ..Manifest::default() });
    let needed = NeededDisks::new(settings, &manifest);
    // An empty path is about to be formatted, so a disk that is not mounted must be noticed now.
    let surveyed: Vec<_> = readable.iter().filter_map(|it| Some(it.identity()?.volume)).collect();
    needed.check(&surveyed, &describe_failures(settings, &surveys))?;
    let mut findings = Findings::default();
    let is_lost = |it: &&&Survey| it.is_lost() || (manifest.sequence == 0 && it.has_been_written());
    for survey in readable.iter().filter(is_lost) {
        tracing::error!(path = ?survey.medium, "its files are missing or damaged, and its values are lost");
        findings.errors += 1;
        findings.has_lost_records = true;
    }
    let index_budget = storage.with_store(|store| store.index_budget());
    let header_room = index_budget / HEADER_SHARE / surveys.len() as u64;
    let opened: Vec<_> = std::thread::scope(|scope| {
        let open = |survey: io::Result<Survey>| {
            let id = fastrand::u64(..);
            scope.spawn(move || {
                Volume::open(survey?, manifest.store_id, id, path_bytes, header_room)
            })
        };
        let threads: Vec<_> = surveys.into_iter().map(open).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("opening a path has panicked"))
            .collect()
    });
    let failures = describe_failures(settings, &opened);
    let volumes: Vec<_> = opened.into_iter().flatten().collect();
    let present: Vec<_> = volumes.iter().map(|(_, contents)| contents.id).collect();
    let given_up = needed.check(&present, &failures)?;
    if volumes.is_empty() {
        return Err(Error::NoUsablePath(failures));
    }
    for failure in &failures {
        tracing::error!("going on without {failure}");
        findings.errors += 1;
    }
    for disk in given_up {
        tracing::error!("going on without disk {disk:016x}, as asked: its values are lost here");
        findings.has_lost_records = true;
    }
    restore(storage, settings, (manifest, findings), volumes, index_budget)
}
