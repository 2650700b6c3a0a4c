//! The record of a value that is in DRAM. `docs/internals/formats.md` has its bytes.
//!
//! Every put writes one, and bincode's integers of varying length would make a small put 3% slower.

use tensortier_common::wire::Extent;
use tensortier_platform::pages::Extents;

// The flags in the first byte. No other kind of record starts with `IS_VALUE`.
const IS_VALUE: u8 = 0x80;
const IS_DURABLE: u8 = 1;
const HAS_VERSION: u8 = 2;
const HAS_EXPIRY: u8 = 4;

const MAX_FIELD_BYTES: usize = 32;
const EXTENT_BYTES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ValueRecord<'a> {
    /// The uid of its namespace.
    pub namespace: u64,
    pub key: &'a [u8],
    pub layout: &'a [u8],
    pub version: Option<u64>,
    pub checksum: u32,
    /// See [`Expiry::stored`](crate::time::Expiry::stored).
    pub expiry: Option<u64>,
    pub durable: bool,
}

impl<'a> ValueRecord<'a> {
    /// `label_len` is the length of the key and the layout together.
    #[inline]
    pub fn max_len(label_len: usize, extents: &[Extent]) -> usize {
        MAX_FIELD_BYTES + extents.len() * EXTENT_BYTES + label_len
    }

    /// The key and the layout must be within their limits.
    #[inline]
    pub fn encode(&self, extents: &[Extent], out: &mut Vec<u8>) {
        let flag = |is_set: bool, flag: u8| u8::from(is_set) * flag;
        let flags = IS_VALUE
            | flag(self.durable, IS_DURABLE)
            | flag(self.version.is_some(), HAS_VERSION)
            | flag(self.expiry.is_some(), HAS_EXPIRY);
        let lens = (self.layout.len() as u64) << 8 | (self.key.len() as u64) << 16;
        let mut add = |word: u64| out.extend_from_slice(&word.to_le_bytes());
        add(u64::from(flags) | lens | u64::from(self.checksum) << 32);
        add(self.namespace);
        self.version.into_iter().chain(self.expiry).for_each(&mut add);
        for extent in extents {
            add(extent.offset);
            add(extent.len);
        }
        out.extend_from_slice(self.key);
        out.extend_from_slice(self.layout);
    }

    /// Returns `None` for any other kind of record.
    #[inline]
    pub fn decode(body: &'a [u8]) -> Option<(Self, Extents)> {
        let head = u64::from_le_bytes(*body.first_chunk()?);
        let has = |flag: u8| head as u8 & flag != 0;
        let (layout_len, key_len) =
            (usize::from((head >> 8) as u8), usize::from((head >> 16) as u16));
        let (words, label) = body.split_at(body.len().checked_sub(key_len + layout_len)?);
        let (key, layout) = label.split_at(key_len);
        let mut words = words.as_chunks().0.iter().skip(1).map(|&word| u64::from_le_bytes(word));
        let namespace = words.next().filter(|_| has(IS_VALUE))?;
        let version = if has(HAS_VERSION) { Some(words.next()?) } else { None };
        let expiry = if has(HAS_EXPIRY) { Some(words.next()?) } else { None };
        let mut extents = Extents::new();
        while let Some(offset) = words.next() {
            extents.push(Extent { offset, len: words.next()? });
        }
        let (checksum, durable) = ((head >> 32) as u32, has(IS_DURABLE));
        Some((Self { namespace, key, layout, version, checksum, expiry, durable }, extents))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tensortier_common::limits::MAX_KEY_BYTES;

    #[test]
    fn a_record_reads_back_with_any_of_its_optional_fields_and_the_longest_label() {
        let extents = [Extent { offset: 1 << 43, len: 4096 }, Extent { offset: 0, len: 1 }];
        for case in 0..24 {
            let record = ValueRecord {
                namespace: u64::MAX,
                key: &[1; MAX_KEY_BYTES],
                layout: &[2; 255],
                version: (case & 1 != 0).then_some(3),
                checksum: u32::MAX,
                expiry: (case & 2 != 0).then_some(4),
                durable: case & 4 != 0,
            };
            let extents = &extents[..case / 8];
            let mut body = Vec::new();
            record.encode(extents, &mut body);
            assert!(body.len() <= ValueRecord::max_len(MAX_KEY_BYTES + 255, extents));
            assert_eq!(ValueRecord::decode(&body), Some((record, extents.into())));
        }
    }
}
