//! Parts of values, with checksums that follow from the writer's.
//!
//! A value has one checksum, so a part's has to be derived. The node sums the value once in *sections*,
//! and checks that the sections' checksums combine to the writer's. A whole section of a range then
//! contributes its known checksum, which the reader checks. The node reads only the sections that a range
//! covers in part, and checks those itself.

use crate::core::Value;
use lru::LruCache;
use parking_lot::Mutex;
use std::ops::Range;
use std::sync::Arc;
use tensortier_common::Status;
use tensortier_common::range::ByteRange;
use tensortier_platform::checksum;
use tensortier_platform::pages::Block;

const SECTION_BYTES: u64 = 32 << 10;
/// About how much of the heap the tables may take, which is enough for 250 GB of large values.
const MAX_TABLE_BYTES: usize = 32 << 20;
/// What a table takes besides its checksums.
const TABLE_OVERHEAD_BYTES: usize = 96;

/// A value's size and checksum. Two values that share them by chance cost time and no more, since every
/// byte is still checked against its table.
type TableKey = (u64, u32);
type Table = Arc<[u32]>;

/// The checksums of the sections of values that have been read in part lately.
pub struct SectionTables {
    tables: Mutex<(LruCache<TableKey, Table>, usize)>,
}

impl Default for SectionTables {
    fn default() -> Self {
        Self { tables: Mutex::new((LruCache::unbounded(), 0)) }
    }
}

impl SectionTables {
    /// The range of a value in DRAM, as a value that shares its pages. This may read the whole value.
    pub fn part(&self, value: Value, range: ByteRange) -> Result<Value, Status> {
        let size = value.block.size();
        if !range.fits(size) || value.layout.split().is_some() {
            return Err(Status::Mismatch);
        }
        if range.bytes() == size {
            return Ok(value);
        }
        let key = (size, value.checksum);
        let known = self.tables.lock().0.get(&key).cloned();
        let checksum = known
            .and_then(|table| checksum_of(&value.block, range, &table))
            .or_else(|| checksum_of(&value.block, range, &self.make_table(&value)?))
            .ok_or(Status::Corrupt)?;
        Ok(Value { block: value.block.part(range.runs()), layout: value.layout, checksum })
    }

    /// Forgets the table of a value that a reader has found damaged, in case it was another value's.
    pub fn forget(&self, value: &Value) {
        let (tables, bytes) = &mut *self.tables.lock();
        *bytes -= tables.pop(&(value.block.size(), value.checksum)).map_or(0, heap_bytes);
    }

    /// Returns `None` if the value is damaged.
    fn make_table(&self, value: &Value) -> Option<Table> {
        let size = value.block.size();
        let sections = (0..size.div_ceil(SECTION_BYTES)).map(|number| section(number, size));
        let mut whole = 0;
        let sum = |bytes: Range<u64>| {
            let sum = append(0, &value.block, bytes.clone());
            whole = checksum::combine(whole, sum, (bytes.end - bytes.start) as usize);
            sum
        };
        let table: Table = sections.map(sum).collect();
        (whole == value.checksum).then_some(())?;
        let (tables, bytes) = &mut *self.tables.lock();
        *bytes += heap_bytes(table.clone());
        *bytes -= tables.put((size, whole), table.clone()).map_or(0, heap_bytes);
        while *bytes > MAX_TABLE_BYTES {
            *bytes -= heap_bytes(tables.pop_lru().expect("the bytes are some table's").1);
        }
        Some(table)
    }
}

fn heap_bytes(table: Table) -> usize {
    TABLE_OVERHEAD_BYTES + size_of_val(&*table)
}

fn section(number: u64, size: u64) -> Range<u64> {
    number * SECTION_BYTES..size.min((number + 1) * SECTION_BYTES)
}

fn append(sum: u32, block: &Block, bytes: Range<u64>) -> u32 {
    block.spans_in(bytes).fold(sum, checksum::append)
}

/// Returns `None` if a section that had to be read differs from the table.
fn checksum_of(block: &Block, range: ByteRange, table: &[u32]) -> Option<u32> {
    let size = block.size();
    let mut sum = 0;
    let mut last_checked = None;
    for mut run in range.runs() {
        while !run.is_empty() {
            let number = run.start / SECTION_BYTES;
            let whole = section(number, size);
            let part = run.start..run.end.min(whole.end);
            run.start = part.end;
            let expected = table[number as usize];
            if part == whole {
                sum = checksum::combine(sum, expected, (part.end - part.start) as usize);
                continue;
            }
            if last_checked.replace(number) != Some(number) && append(0, block, whole) != expected {
                return None;
            }
            sum = append(sum, block, part);
        }
    }
    Some(sum)
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::Layout;
    use tensortier_platform::pages::Pool;
    use tensortier_platform::{Piece, copy::copy};

    /// The block has two extents, since the pool's free pages are not adjacent.
    fn value_of(bytes: &[u8], checksum: u32) -> Value {
        let pool = Pool::on_heap(256 << 10);
        let [first, _kept] = [100 << 10, 8 << 10].map(|len| pool.allocate(len).unwrap());
        drop(first);
        let mut block = pool.allocate(bytes.len() as u64).unwrap();
        assert_eq!(block.extents().len(), 2);
        let mut rest = bytes;
        block.spans_mut().for_each(|to| copy(rest.split_off(..to.len()).unwrap().into(), to));
        Value { block: block.freeze(), layout: Layout::default(), checksum }
    }

    fn random_bytes(rng: &mut fastrand::Rng) -> Vec<u8> {
        (0..200_001).map(|_| rng.u8(..)).collect()
    }

    #[test]
    fn a_part_has_the_bytes_and_the_checksum_of_its_range() {
        let mut rng = fastrand::Rng::with_seed(1);
        let bytes = random_bytes(&mut rng);
        let value = value_of(&bytes, checksum::of([&bytes[..]]));
        let tables = SectionTables::default();
        for _ in 0..300 {
            let count = rng.u32(1..6);
            let len = rng.u64(..200_000 / u64::from(count));
            let stride = len + rng.u64(..9000);
            let range = ByteRange { offset: rng.u64(..50_000), len, stride, count };
            let Ok(part) = tables.part(value.clone(), range) else {
                assert!(range.runs().last().unwrap().end > bytes.len() as u64);
                continue;
            };
            let expected: Vec<u8> = range
                .runs()
                .flat_map(|it| &bytes[it.start as usize..it.end as usize])
                .copied()
                .collect();
            let got: Vec<_> =
                part.block.spans().flat_map(|it| it.with_slice(<[u8]>::to_vec)).collect();
            assert!(got == expected && part.checksum == checksum::of([&expected[..]]), "{range:?}");
        }
    }

    #[test]
    fn damage_never_gets_a_matching_checksum() {
        let mut bytes = random_bytes(&mut fastrand::Rng::with_seed(2));
        let good = value_of(&bytes, checksum::of([&bytes[..]]));
        bytes[70_000] ^= 1;
        let damaged = value_of(&bytes, good.checksum);
        let tables = SectionTables::default();
        let part = |value: &Value, offset, len| {
            tables.part(value.clone(), ByteRange::contiguous(offset, len))
        };
        assert_eq!(part(&damaged, 0, 10).err(), Some(Status::Corrupt));
        // Now the damage comes after the table has been made.
        part(&good, 0, 10).unwrap();
        assert_eq!(part(&damaged, 69_999, 5).err(), Some(Status::Corrupt));
        let unread = part(&damaged, 10, 150_000).unwrap();
        assert_ne!(unread.checksum, checksum::of(unread.block.spans()));
    }
}
