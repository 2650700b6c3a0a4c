//! One value or buffer of a call, as the segments that the client takes.

use super::part::Part;
use smallvec::SmallVec;
use tensortier_client::{
    Access, Buffer, Client, Device, Error, Layout, Segment, SegmentMut, Value,
};
use tensortier_platform::cuda;

/// Each part's address and size, which tell one registration from another.
pub type Identity = Vec<(usize, usize)>;

/// The concatenation of one or more arrays. Their memory is valid only while their `Exports` live.
pub(super) struct Region {
    parts: SmallVec<[Part; 1]>,
    layout: Layout,
}

impl Region {
    pub(super) fn new(parts: impl Into<SmallVec<[Part; 1]>>, layout: Layout) -> Self {
        Self { parts: parts.into(), layout }
    }

    /// The region as a value to put, with its bounce buffers filled.
    pub fn as_value(&mut self, client: &Client) -> Result<Value<'_>, Error> {
        if self.is_plain() {
            return Ok(Value::from_segment(self.parts[0].first_source(), self.layout.clone()));
        }
        let mut segments = SmallVec::<[Segment; 1]>::with_capacity(self.parts.len());
        let mut gathered = Ok(());
        let device = self.device(client);
        for part in &mut self.parts {
            part.prepare_bounce()?;
            if device.is_none_or(|device| client.is_ready(device)) {
                gathered = gathered.and_then(|()| part.copy_bounce());
            }
            part.append_sources(&mut segments)?;
        }
        let value = Value::from_segments(segments).with_layout(self.layout.clone());
        Ok(value.staged_for(device, gathered.err()))
    }

    /// The region as a buffer to fill. After a hit, call [`Region::scatter`].
    pub fn as_buffer(&mut self, client: &Client) -> Result<Buffer<'_>, Error> {
        if self.is_plain() {
            return Ok(Buffer::from_segment(self.parts[0].first_target(), self.layout.clone()));
        }
        let device = self.device(client);
        let mut segments = SmallVec::<[SegmentMut; 1]>::with_capacity(self.parts.len());
        for part in &mut self.parts {
            part.prepare_bounce()?;
            part.append_targets(&mut segments);
        }
        Ok(Buffer::from_segments(segments)
            .with_layout(self.layout.clone())
            .staged_for(device, None))
    }

    /// Whether it is one contiguous part on the host, as most are.
    fn is_plain(&self) -> bool {
        matches!(&self.parts[..], [part] if matches!(part.as_contiguous(), Some((.., None))))
    }

    /// A GPU that it has bytes on. One that is not ready is preferred, so that the key fails.
    fn device(&self, client: &Client) -> Option<Device> {
        self.parts.iter().filter_map(Part::device).min_by_key(|&device| client.is_ready(device))
    }

    pub fn scatter(&mut self) -> Result<(), cuda::Error> {
        self.parts.iter_mut().try_for_each(Part::copy_bounce)
    }

    pub fn identity(&self) -> impl Iterator<Item = (usize, usize)> {
        self.parts.iter().map(|part| (part.address(), part.len()))
    }

    /// Each part's lowest address, and the bytes from there to its end.
    pub(super) fn hulls(&self) -> impl Iterator<Item = (usize, usize)> {
        self.parts.iter().map(Part::hull)
    }

    pub(super) fn contiguous_parts(
        &self,
    ) -> impl Iterator<Item = (*mut u8, usize, Access, Option<Device>)> {
        self.parts.iter().filter_map(Part::as_contiguous)
    }

    /// Its address and size, if it is one contiguous part.
    pub fn contiguous_range(&self) -> Option<(u64, u64)> {
        let (start, len, ..) = self.contiguous_parts().next().filter(|_| self.parts.len() == 1)?;
        Some((start.addr() as u64, len as u64))
    }
}
