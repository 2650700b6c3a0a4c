//! The memory of one array, possibly strided, in row-major order.
//!
//! - A *run* is a contiguous stretch of its bytes. A contiguous array is one run.
//! - Its *hull* is the range from its lowest byte to its highest, gaps included.
//! - A *bounce buffer* is a contiguous copy on the host, which the client uses in place of an array
//!   whose runs are short.

use smallvec::SmallVec;
use tensortier_client::{Access, Device, Error, Segment, SegmentMut};
use tensortier_platform::cuda::{self, copy_all};
use tensortier_platform::{Span, SpanMut};
use tensortier_platform::{copy, memory};

/// Shorter runs cost more to list than to copy, so they pass through a bounce buffer.
const MIN_RUN_BYTES: usize = 256;
/// Of short runs on a GPU, this many go in one batched copy.
const RUNS_PER_COPY: usize = 1 << 16;
/// Reading this many times the bytes from a GPU still beats reading short runs one by one.
const MAX_SPARSENESS: usize = 16;

/// Why an array cannot be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum PartError {
    #[error("it is too large")]
    TooLarge,
    #[error("it is broadcast, expanded or unfolded, so its items share memory")]
    OverlapsItself,
}

/// One array: `run_bytes` contiguous bytes at every combination of the outer axes.
pub(super) struct Part {
    start: *mut u8,
    run_bytes: usize,
    /// The count, and the stride in bytes, of each axis that is not part of a run, innermost first.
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
    ) -> Result<Self, PartError> {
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
            part.len = part.len.checked_mul(count).ok_or(PartError::TooLarge)?;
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
        if access == Access::Write && !part.outer.is_empty() && part.overlaps_itself() {
            return Err(PartError::OverlapsItself);
        }
        Ok(part)
    }

    pub(super) fn address(&self) -> usize {
        self.start.addr()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn device(&self) -> Option<Device> {
        self.device
    }

    /// Its start, size, access and GPU, if it is one run.
    pub(super) fn as_contiguous(&self) -> Option<(*mut u8, usize, Access, Option<Device>)> {
        self.outer.is_empty().then_some((self.start, self.len, self.access, self.device))
    }

    /// Whether two items may share memory, because some axis has a stride that is shorter than what
    /// the axes with smaller strides cover.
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

    /// The start of each run, in row-major order.
    fn runs(&self) -> impl Iterator<Item = *mut u8> {
        let mut position = SmallVec::<[usize; 4]>::from_elem(0, self.outer.len());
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
    pub(super) fn hull(&self) -> (usize, usize) {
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

    /// The same part, as memory of this GPU or else of the host.
    pub(super) fn on(self, device: Option<Device>) -> Self {
        Self { device, ..self }
    }

    /// Marks the part as CUDA memory. Without an ordinal the driver is asked, and checks its
    /// bounds.
    pub(super) fn mark_as_gpu(
        &mut self,
        ordinal: Option<usize>,
    ) -> Result<Option<Device>, cuda::Error> {
        if self.len > 0 {
            let (start, len) = self.hull();
            self.device = Some(ordinal.map_or_else(|| cuda::locate(start, len), Device::open)?);
        }
        Ok(self.device)
    }

    /// Adds the segments that a put reads: the bounce buffer, or else each run.
    pub(super) fn append_sources<'a>(
        &'a self,
        segments: &mut SmallVec<[Segment<'a>; 1]>,
    ) -> Result<(), Error> {
        if let Some(bounce) = &self.bounce {
            segments.push(bounce.as_slice().into());
            return Ok(());
        } else if self.outer.is_empty() {
            segments.push(self.first_source());
            return Ok(());
        }
        // A broadcast array can have more runs than memory can list, and `extend` would abort.
        let runs = self.outer.iter().map(|&(count, _)| count).product();
        segments.try_reserve(runs).map_err(|_| Error::OutOfMemory(self.len as u64))?;
        segments.extend(self.sources());
        Ok(())
    }

    /// Adds the segments that a get fills: the bounce buffer, or else each run.
    pub(super) fn append_targets<'a>(&'a mut self, segments: &mut SmallVec<[SegmentMut<'a>; 1]>) {
        match self {
            Self { bounce: Some(bounce), .. } => segments.push(bounce.as_mut_slice().into()),
            part if part.outer.is_empty() => segments.push(part.first_target()),
            part => segments.extend(part.targets()),
        }
    }

    /// The first run, which is all of a contiguous part.
    pub(super) fn first_source(&self) -> Segment<'_> {
        self.source_at(self.start)
    }

    pub(super) fn first_target(&mut self) -> SegmentMut<'_> {
        self.target_at(self.start)
    }

    /// `run` must be the start of one of the part's runs.
    fn source_at(&self, run: *mut u8) -> Segment<'_> {
        // SAFETY: every run is readable, as promised to `new`.
        unsafe { Segment::from_raw(run as u64, self.run_bytes, self.device) }
    }

    fn target_at(&self, run: *mut u8) -> SegmentMut<'_> {
        assert!(self.access == Access::Write);
        // SAFETY: every run is writable, as promised to `new`.
        unsafe { SegmentMut::from_raw(run as u64, self.run_bytes, self.device) }
    }

    fn sources(&self) -> impl Iterator<Item = Segment<'_>> {
        self.runs().map(|run| self.source_at(run))
    }

    fn targets(&self) -> impl Iterator<Item = SegmentMut<'_>> {
        self.runs().map(|run| self.target_at(run))
    }

    /// Gives the part a contiguous bounce buffer in host memory, if its runs are short.
    pub(super) fn prepare_bounce(&mut self) -> Result<(), Error> {
        if !self.outer.is_empty() && self.run_bytes < MIN_RUN_BYTES {
            self.bounce =
                Some(memory::zeroed(self.len).ok_or(Error::OutOfMemory(self.len as u64))?);
        }
        Ok(())
    }

    /// Copies the array to its bounce buffer if it is being read, and back if it is being written.
    pub(super) fn copy_bounce(&mut self) -> Result<(), cuda::Error> {
        let Some(mut bounce) = self.bounce.take() else { return Ok(()) };
        let copied = self.copy_runs(&mut bounce);
        self.bounce = Some(bounce);
        copied.map_err(|failures| cuda::Error::new(failures.to_string()))
    }

    /// Copies between the runs and `packed`, in the direction that the access implies.
    fn copy_runs(&self, packed: &mut [u8]) -> Result<(), cuda::Failures> {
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
            // One copy moves the whole hull between the GPU and `image` on the host, where the CPU
            // copies the runs.
            let part_in = |image: &mut [u8]| {
                let start = image.as_mut_ptr().wrapping_add(self.start.addr() - lowest);
                Self { start, outer: self.outer.clone(), device: None, bounce: None, ..*self }
            };
            if reading {
                // SAFETY: the hull lies in the array's allocation.
                let hull = unsafe { Segment::from_raw(lowest as u64, hull_bytes, self.device) };
                copy_all(&[hull], [image.as_mut_slice().into()])?;
                part_in(&mut image).copy_runs(packed)?;
            } else {
                part_in(&mut image).copy_runs(packed)?;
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
