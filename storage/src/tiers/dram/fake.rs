//! DRAM that outlives a simulated process, with no directory, no lock and no clients on its host.

use crate::core::Inheritance;
use crate::core::restart::Found;
use rustix::fs::{MemfdFlags, memfd_create};
use std::fs::File;
use std::os::unix::fs::FileExt;
use tensortier_platform::{Arena, CellFile};

const CHUNK_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct FakeDram {
    arena: File,
    records: File,
}

impl Default for FakeDram {
    fn default() -> Self {
        Self::with_bytes(&[], &[])
    }
}

impl FakeDram {
    pub fn with_bytes(arena: &[u8], records: &[u8]) -> Self {
        let file_with = |bytes| {
            let file = File::from(memfd_create("fake-dram", MemfdFlags::CLOEXEC).expect("a memfd"));
            file.write_all_at(bytes, 0).expect("a memfd takes any write");
            file
        };
        Self { arena: file_with(arena), records: file_with(records) }
    }

    /// The bytes of the arena and of the records.
    pub fn bytes(&self) -> [Vec<u8>; 2] {
        [&self.arena, &self.records].map(|file| {
            let mut bytes = vec![0; file.metadata().expect("it is open").len() as usize];
            file.read_exact_at(&mut bytes, 0).expect("it has that length");
            bytes
        })
    }

    /// What a kill at this moment leaves. A simulated process may go on for a moment after its kill, and
    /// does not change this.
    #[must_use]
    pub fn after_kill(&self) -> Self {
        let [arena, records] = self.bytes();
        Self::with_bytes(&arena, &records)
    }

    pub fn open(&self, capacity_bytes: usize) -> (Arena, Inheritance) {
        let [arena, records] =
            [&self.arena, &self.records].map(|it| it.try_clone().expect("a descriptor"));
        let arena_bytes = arena.metadata().expect("it is open").len().max(capacity_bytes as u64);
        let cells =
            CellFile::open(records, 5 * CHUNK_BYTES, CHUNK_BYTES).expect("it can be mapped");
        let (table, found) = Found::read(cells);
        let left = Inheritance {
            table,
            found,
            lock: None,
            arena: 0,
            arena_bytes,
            held: Vec::new(),
            is_suspect: false,
            gives_up_disk: false,
        };
        (Arena::on_file(arena.into(), capacity_bytes).expect("it can be mapped"), left)
    }
}
