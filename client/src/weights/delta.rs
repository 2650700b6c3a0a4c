//! The format of a delta: the bytes in which a fragment differs from its base.
//!
//! It is a list of entries, each for eight bytes of which some differ. An entry has the distance from the
//! start of the one before in LEB128, a byte with a bit for each byte that differs, and those bytes' new
//! values. So a delta can be applied to any part of a fragment, and applying it twice does no harm.

const WORD: usize = 8;
/// The words that are compared before their differences are written.
const BLOCK_WORDS: usize = 512;

pub struct Encoder {
    bytes: Vec<u8>,
    max_bytes: usize,
    /// The position of the next byte to compare, and that of the latest entry.
    position: usize,
    last_entry: usize,
}

impl Encoder {
    pub fn new(max_bytes: usize) -> Self {
        Self { bytes: Vec::new(), max_bytes, position: 0, last_entry: 0 }
    }

    /// Compares the next bytes. It does nothing once the delta is too large.
    pub fn compare(&mut self, old: &[u8], new: &[u8]) {
        assert_eq!(old.len(), new.len());
        let ((old_words, old_rest), (new_words, new_rest)) = (old.as_chunks(), new.as_chunks());
        let mut differing = [0; BLOCK_WORDS];
        for (old, new) in old_words.chunks(BLOCK_WORDS).zip(new_words.chunks(BLOCK_WORDS)) {
            if self.bytes.len() > self.max_bytes {
                return;
            }
            // The words that differ are found without a branch, which would often be mispredicted.
            let mut count = 0;
            for (index, (old, new)) in old.iter().zip(new).enumerate() {
                differing[count % BLOCK_WORDS] = index as u16;
                count += usize::from(u64::from_le_bytes(*old) != u64::from_le_bytes(*new));
            }
            for index in differing[..count].iter().copied().map(usize::from) {
                self.add(self.position + index * WORD, old[index], new[index]);
            }
            self.position += old.len() * WORD;
        }
        if old_rest != new_rest {
            let padded = |rest: &[u8]| std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
            self.add(self.position, padded(old_rest), padded(new_rest));
        }
        self.position += old_rest.len();
    }

    #[inline]
    fn add(&mut self, position: usize, old: [u8; WORD], new: [u8; WORD]) {
        let mut entry = [0; 24];
        let mut len = 0;
        let mut distance = position - std::mem::replace(&mut self.last_entry, position);
        while distance >= 1 << 14 {
            entry[len] = distance as u8 | 0x80;
            (distance, len) = (distance >> 7, len + 1);
        }
        // The rest is without branches too.
        let is_long = distance >= 0x80;
        entry[len] = distance as u8 & 0x7f | u8::from(is_long) << 7;
        entry[len + 1] = (distance >> 7) as u8;
        let mask_at = len + 1 + usize::from(is_long);
        len = mask_at + 1;
        let mut mask = 0;
        for at in 0..WORD {
            entry[len] = new[at];
            len += usize::from(old[at] != new[at]);
            mask |= u8::from(old[at] != new[at]) << at;
        }
        entry[mask_at] = mask;
        let end = self.bytes.len() + len;
        self.bytes.extend_from_slice(&entry);
        self.bytes.truncate(end);
    }

    /// The delta, unless it is too large.
    pub fn finish(self) -> Option<Vec<u8>> {
        (self.bytes.len() <= self.max_bytes).then_some(self.bytes)
    }
}

/// Calls `change` with the position and the new value of each byte that differs, in rising order. It
/// returns `None` at the first entry that is incomplete.
pub fn for_each_change(delta: &[u8], mut change: impl FnMut(u64, u8)) -> Option<()> {
    let mut bytes = delta.iter().copied();
    let mut position = 0_u64;
    while bytes.len() > 0 {
        for shift in (0..).step_by(7) {
            let digit = bytes.next().filter(|_| shift < 32)?;
            position += u64::from(digit & 0x7f) << shift;
            if digit < 0x80 {
                break;
            }
        }
        let mut mask = bytes.next()?;
        while mask != 0 {
            change(position + u64::from(mask.trailing_zeros()), bytes.next()?);
            mask &= mask - 1;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(old: &[u8], new: &[u8], step: usize, max_bytes: usize) -> Option<Vec<u8>> {
        let mut encoder = Encoder::new(max_bytes);
        old.chunks(step).zip(new.chunks(step)).for_each(|(old, new)| encoder.compare(old, new));
        encoder.finish()
    }

    #[test]
    fn a_delta_turns_its_base_into_the_new_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for changes in [0, 1, 3, 500, 100_000] {
            let mut bytes: Vec<_> = (0..100_003).map(|_| rng.u8(..)).collect();
            let mut new = bytes.clone();
            (0..changes).for_each(|_| new[rng.usize(..100_003)] = rng.u8(..));
            let delta = encode(&bytes, &new, rng.usize(1..50_000), usize::MAX).unwrap();
            for_each_change(&delta, |at, byte| bytes[at as usize] = byte).unwrap();
            assert!(bytes == new && delta.len() <= 5 * changes, "{changes}");
        }
    }

    #[test]
    fn a_delta_keeps_its_stored_bytes() {
        let mut new = [0; 300];
        (new[1], new[2], new[299]) = (5, 6, 7);
        let delta = encode(&[0; 300], &new, 300, 8).unwrap();
        assert_eq!(delta, [0, 0b110, 5, 6, 0xa8, 2, 0b1000, 7]);
        assert_eq!(encode(&[0; 300], &new, 300, 7), None);
        assert_eq!(for_each_change(&delta[..7], |_, _| ()), None);
        assert_eq!(for_each_change(&[0xff; 20], |_, _| ()), None);
    }
}
