//! Rebuilding the store from what its volumes hold.

use super::space::{Place, Slot, Space};
use super::{Filer, Filing, State};
use crate::file::FileSettings;
use crate::file::format::{self, CrashFlags, Header, Manifest, Member, Record, StoredGroup};
use crate::index::Entry;
use crate::namespaces::GenerationId;
use crate::{OpenError, Store, Timestamp};
use foldhash::HashMap;
use tensortier_common::NamespaceKind;

/// Volumes that the manifest remembers after they have gone missing.
const MAX_ABSENT: usize = 64;

#[derive(Debug)]
pub struct Recovered {
    pub id: u64,
    pub capacity_bytes: u64,
    /// The file's length when it was found.
    pub found_bytes: u64,
    pub groups: Vec<StoredGroup>,
    pub damaged_groups: u64,
    pub flags: CrashFlags,
}

impl Store {
    /// What all of the node's paths are marked with, if it has a file tier.
    pub fn id_on_disk(&self) -> Option<u128> {
        self.filer.is_on().then_some(self.filer.store_id)
    }

    /// Gives an empty store its file tier. `found` is what the start has found wrong so far.
    /// `complete` is called before each group with the number of its volume, and gives it its header.
    pub(crate) fn restore(
        &mut self,
        settings: FileSettings,
        manifest: Manifest,
        volumes: Vec<Recovered>,
        found: CrashFlags,
        now: Timestamp,
        mut complete: impl FnMut(&Self, usize, &mut StoredGroup) -> Result<(), OpenError>,
    ) -> Result<(), OpenError> {
        self.begin(now);
        let spaces = volumes.iter().map(|volume| {
            let mut space = Space::new(volume.id, volume.capacity_bytes);
            space.oversized = volume.found_bytes > volume.capacity_bytes;
            space.flags = volume.flags;
            space
        });
        self.filer = Filer::new(settings, spaces.collect());
        self.filer.flags.inherited =
            volumes.iter().map(|volume| volume.flags).fold(found, CrashFlags::union);
        // A path that is missing may hold later versions than any that are found.
        self.next_version = now.0.max(1);
        self.filer.store_id = manifest.store;
        // Of manifests that have gone separate ways, the later one wins.
        self.filer.sequence_base = (manifest.sequence + 1).max(now.0);
        let generations: HashMap<u64, GenerationId> = manifest
            .namespaces
            .iter()
            .map(|stored| (stored.uid, self.namespaces.restore(stored)))
            .collect();

        let has_retained = manifest.has_retained();
        let (mut members, mut absent): (Vec<_>, Vec<_>) = manifest
            .members
            .into_iter()
            .partition(|member| volumes.iter().any(|volume| volume.id == member.volume));
        let mut trusted = Vec::new();
        for volume in &volumes {
            if members.iter().all(|member| member.volume != volume.id) {
                let retained = manifest
                    .namespaces
                    .iter()
                    .filter(|stored| stored.kind == NamespaceKind::Retained);
                members.push(Member {
                    volume: volume.id,
                    stale: retained.map(|stored| stored.uid).collect(),
                });
            }
            let own = members.iter().find(|member| member.volume == volume.id).expect("just added");
            let voided = manifest
                .namespaces
                .iter()
                .filter(|stored| own.stale.contains(&stored.uid) && !volume.groups.is_empty());
            for stored in voided {
                tracing::error!(
                    namespace = stored.name,
                    "the node has gone on without a path that is now back, so its values there are void"
                );
                self.counters.file_errors += 1;
            }
            let mut current = generations.clone();
            current.retain(|uid, _| !own.stale.contains(uid));
            trusted.push(current);
        }
        absent.truncate(MAX_ABSENT);
        if !absent.is_empty() {
            self.require_manifest();
        }
        members.append(&mut absent);
        self.filer.members = members;
        self.counters.file_errors +=
            volumes.iter().map(|volume| volume.damaged_groups).sum::<u64>();

        self.filer.flags.inherited.damaged |=
            has_retained && volumes.iter().any(|it| it.damaged_groups > 0);

        let lengths: Vec<u64> = volumes.iter().map(|volume| volume.found_bytes).collect();
        let mut groups: Vec<_> = (0..)
            .zip(volumes)
            .flat_map(|(at, volume)| volume.groups.into_iter().map(move |group| (at, group)))
            .collect();
        // The order of use is not stored, so that of the puts stands in for it.
        groups.sort_unstable_by_key(|(at, group)| (group.first_version, *at, group.offset));
        for (volume, mut group) in groups {
            complete(self, usize::from(volume), &mut group)?;
            self.restore_group(
                volume,
                &group,
                &trusted[usize::from(volume)],
                lengths[usize::from(volume)],
            );
            self.budget.begin_turn();
            while self.trim_index() {}
        }
        Ok(())
    }

    fn restore_group(
        &mut self,
        volume: u8,
        stored: &StoredGroup,
        trusted: &HashMap<u64, GenerationId>,
        file_bytes: u64,
    ) {
        let header = stored.header();
        let extents = header.extents();
        let offsets = header.payload_offsets(stored.sealed.len());
        let Header { records, .. } = header;
        let space = &mut self.filer.volumes[usize::from(volume)];
        // Space is erased before it is reused, so groups overlap only if the disk has lied.
        let Some(block) = space.pool.claim(&extents) else {
            tracing::error!(
                offset = stored.offset,
                "dropped a group of records that overlaps another"
            );
            self.filer.flags.inherited.damaged = true;
            self.counters.file_errors += 1;
            return;
        };
        let whole = extents.iter().all(|extent| extent.offset + extent.len <= file_bytes);
        if !whole && stored.live.contains(&true) && !std::mem::replace(&mut space.cut_short, true) {
            tracing::error!(file_bytes, "a data file has been cut short, and values are lost");
            self.counters.file_errors += 1;
        }
        let slots =
            records.iter().map(|record| Slot { entry: Slot::DEAD, cost: record.cost() as u32 });
        let group = space.add(extents, block, slots.collect(), format::is_large(records[0].len));
        for (slot, ((record, &live), offset)) in
            (0..).zip(records.iter().zip(&stored.live).zip(offsets))
        {
            let place = Place { group, offset: offset as u32, slot, volume };
            self.next_version = self.next_version.max(record.version + 1);
            let generation = trusted.get(&record.namespace).copied().filter(|&generation| {
                // A retained key stays, so that its get says what happened to it.
                let readable = whole || self.namespaces.kind(generation) == NamespaceKind::Retained;
                live && readable && Timestamp::from_stored(record.expiry) > self.now
            });
            if !generation.is_some_and(|generation| self.restore_record(generation, record, place))
            {
                let debt =
                    generation.map(|generation| self.index.full_hash(generation, &record.key));
                self.filer.volumes[usize::from(volume)].kill(place, debt);
            }
        }
        let space = &mut self.filer.volumes[usize::from(volume)];
        let untouched = space.groups[group as usize]
            .slots
            .iter()
            .zip(&stored.live)
            .all(|(slot, &live)| (slot.entry != Slot::DEAD) == live);
        if untouched && !stored.torn && space.groups[group as usize].live_bytes > 0 {
            space.changed.remove(&group);
        }
    }

    /// Returns false if the key already has this version or a later one.
    fn restore_record(&mut self, generation: GenerationId, record: &Record, place: Place) -> bool {
        if let Some(other) = self.index.find(generation, &record.key) {
            if self.index.version(other) >= record.version {
                return false;
            }
            self.discard(other);
        }
        let expiry = Timestamp::from_stored(record.expiry);
        let id = self.insert(Entry::new(
            generation,
            &record.key,
            &record.layout,
            record.checksum,
            expiry,
        ));
        self.index.set_version(id, record.version);
        let serial = self.filer.next_serial;
        self.filer.next_serial += 1;
        let group = &mut self.filer.volumes[usize::from(place.volume)].groups[place.group as usize];
        group.slots[usize::from(place.slot)].entry = id;
        self.update(id, |_, filing| {
            let &Record { len: size, durable, .. } = record;
            let state = State::Filed;
            let volume = place.volume;
            *filing =
                Filing { size, serial, place: Some(place), volume, state, durable, ..*filing };
        });
        self.note_size(id);
        true
    }
}
