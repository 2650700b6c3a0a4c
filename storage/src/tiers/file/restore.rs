//! Hands the records that a start has found to the store, and rebuilds each volume's space.

use super::error::Error;
use super::format::{self, Manifest, ManifestVolume, StoredGroup};
use super::plan::Location;
use super::planner::{Limits, Planner};
use super::settings::FileSettings;
use super::space::{GroupRecord, Space};
use super::tier::{FileTier, SharedVolume, record_id, split_record_id};
use super::volume::{Contents, Volume};
use super::workers::{Recovered, Writer};
use crate::core::StoredNamespace;
use crate::core::disk_protocol::{DiskSetup, EntryRef, RecordCosts};
use crate::engine::Storage;
use crate::heap;
use crate::ports::{DiskPort, Findings, VolumePort};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;
use tensortier_common::{ByteSize, NamespaceKind};

/// How many missing volumes the manifest remembers.
const MAX_MISSING_VOLUMES: usize = 64;
/// Past its budget, a start looks at the memory that is left whenever the index has grown by this.
const BYTES_PER_MEMORY_CHECK: u64 = 1 << 20;

/// One volume while its records are being restored.
struct Restoring<'a> {
    space: Space,
    volume: Volume,
    file_bytes: u64,
    /// The namespaces whose records on this volume still count, by uid.
    namespaces: HashMap<u64, &'a StoredNamespace>,
    /// By group id, the number of the flush that has written the group.
    flushes: Vec<u64>,
    /// Whether the log has said that the data file is too short.
    is_known_cut_short: bool,
}

/// The volumes that the next manifests list: those of `present` in their order, then the missing ones.
fn listed_volumes(manifest: &Manifest, present: &[u64]) -> Vec<ManifestVolume> {
    let listed = |&volume: &u64| {
        let known = manifest.volumes.iter().find(|listed| listed.volume == volume);
        // The manifest may have forgotten a volume that was missing, so none of its retained records count.
        let unknown = || ManifestVolume {
            volume,
            void_namespaces: manifest.retained().map(|it| it.uid).collect(),
        };
        known.cloned().unwrap_or_else(unknown)
    };
    let missing = manifest.volumes.iter().filter(|listed| !present.contains(&listed.volume));
    present.iter().map(listed).chain(missing.take(MAX_MISSING_VOLUMES).cloned()).collect()
}

pub fn restore(
    storage: &Arc<Storage>,
    settings: &FileSettings,
    (manifest, mut findings): (Manifest, Findings),
    volumes: Vec<(Volume, Contents)>,
    index_budget: u64,
) -> Result<Recovered, Error> {
    let present: Vec<_> = volumes.iter().map(|(_, contents)| contents.id).collect();
    let listed_volumes = listed_volumes(&manifest, &present);
    // The manifest is what keeps a missing volume's outdated records from coming back with it.
    findings.needs_manifest = listed_volumes.len() > present.len();
    let shared = |(volume, contents): &(Volume, Contents)| {
        SharedVolume::new(contents.id, volume.medium.clone(), contents.capacity_bytes)
    };
    let tier = Arc::new(FileTier {
        store_id: manifest.store_id,
        volumes: volumes.iter().map(shared).collect(),
        listed_volumes: Mutex::new(listed_volumes.clone()),
        writing_marker: Mutex::new(()),
    });
    let setup = DiskSetup {
        store_id: manifest.store_id,
        volumes: volumes.iter().map(|(_, contents)| (contents.id, contents.flags)).collect(),
        namespaces: manifest.namespaces.clone(),
        manifest_sequence: manifest.sequence,
        max_objects: settings.max_objects,
        sharding: settings.sharding,
        put_wait: settings.put_wait,
        costs: RecordCosts {
            bytes: format::record_bytes,
            bytes_alone: format::bytes_alone,
            batch_bytes: format::GROUP_BYTES,
        },
    };
    let port = storage.add_disk_tier(tier.clone(), &setup);

    let mut groups = Vec::new();
    let mut restoring = Vec::new();
    for (number, ((volume, contents), listed)) in
        volumes.into_iter().zip(&listed_volumes).enumerate()
    {
        let (void, current): (Vec<_>, Vec<_>) =
            manifest.namespaces.iter().partition(|it| listed.void_namespaces.contains(&it.uid));
        for namespace in void.iter().filter(|_| !contents.groups.is_empty()) {
            tracing::error!(
                namespace = namespace.name,
                "the node has gone on without a path that is now back, so its values there are void"
            );
            findings.errors += 1;
        }
        findings.errors += contents.damaged_groups;
        findings.has_lost_records |= manifest.has_retained() && contents.damaged_groups > 0;
        groups.extend(contents.groups.into_iter().map(|group| (number, group)));
        restoring.push(Restoring {
            space: Space::new(tier.clone(), number),
            volume,
            file_bytes: contents.file_bytes,
            namespaces: current.into_iter().map(|namespace| (namespace.uid, namespace)).collect(),
            flushes: Vec::new(),
            is_known_cut_short: false,
        });
    }
    // The order of access is not stored, so that of the puts takes its place.
    groups.sort_unstable_by_key(|(number, group)| (group.first_version, *number, group.offset));
    let mut checked_bytes = index_budget;
    for (number, mut group) in groups {
        restoring[number].restore_group(&port, &mut group, &mut findings)?;
        let (has_evicted, index_bytes) = port.trim_restored();
        if has_evicted {
            restoring.iter_mut().for_each(|volume| volume.catch_up(&port));
        }
        check_memory(index_bytes, &mut checked_bytes)?;
    }
    restoring.iter_mut().for_each(|volume| volume.catch_up(&port));
    port.finish_restore(findings);

    let limits = Limits::new(storage.pool().capacity_bytes(), index_budget, restoring.len());
    let writer = |Restoring { space, volume, file_bytes, .. }: Restoring<'_>| {
        let is_oversized = file_bytes > space.capacity_bytes();
        Writer { planner: Planner::new(space, limits, is_oversized), volume }
    };
    Ok(Recovered { port, writers: restoring.into_iter().map(writer).collect() })
}

impl Restoring<'_> {
    /// Applies the store's deletions, and reports the space that results.
    fn catch_up(&mut self, port: &DiskPort) {
        let mut port = port.volume(self.space.number);
        self.space.apply(port.call(|store| store.take_changes()));
        let space = self.space.report();
        port.call(|store| store.report(space));
    }

    fn restore_group(
        &mut self,
        port: &DiskPort,
        stored: &mut StoredGroup,
        findings: &mut Findings,
    ) -> Result<(), Error> {
        let unreadable = |source| Error::Read { path: self.volume.medium.path().into(), source };
        self.volume.reload_header(stored).map_err(unreadable)?;
        let header = stored.header();
        let extents = header.extents();
        // Space is erased before it is reused, so groups overlap only if the disk has lost a synced write.
        let Some(block) = self.space.shared().pool.claim(&extents) else {
            tracing::error!(
                offset = stored.offset,
                "dropped a group of records that overlaps another"
            );
            findings.errors += 1;
            findings.has_lost_records = true;
            return Ok(());
        };
        let file_bytes = self.file_bytes;
        let is_whole = extents.iter().all(|extent| extent.offset + extent.len <= file_bytes);
        if !is_whole
            && stored.live.contains(&true)
            && !std::mem::replace(&mut self.is_known_cut_short, true)
        {
            tracing::error!(file_bytes, "a data file has been cut short, and values are lost");
            findings.errors += 1;
        }
        let offsets = header.payload_offsets(stored.sealed.len()).into_iter().map(|it| it as u32);
        let location = Location { extents, block, offsets: offsets.collect() };
        let records = &header.records;
        let unowned =
            |record| GroupRecord { entry: EntryRef::NONE, bytes: format::bytes_of(record) as u32 };
        let group = self.space.add(
            location,
            records.iter().map(unowned).collect(),
            format::is_large(records[0].len),
        );

        assert_eq!(group as usize, self.flushes.len(), "no group is freed before the first flush");
        self.flushes.push(stored.flush);

        let mut live = Vec::new();
        for (index, record) in records.iter().enumerate() {
            findings.highest_version = findings.highest_version.max(record.version);
            // A retained key stays even if its bytes are gone, so that a get of it reports the loss.
            let is_wanted = |it: &&&StoredNamespace| is_whole || it.kind == NamespaceKind::Retained;
            match self.namespaces.get(&record.namespace).filter(is_wanted) {
                Some(&namespace) if stored.live[index] => live.push((index, namespace, record)),
                _ => self.space.delete(record_id(group, index)),
            }
        }
        let marks_are_right =
            !stored.torn && live.len() == stored.live.iter().filter(|&&it| it).count();
        if marks_are_right && !live.is_empty() {
            self.space.changed.remove(&group);
        }
        let named = live.iter().map(|&(index, of, record)| (record_id(group, index), of, record));
        let is_later_than = |other| self.flushes[split_record_id(other).0 as usize] < stored.flush;
        let entries = port.restore(self.space.number, named, is_later_than);
        for (&(index, ..), entry) in live.iter().zip(entries) {
            self.space.groups[group as usize].records[index].entry =
                entry.unwrap_or(EntryRef::NONE);
        }
        self.catch_up(port);
        Ok(())
    }
}

/// Retained keys may take the index past its budget, since none may be dropped. This refuses the start
/// before they take it past the node's memory.
fn check_memory(index_bytes: u64, checked_bytes: &mut u64) -> Result<(), Error> {
    if index_bytes.saturating_sub(*checked_bytes) < BYTES_PER_MEMORY_CHECK {
        return Ok(());
    }
    *checked_bytes = index_bytes;
    if heap::can_grow(index_bytes) {
        Ok(())
    } else {
        Err(Error::IndexTooLarge(ByteSize(index_bytes)))
    }
}
