//! Batches of reads and writes on a file, with direct I/O and io_uring where the system allows.
//!
//! A batch blocks its caller until all of its transfers have ended, so it cannot be cancelled. Each
//! calling thread has its own ring. Without io_uring, one pool of threads serves the whole process.

use crate::cuda::file::DirectFile;
use crate::{Piece, Segment, SegmentMut, Span, SpanMut};
use io_uring::{IoUring, opcode, types};
use rustix::fs::OFlags;
use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

/// With direct I/O, offsets, lengths and addresses must be multiples of this.
pub const BLOCK_BYTES: usize = 4096;
/// The most transfers of one batch that are in flight at once through io_uring.
const RING_DEPTH: usize = 256;
/// The most transfers that are in flight at once without io_uring, which is the number of threads.
const THREAD_DEPTH: usize = 32;

/// Zeroed memory that is aligned for direct I/O.
#[derive(Debug)]
pub struct Blocks {
    bytes: Vec<u8>,
    start: usize,
}

impl Blocks {
    /// Allocates `len` bytes, rounded up to whole blocks.
    pub fn new(len: usize) -> Self {
        let len = len.next_multiple_of(BLOCK_BYTES);
        let mut bytes = vec![0; len + BLOCK_BYTES];
        let start = bytes.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        bytes.truncate(start + len);
        Self { bytes, start }
    }

    /// Allocates at least `len` bytes that begin with `content`.
    pub fn holding(content: &[u8], len: usize) -> Self {
        let mut blocks = Self::new(len.max(content.len()));
        blocks[..content.len()].copy_from_slice(content);
        blocks
    }
}

impl std::ops::Deref for Blocks {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl std::ops::DerefMut for Blocks {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

/// One transfer of less than 2 GiB, at an offset in the file.
#[derive(Debug)]
pub enum Transfer<Target, Source> {
    Read(u64, Target),
    Write(u64, Source),
}

pub type Io<'a> = Transfer<SpanMut<'a>, Span<'a>>;
/// An [`Io`] whose memory may be a GPU's.
pub type DeviceIo<'a> = Transfer<SegmentMut<'a>, Segment<'a>>;

impl<Target: Piece, Source: Piece> Transfer<Target, Source> {
    fn len(&self) -> usize {
        match self {
            Self::Read(_, to) => to.len(),
            Self::Write(_, from) => from.len(),
        }
    }

    /// Calls `step` with the number of bytes that are done, until all are.
    fn complete(
        &mut self,
        mut done: usize,
        step: impl Fn(&mut Self, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        while done < self.len() {
            match step(self, done) {
                Ok(0) => {
                    return Err(io::Error::new(
                        io::ErrorKind::UnexpectedEof,
                        "the file has been cut short",
                    ));
                }
                Ok(moved) => done += moved,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

thread_local! {
    static RING: RefCell<Option<IoUring>> = const { RefCell::new(None) };
}

static THREADS: LazyLock<Option<rayon_core::ThreadPool>> = LazyLock::new(|| {
    let builder = rayon_core::ThreadPoolBuilder::new().num_threads(THREAD_DEPTH);
    builder.thread_name(|_| "tt-disk".into()).build().ok()
});

/// Checks that io_uring can be used, or returns the reason why not.
pub fn probe_io_uring() -> io::Result<()> {
    let mut probe = io_uring::Probe::new();
    IoUring::new(RING_DEPTH as u32)?.submitter().register_probe(&mut probe)?;
    match probe.is_supported(opcode::Read::CODE) && probe.is_supported(opcode::Write::CODE) {
        true => Ok(()),
        false => Err(io::ErrorKind::Unsupported.into()),
    }
}

/// A file, and the method by which it is read and written. Any number of threads may share it.
#[derive(Debug)]
pub struct Disk {
    file: File,
    io_uring: bool,
    direct: bool,
    /// The same file through GPUDirect Storage (GDS).
    gds: Option<DirectFile>,
    gds_for_host: bool,
}

impl Disk {
    /// Uses direct I/O if the file system allows it, and otherwise the page cache.
    pub fn new(file: File, io_uring: bool) -> Self {
        // An overlay file system accepts `O_DIRECT` even if the one beneath it does not, so only a read
        // tells.
        let refuses_direct = || {
            rustix::io::pread(&file, &mut Blocks::new(1)[..], 0) == Err(rustix::io::Errno::INVAL)
        };
        let direct = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok() && !refuses_direct();
        if !direct {
            let _ = rustix::fs::fcntl_setfl(&file, OFlags::empty());
        }
        Self { io_uring, direct, ..Self::buffered(file) }
    }

    /// A disk that goes through the page cache, and so takes any offset, length and address.
    pub fn buffered(file: File) -> Self {
        Self { file, io_uring: false, direct: false, gds: None, gds_for_host: false }
    }

    /// Uses cuFile for transfers of GPU memory, and with `for_host` for host memory too. `gds` must be
    /// the same file.
    pub fn use_gds(&mut self, gds: DirectFile, for_host: bool) {
        self.gds = Some(gds);
        self.gds_for_host = for_host;
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// The name of the method, for logs and statistics.
    pub fn method(&self) -> &'static str {
        match (self.io_uring, self.direct) {
            _ if self.gds_for_host => "gds",
            (true, true) => "io_uring, direct",
            (true, false) => "io_uring, buffered",
            (false, true) => "threads, direct",
            (false, false) => "threads, buffered",
        }
    }

    /// Runs every transfer, in any order. It blocks until the kernel has finished with every span, so
    /// no operation can outlive its buffer.
    pub fn run(&self, batch: &mut [Io<'_>]) -> Vec<io::Result<()>> {
        if self.gds_for_host {
            let widened = batch.iter_mut().map(|io| match io {
                Io::Read(at, to) => DeviceIo::Read(*at, to.reborrow().into()),
                Io::Write(at, from) => DeviceIo::Write(*at, (*from).into()),
            });
            return self.run_gds(&mut widened.collect::<Vec<_>>());
        }
        let mut results: Vec<_> = batch.iter().map(|_| Ok(())).collect();
        if let ([only], [result]) = (&mut *batch, &mut results[..]) {
            // A single transfer has nothing to overlap with, so it uses `pread` or `pwrite` directly.
            *result = self.positional(only, 0);
        } else if !self.through_ring(batch, &mut results) {
            on_threads(batch, &mut results, |io| self.positional(io, 0));
        }
        results
    }

    /// [`Disk::run`] through cuFile, from several threads.
    pub fn run_gds(&self, batch: &mut [DeviceIo<'_>]) -> Vec<io::Result<()>> {
        let mut results: Vec<_> = batch.iter().map(|_| Ok(())).collect();
        on_threads(batch, &mut results, |io| {
            let gds = self.gds.as_ref().ok_or(io::ErrorKind::Unsupported)?;
            io.complete(0, |io, done| match io {
                DeviceIo::Read(at, to) => {
                    gds.read_at(*at + done as u64, to.reborrow().split_at(done).1)
                }
                DeviceIo::Write(at, from) => gds.write_at(*at + done as u64, from.split_at(done).1),
            })
        });
        results
    }

    /// Finishes a transfer, of which `done` bytes have been moved, with `pread` or `pwrite`.
    fn positional(&self, io: &mut Io<'_>, done: usize) -> io::Result<()> {
        let fd = self.file.as_raw_fd();
        io.complete(done, |io, done| {
            let left = io.len() - done;
            let (Io::Read(at, _) | Io::Write(at, _)) = *io;
            let at = (at + done as u64) as i64;
            // SAFETY: `done` is within the span, which is borrowed exclusively if it is read into.
            let moved = unsafe {
                match io {
                    Io::Read(_, to) => libc::pread(fd, to.as_ptr().add(done).cast(), left, at),
                    Io::Write(_, from) => {
                        libc::pwrite(fd, from.as_ptr().add(done).cast(), left, at)
                    }
                }
            };
            usize::try_from(moved).map_err(|_| io::Error::last_os_error())
        })
    }

    /// Runs the batch through io_uring. Returns false, having done nothing, if this thread cannot have
    /// a ring.
    fn through_ring(&self, batch: &mut [Io<'_>], results: &mut [io::Result<()>]) -> bool {
        let ring = || RING.take().or_else(|| IoUring::new(RING_DEPTH as u32).ok());
        let Some(mut ring) = self.io_uring.then(ring).flatten() else { return false };
        let fd = types::Fd(self.file.as_raw_fd());
        let mut unsent = 0..batch.len();
        let mut in_flight = 0;
        loop {
            for index in unsent.by_ref().take(RING_DEPTH - in_flight) {
                let entry = match batch[index] {
                    Io::Read(at, ref to) => {
                        opcode::Read::new(fd, to.as_ptr(), to.len() as u32).offset(at).build()
                    }
                    Io::Write(at, from) => {
                        opcode::Write::new(fd, from.as_ptr(), from.len() as u32).offset(at).build()
                    }
                };
                // SAFETY: the spans outlive this function, which returns only with nothing in flight.
                let pushed = unsafe { ring.submission().push(&entry.user_data(index as u64)) };
                in_flight += usize::from(pushed.is_ok());
                results[index] = pushed.map_err(io::Error::other);
            }
            if in_flight == 0 {
                RING.set(Some(ring));
                return true;
            }
            // The kernel merges adjacent transfers, such as a header and its payload, if they are
            // submitted together.
            let error = ring
                .submit_and_wait(in_flight.div_ceil(4))
                .err()
                .and_then(|error| error.raw_os_error());
            if !matches!(error, None | Some(libc::EINTR | libc::EAGAIN | libc::EBUSY)) {
                // Unwinding would free memory that the kernel may still write to.
                eprintln!("io_uring failed with requests in flight: errno {error:?}");
                std::process::abort();
            }
            for completion in ring.completion() {
                // A plain system call finishes a short transfer, or repeats a failed one and returns
                // its error.
                let index = completion.user_data() as usize;
                let done = completion.result().max(0);
                results[index] = self.positional(&mut batch[index], done as usize);
                in_flight -= 1;
            }
        }
    }
}

fn on_threads<T: Send>(
    batch: &mut [T],
    results: &mut [io::Result<()>],
    run: impl Fn(&mut T) -> io::Result<()> + Sync,
) {
    let thread_count = batch.len().min(THREAD_DEPTH);
    let queue = parking_lot::Mutex::new(batch.iter_mut().zip(results));
    let drain = || {
        for (io, result) in std::iter::from_fn(|| queue.lock().next()) {
            *result = run(io);
        }
    };
    let Some(threads) = THREADS.as_ref() else { return drain() };
    threads.in_place_scope(|scope| {
        (1..thread_count).for_each(|_| scope.spawn(|_| drain()));
        drain();
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg_attr(miri, ignore = "Miri has no direct I/O")]
    fn both_backends_move_a_batch_and_fail_only_what_is_past_the_end() {
        for io_uring in [false, probe_io_uring().is_ok()] {
            let disk = Disk::new(tempfile::tempfile().unwrap(), io_uring);
            let mut source = Blocks::new(100 * BLOCK_BYTES);
            let mut target = Blocks::new(101 * BLOCK_BYTES);
            fastrand::Rng::with_seed(1).fill(&mut source);
            let offsets = || (0..).step_by(BLOCK_BYTES);
            let mut writes: Vec<_> = offsets()
                .zip(source.chunks(BLOCK_BYTES))
                .map(|(at, from)| Io::Write(at, from.into()))
                .collect();
            assert!(disk.run(&mut writes).iter().all(Result::is_ok));
            let mut reads: Vec<_> = offsets()
                .zip(target.chunks_mut(BLOCK_BYTES))
                .map(|(at, to)| Io::Read(at, to.into()))
                .collect();
            assert_eq!(disk.run(&mut reads).iter().position(Result::is_err), Some(100));
            assert!(target.starts_with(&source));
        }
    }
}
