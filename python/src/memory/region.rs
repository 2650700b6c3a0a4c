//! A value's memory, possibly strided, as contiguous runs in row-major order.

use smallvec::SmallVec;
use tensortier_client::{
    Access, Buffer, Client, Device, Error, Layout, Segment, SegmentMut, Value,
};
use tensortier_platform::cuda::{self, copy_all};
use tensortier_platform::{Span, SpanMut};
use tensortier_platform::{copy, memory};

/// Shorter runs cost more to list than to copy, so they pass through a contiguous buffer.
const MIN_RUN_BYTES: usize = 256;
/// Of short runs on a GPU, this many go in one batched copy.
const RUNS_PER_COPY: usize = 1 << 16;
/// Reading this many times the bytes from a GPU still beats reading short runs one by one.
const MAX_SPARSENESS: usize = 16;

/// One array: `run_bytes` contiguous bytes at every combination of the outer axes.
pub(super) struct Part {
    start: *mut u8,
    run_bytes: usize,
    /// Each one's count and stride in bytes, innermost first.
    outer: Vec<(usize, isize)>,
    len: usize,
    access: Access,
    device: Option<Device>,
    bounce: Option<Vec<u8>>,
}

// SAFETY: the pointer is to plain bytes, which belong to no thread.
unsafe impl Send for Part {}

impl Part {
    /// # Safety
    /// Every item that `axes` (counts and strides in bytes, outermost first) describes must allow
    /// `access` for as long as the part is used.
    pub unsafe fn new(
        start: *mut u8,
        item_bytes: usize,
        axes: impl DoubleEndedIterator<Item = (usize, isize)>,
        access: Access,
    ) -> Result<Self, &'static str> {
        let mut part = Self {
            start,
            run_bytes: item_bytes,
            outer: Vec::new(),
            len: item_bytes,
            access,
            device: None,
            bounce: None,
        };
        for (count, stride) in axes.rev().filter(|&(count, _)| count != 1) {
            part.len = part.len.checked_mul(count).ok_or("it is too large")?;
            if part.outer.is_empty() && stride == part.run_bytes as isize {
                part.run_bytes *= count;
            } else {
                part.outer.push((count, stride));
            }
        }
        if part.len == 0 {
            part.run_bytes = 0;
            part.outer = Vec::new();
        }
        if access == Access::Write && part.overlaps_itself() {
            return Err("it is broadcast, expanded or unfolded, so its items share memory");
        }
        Ok(part)
    }

    /// Whether some axis steps by less than the axes with smaller strides span.
    fn overlaps_itself(&self) -> bool {
        let mut span = self.run_bytes;
        self.sorted_axes().into_iter().any(|(stride, count)| {
            let overlaps = stride < span;
            span = span.saturating_add(stride.saturating_mul(count - 1));
            overlaps
        })
    }

    /// Whether two of the parts share memory. Of a strided one, only the first run is compared.
    pub(super) fn any_overlap(parts: &[Self]) -> bool {
        let filled = parts.iter().filter(|part| part.len > 0);
        let mut runs: Vec<_> = filled.map(|part| (part.start.addr(), part.run_bytes)).collect();
        runs.sort_unstable();
        runs.windows(2).any(|pair| pair[1].0 - pair[0].0 < pair[0].1)
    }

    pub(super) fn lies_within(&self, addresses: &std::ops::Range<usize>) -> bool {
        let (start, len) = self.hull();
        self.len == 0 || (start >= addresses.start && start.saturating_add(len) <= addresses.end)
    }

    /// The length of each outer axis's stride, with its count, from the shortest.
    fn sorted_axes(&self) -> SmallVec<[(usize, usize); 4]> {
        let mut axes: SmallVec<_> =
            self.outer.iter().map(|&(count, stride)| (stride.unsigned_abs(), count)).collect();
        axes.sort_unstable();
        axes
    }

    fn runs(&self) -> impl Iterator<Item = *mut u8> {
        let mut position = vec![0; self.outer.len()];
        let mut next = Some(self.start);
        std::iter::from_fn(move || {
            let run = next.take()?;
            let mut rewound = run;
            for (at, &(count, stride)) in position.iter_mut().zip(&self.outer) {
                *at += 1;
                if *at < count {
                    next = Some(rewound.wrapping_offset(stride));
                    break;
                }
                *at = 0;
                rewound = rewound.wrapping_offset(-stride * (count as isize - 1));
            }
            Some(run)
        })
    }

    /// The lowest address of any item, and the bytes from there to the end of the highest.
    fn hull(&self) -> (usize, usize) {
        let mut start = self.start.addr();
        let mut len = self.run_bytes;
        for &(count, stride) in &self.outer {
            let reach = stride.unsigned_abs().saturating_mul(count - 1);
            start = start.saturating_sub(if stride < 0 { reach } else { 0 });
            len = len.saturating_add(reach);
        }
        (start, len)
    }

    /// Whether its items fill their hull, in some order.
    fn is_dense(&self) -> bool {
        self.sorted_axes()
            .iter()
            .try_fold(self.run_bytes, |filled, &(stride, count)| {
                (stride == filled).then(|| filled * count)
            })
            .is_some()
    }

    /// Marks the part as CUDA memory. Without an ordinal the driver is asked, and checks its bounds.
    pub(super) fn move_to_gpu(
        &mut self,
        ordinal: Option<usize>,
    ) -> Result<Option<Device>, cuda::Error> {
        if self.len > 0 {
            let (start, len) = self.hull();
            self.device = Some(ordinal.map_or_else(|| cuda::locate(start, len), Device::open)?);
        }
        Ok(self.device)
    }

    fn sources(&self) -> impl Iterator<Item = Segment<'_>> {
        // SAFETY: every run is readable, as promised to `new`.
        self.runs().map(|run| unsafe { Segment::from_raw(run as u64, self.run_bytes, self.device) })
    }

    fn targets(&self) -> impl Iterator<Item = SegmentMut<'_>> {
        assert!(self.access == Access::Write);
        // SAFETY: every run is writable, as promised to `new`.
        self.runs()
            .map(|run| unsafe { SegmentMut::from_raw(run as u64, self.run_bytes, self.device) })
    }

    /// Gives the part a contiguous bounce buffer in host memory, if its runs are short.
    fn prepare_bounce(&mut self) -> Result<(), Error> {
        if !self.outer.is_empty() && self.run_bytes < MIN_RUN_BYTES {
            self.bounce =
                Some(memory::zeroed(self.len).ok_or(Error::OutOfMemory(self.len as u64))?);
        }
        Ok(())
    }

    /// Copies a source to its bounce buffer, or a bounce buffer to its target.
    fn copy_bounce(&mut self) -> Result<(), cuda::Error> {
        let Some(mut bounce) = self.bounce.take() else { return Ok(()) };
        let copied = self.exchange(&mut bounce);
        self.bounce = Some(bounce);
        copied.map_err(|failures| cuda::Error::new(failures.to_string()))
    }

    fn exchange(&self, packed: &mut [u8]) -> Result<(), cuda::Failures> {
        let reading = self.access == Access::Read;
        let (lowest, hull_bytes) = self.hull();
        let by_hull =
            || if reading { hull_bytes / MAX_SPARSENESS <= self.len } else { self.is_dense() };
        if self.device.is_none() {
            for (run, place) in self.runs().zip(packed.chunks_mut(self.run_bytes)) {
                // SAFETY: the run allows the part's access, as promised to `new`.
                unsafe {
                    match reading {
                        true => copy::copy(Span::from_raw(run, self.run_bytes), place.into()),
                        false => {
                            copy::copy((&*place).into(), SpanMut::from_raw(run, self.run_bytes))
                        }
                    }
                }
            }
        } else if let Some(mut image) = by_hull().then(|| memory::zeroed(hull_bytes)).flatten() {
            // The hull crosses in one copy, and the CPU does the rest on that image of it.
            let part_in = |image: &mut [u8]| {
                let start = image.as_mut_ptr().wrapping_add(self.start.addr() - lowest);
                Self { start, outer: self.outer.clone(), device: None, bounce: None, ..*self }
            };
            if reading {
                // SAFETY: the hull lies in the array's allocation.
                let hull = unsafe { Segment::from_raw(lowest as u64, hull_bytes, self.device) };
                copy_all(&[hull], [image.as_mut_slice().into()])?;
                part_in(&mut image).exchange(packed)?;
            } else {
                part_in(&mut image).exchange(packed)?;
                // SAFETY: the array is writable, and fills its hull.
                let hull = unsafe { SegmentMut::from_raw(lowest as u64, hull_bytes, self.device) };
                copy_all(&[image.as_slice().into()], [hull])?;
            }
        } else if reading {
            let mut runs = self.sources();
            for places in packed.chunks_mut(RUNS_PER_COPY * self.run_bytes) {
                copy_all(&runs.by_ref().take(RUNS_PER_COPY).collect::<Vec<_>>(), [places.into()])?;
            }
        } else {
            let mut runs = self.targets();
            for places in packed.chunks(RUNS_PER_COPY * self.run_bytes) {
                copy_all(&[places.into()], runs.by_ref().take(RUNS_PER_COPY))?;
            }
        }
        Ok(())
    }
}

/// Each part's address and size, which tell one registration from another.
pub type Identity = Vec<(usize, usize)>;

/// One value or buffer of a call.
pub(super) struct Region {
    parts: SmallVec<[Part; 1]>,
    layout: Layout,
}

impl Region {
    pub(super) fn new(parts: impl IntoIterator<Item = Part>, layout: Layout) -> Self {
        Self { parts: parts.into_iter().collect(), layout }
    }

    /// `limit` is the largest value that the node takes.
    pub fn as_value(&mut self, client: &Client, limit: u64) -> Result<Value<'_>, Error> {
        let len = self.parts.iter().fold(0, |len: u64, part| len.saturating_add(part.len as u64));
        if len > limit && self.parts.iter().any(|part| !part.outer.is_empty()) {
            return Ok(Value::too_large());
        }
        let mut segments = SmallVec::<[Segment; 1]>::new();
        let mut gathered = Ok(());
        let device = self.device(client);
        for part in &mut self.parts {
            part.prepare_bounce()?;
            if device.is_none_or(|device| client.is_ready(device)) {
                gathered = gathered.and_then(|()| part.copy_bounce());
            }
            match &part.bounce {
                Some(bounce) => segments.push(bounce.as_slice().into()),
                None => segments.extend(part.sources()),
            }
        }
        let value = Value::from_segments(segments).with_layout(self.layout.clone());
        Ok(value.staged_for(device, gathered.err()))
    }

    /// After a hit, call [`Region::scatter`].
    pub fn as_buffer(&mut self, client: &Client) -> Result<Buffer<'_>, Error> {
        let device = self.device(client);
        let mut segments = SmallVec::<[SegmentMut; 1]>::new();
        for part in &mut self.parts {
            part.prepare_bounce()?;
            match part {
                Part { bounce: Some(bounce), .. } => segments.push(bounce.as_mut_slice().into()),
                _ => segments.extend(part.targets()),
            }
        }
        Ok(Buffer::from_segments(segments)
            .with_layout(self.layout.clone())
            .staged_for(device, None))
    }

    /// A GPU that it has bytes on. One that is not ready goes first, so that its key fails.
    fn device(&self, client: &Client) -> Option<Device> {
        self.parts
            .iter()
            .filter_map(|part| part.device)
            .min_by_key(|&device| client.is_ready(device))
    }

    pub fn scatter(&mut self) -> Result<(), cuda::Error> {
        self.parts.iter_mut().try_for_each(Part::copy_bounce)
    }

    pub fn identity(&self) -> impl Iterator<Item = (usize, usize)> {
        self.parts.iter().map(|part| (part.start.addr(), part.len))
    }

    pub(super) fn contiguous_parts(
        &self,
    ) -> impl Iterator<Item = (*mut u8, usize, Access, Option<Device>)> {
        let contiguous = self.parts.iter().filter(|part| part.outer.is_empty());
        contiguous.map(|part| (part.start, part.len, part.access, part.device))
    }

    /// Its address and size, if it is one contiguous part.
    pub fn place(&self) -> Option<(u64, u64)> {
        let (start, len, ..) = self.contiguous_parts().next().filter(|_| self.parts.len() == 1)?;
        Some((start.addr() as u64, len as u64))
    }
}
