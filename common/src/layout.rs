//! The dtype and shape that travel with a value.

use crate::limits::MAX_LAYOUT_BYTES;
use crate::split::Split;
use bincode::de::read::Reader;
use bincode::enc::write::Writer;
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use smallvec::SmallVec;

/// Takes the place of the framework in the layout of a split value's head.
const HEAD_TAG: u8 = 3;

/// The library whose array was put, so that a get can return the same type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Framework {
    Numpy = 1,
    Torch = 2,
}

/// A value's dtype and shape. The default describes plain bytes.
///
/// A node holds a layout for every value, so the layout stays in its compact encoding: the
/// framework, the length of the dtype's name, the name, and then each dimension in LEB128.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Layout(SmallVec<[u8; 24]>);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a dtype's description and a shape must take from 1 to {MAX_LAYOUT_BYTES} bytes together")]
#[non_exhaustive]
pub struct LayoutError;

impl Layout {
    /// `dtype` is a name such as `float32` or `bfloat16`. The store only compares it.
    pub fn tensor(framework: Framework, dtype: &str, shape: &[u64]) -> Result<Self, LayoutError> {
        let name_len = u8::try_from(dtype.len()).map_err(|_| LayoutError)?;
        let mut bytes = SmallVec::<[u8; 24]>::from_slice(&[framework as u8, name_len]);
        bytes.extend_from_slice(dtype.as_bytes());
        for &dimension in shape {
            let mut rest = dimension;
            while rest >= 0x80 {
                bytes.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            bytes.push(rest as u8);
        }
        Self::from_bytes(&bytes)
    }

    /// The inverse of [`Layout::as_bytes`].
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, LayoutError> {
        if bytes.first() != Some(&HEAD_TAG) {
            return Self::of_whole_value(bytes);
        }
        let head = Self(SmallVec::from_slice(bytes));
        (bytes.len() <= MAX_LAYOUT_BYTES && head.split().is_some())
            .then_some(head)
            .ok_or(LayoutError)
    }

    /// The layout of the head of a split value whose own layout is `inner`.
    #[doc(hidden)]
    pub fn head(split: Split, inner: &Self) -> Result<Self, LayoutError> {
        Self::from_bytes(&[&[HEAD_TAG][..], &split.to_bytes(), &inner.0].concat())
    }

    /// The inverse of [`Layout::head`].
    #[doc(hidden)]
    #[inline]
    pub fn split(&self) -> Option<(Split, Self)> {
        let (split, inner) = Split::from_bytes(self.0.strip_prefix(&[HEAD_TAG])?)?;
        Some((split, Self::of_whole_value(inner).ok()?))
    }

    fn of_whole_value(bytes: &[u8]) -> Result<Self, LayoutError> {
        let layout = Self(SmallVec::from_slice(bytes));
        let valid = bytes.is_empty()
            || (bytes.len() <= MAX_LAYOUT_BYTES
                && layout.framework().is_some()
                && layout.dtype().is_some_and(|name| !name.is_empty())
                && layout.dimensions().all(|dimension| dimension.is_some()));
        if valid { Ok(layout) } else { Err(LayoutError) }
    }

    #[doc(hidden)]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn framework(&self) -> Option<Framework> {
        [Framework::Numpy, Framework::Torch]
            .into_iter()
            .find(|&f| self.0.first() == Some(&(f as u8)))
    }

    pub fn dtype(&self) -> Option<&str> {
        self.framework().and_then(|_| str::from_utf8(self.0.get(2..self.name_end())?).ok())
    }

    pub fn shape(&self) -> Option<Vec<u64>> {
        self.framework().and_then(|_| self.dimensions().collect())
    }

    /// Whether a buffer of this layout may receive the value, if it has its size. Plain bytes match any
    /// dtype, and an array of fewer than two dimensions any shape.
    #[doc(hidden)]
    pub fn accepts(&self, buffer: &Self) -> bool {
        let Some((ours, theirs)) = self.dtype().zip(buffer.dtype()) else { return true };
        let is_flat = |layout: &Self| layout.dimensions().nth(1).is_none();
        ours == theirs
            && (is_flat(self) || is_flat(buffer) || self.dimensions().eq(buffer.dimensions()))
    }

    /// The same dtype with no dimensions. A buffer with this layout accepts a value of any shape.
    #[doc(hidden)]
    #[must_use]
    pub fn without_shape(mut self) -> Self {
        self.0.truncate(self.name_end());
        self
    }

    fn name_end(&self) -> usize {
        2 + usize::from(self.0.get(1).copied().unwrap_or(0))
    }

    fn dimensions(&self) -> impl Iterator<Item = Option<u64>> {
        let encoded = self.0.get(self.name_end()..).unwrap_or_default();
        encoded.split_inclusive(|byte| byte & 0x80 == 0).map(|digits| {
            digits.last().filter(|last| *last & 0x80 == 0)?;
            let append = |high: u64, digit| Some(high.checked_mul(0x80)? | u64::from(digit & 0x7f));
            digits.iter().copied().rev().try_fold(0, append)
        })
    }
}

impl std::fmt::Debug for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.dtype().zip(self.shape()) {
            Some((dtype, shape)) => write!(f, "{dtype:?}{shape:?}"),
            None => f.write_str("bytes"),
        }
    }
}

impl Encode for Layout {
    fn encode<E: bincode::enc::Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        (self.0.len() as u8).encode(encoder)?;
        encoder.writer().write(&self.0)
    }
}

impl<C> Decode<C> for Layout {
    #[inline]
    fn decode<D: bincode::de::Decoder>(decoder: &mut D) -> Result<Self, DecodeError> {
        #[inline(never)]
        fn read(reader: &mut impl Reader, len: u8) -> Result<Layout, DecodeError> {
            let bytes = &mut [0; MAX_LAYOUT_BYTES][..len.into()];
            reader.read(bytes)?;
            Layout::from_bytes(bytes).map_err(|_| DecodeError::Other("invalid dtype or shape"))
        }
        match u8::decode(decoder)? {
            0 => Ok(Self::default()),
            len => read(decoder.reader(), len),
        }
    }
}

bincode::impl_borrow_decode!(Layout);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_dtype_and_shape() {
        for shape in [&[][..], &[0], &[127, 128, 16_384], &[u64::MAX, 1]] {
            let layout = Layout::tensor(Framework::Torch, "bfloat16", shape).unwrap();
            assert_eq!(layout.framework(), Some(Framework::Torch));
            assert_eq!(layout.dtype(), Some("bfloat16"));
            assert_eq!(layout.shape().unwrap(), shape);
        }
        assert_eq!((Layout::default().dtype(), Layout::default().shape()), (None, None));
    }

    #[test]
    fn plain_bytes_match_any_dtype_and_flat_arrays_any_shape() {
        let of = |dtype, shape: &[u64]| Layout::tensor(Framework::Numpy, dtype, shape).unwrap();
        let matrix = of("int32", &[2, 3]);
        let of_torch = Layout::tensor(Framework::Torch, "int32", &[2, 3]).unwrap();
        for fitting in [Layout::default(), of("int32", &[6]), of_torch] {
            assert!(matrix.accepts(&fitting) && fitting.accepts(&matrix), "{fitting:?}");
        }
        for other in [of("float32", &[6]), of("int32", &[3, 2]), of("int32", &[1, 6])] {
            assert!(!matrix.accepts(&other) && !other.accepts(&matrix), "{other:?}");
        }
    }

    #[test]
    fn refuses_what_it_could_not_read_back() {
        assert!(Layout::tensor(Framework::Numpy, "", &[]).is_err());
        assert!(Layout::tensor(Framework::Numpy, "int8", &[1; 250]).is_err());
        let overflow = [&[1, 1, b'x'][..], &[0xff; 10], &[1]].concat();
        for bytes in
            [&[1][..], &[9, 1, b'x'], &[1, 5, b'x'], &[1, 1, 0xff], &[1, 1, b'x', 0x80], &overflow]
        {
            assert!(Layout::from_bytes(bytes).is_err(), "{bytes:?}");
        }
    }

    const SPLIT: Split = Split { id: 7, size: 8193, fragment_bits: 12 };

    #[test]
    fn a_head_keeps_its_stored_bytes() {
        let inner = Layout::tensor(Framework::Numpy, "i1", &[8193]).unwrap();
        let head = Layout::head(SPLIT, &inner).unwrap();
        let id = [&[7][..], &[0; 15]].concat();
        let stored = [&[3][..], &id, &[1, 32, 0, 0, 0, 0, 0, 0, 12, 1, 2, b'i', b'1', 0x81, 64]];
        assert_eq!(head.as_bytes(), stored.concat());
        assert_eq!(Layout::from_bytes(head.as_bytes()).unwrap().split(), Some((SPLIT, inner)));
        assert_eq!((head.dtype(), head.shape()), (None, None));
        assert_eq!(SPLIT.key_of(2), [&b"\xfftensortier\xff\0"[..], &id, &[2, 0, 0, 0]].concat());
        assert_eq!((SPLIT.fragments(), SPLIT.bytes_of(2)), (3, 8192..8193));
    }

    #[test]
    fn a_head_that_no_client_writes_is_refused() {
        let plain = Layout::default();
        assert!(Layout::head(SPLIT, &Layout::head(SPLIT, &plain).unwrap()).is_err());
        assert!(Layout::head(Split { fragment_bits: 64, ..SPLIT }, &plain).is_err());
        assert!(Layout::head(Split { size: u64::MAX, ..SPLIT }, &plain).is_err());
        assert!(Layout::from_bytes(&[3, 0, 0]).is_err());
    }
}
