//! GPUDirect Storage: reads and writes between a file and a GPU's memory, through cuFile.

use super::memory::Allocation;
use super::pinning::bytes_to_edge;
use crate::cuda_driver::{Error, Handle, driver};
use crate::{Piece, Segment, SegmentMut};
use cudarc::cufile::sys::{CUfileDescr_t, CUfileDescr_t__bindgen_ty_1, CUfileFileHandleType};
use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, LazyLock};

/// `CUfileError_t` with plain numbers, since later libraries have codes that cudarc's enums lack.
#[repr(C)]
struct Outcome {
    code: i32,
    cuda: i32,
}

type Transfer = unsafe extern "C" fn(*mut c_void, *mut c_void, usize, i64, i64) -> isize;

/// The functions of cuFile. They are loaded here, since cudarc does not look for `libcufile.so.0`,
/// which is all that a host without the toolkit has.
struct Library {
    register_file: unsafe extern "C" fn(*mut *mut c_void, *mut CUfileDescr_t) -> Outcome,
    deregister_file: unsafe extern "C" fn(*mut c_void),
    register_memory: unsafe extern "C" fn(*const c_void, usize, i32) -> Outcome,
    deregister_memory: unsafe extern "C" fn(*const c_void) -> Outcome,
    read: Transfer,
    write: Transfer,
}

static LIBRARY: LazyLock<Result<Library, Error>> = LazyLock::new(|| {
    driver()?;
    // SAFETY: the signatures are those of cufile.h, and the library is never unloaded.
    let load = || unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libcufile.so.0")?));
        let open: unsafe extern "C" fn() -> Outcome = *library.get("cuFileDriverOpen")?;
        let functions = Library {
            register_file: *library.get("cuFileHandleRegister")?,
            deregister_file: *library.get("cuFileHandleDeregister")?,
            register_memory: *library.get("cuFileBufRegister")?,
            deregister_memory: *library.get("cuFileBufDeregister")?,
            read: *library.get("cuFileRead")?,
            write: *library.get("cuFileWrite")?,
        };
        Ok(check("cuFileDriverOpen", open()).map(|()| functions))
    };
    load().map_err(|_: libloading::Error| Error::new("libcufile.so.0 cannot be loaded"))?
});

fn library() -> Result<&'static Library, Error> {
    LIBRARY.as_ref().map_err(Clone::clone)
}

fn check(function: &str, Outcome { code, cuda }: Outcome) -> Result<(), Error> {
    let meaning = match code {
        0 => return Ok(()),
        5001 => "the nvidia-fs module is not loaded".into(),
        5007 | 5009 => "this platform or GPU has no GPUDirect Storage".into(),
        5008 | 5034 => "this file system has no GPUDirect Storage".into(),
        5011 => format!("CUDA error {cuda}"),
        5019 | 5020 => "this file system has no direct I/O".into(),
        _ => "see cufile.log".into(),
    };
    Err(Error::new(format!("{function} failed with {code}: {meaning}")))
}

/// Memory that cuFile has pinned, so that it needs none of its own bounce buffers for it.
#[derive(Debug)]
pub struct PinnedForFiles(Arc<Allocation>);

impl PinnedForFiles {
    /// Pins the memory. This fails if the device's BAR1 aperture is smaller than the memory.
    pub fn new(memory: Arc<Allocation>) -> Result<Self, Error> {
        let register = library()?.register_memory;
        let len = memory.size() as usize;
        let pin = || {
            // SAFETY: the allocation lives until it has been deregistered.
            check("cuFileBufRegister", unsafe { register(memory.address() as _, len, 0) })
        };
        memory.device().enter(pin).map(|()| Self(memory))
    }
}

impl Drop for PinnedForFiles {
    fn drop(&mut self) {
        let start = self.0.address();
        // SAFETY: it is the address that was registered.
        let _ = self.0.device().enter(|| Ok(unsafe { (library()?.deregister_memory)(start as _) }));
    }
}

/// A file that is registered with cuFile. Several threads may use it at once.
pub struct DirectFile {
    library: &'static Library,
    handle: Handle<c_void>,
    pinned: Arc<[PinnedForFiles]>,
    _file: File,
}

impl DirectFile {
    /// Registers the file. This fails where the file system has no GPUDirect Storage, so it also serves
    /// as the test for that.
    pub fn register(file: File, pinned: Arc<[PinnedForFiles]>) -> Result<Self, Error> {
        let library = library()?;
        let mut handle = std::ptr::null_mut();
        let mut description = CUfileDescr_t {
            type_: CUfileFileHandleType::CU_FILE_HANDLE_TYPE_OPAQUE_FD,
            handle: CUfileDescr_t__bindgen_ty_1 { handle: std::ptr::null_mut() },
            fs_ops: std::ptr::null(),
        };
        description.handle.fd = file.as_raw_fd();
        // SAFETY: the pointers are to locals, and the descriptor stays open while registered.
        let outcome = unsafe { (library.register_file)(&mut handle, &mut description) };
        check("cuFileHandleRegister", outcome)?;
        Ok(Self { library, handle: Handle(handle), pinned, _file: file })
    }

    /// Makes one read, which may be short, and returns the number of bytes read.
    pub fn read_at(&self, offset: u64, to: SegmentMut<'_>) -> io::Result<usize> {
        // SAFETY: the segment is writable.
        unsafe { self.transfer(("cuFileRead", self.library.read), offset, to.into()) }
    }

    /// Makes one write, which may be short, and returns the number of bytes written.
    pub fn write_at(&self, offset: u64, from: Segment<'_>) -> io::Result<usize> {
        // SAFETY: the segment is only read.
        unsafe { self.transfer(("cuFileWrite", self.library.write), offset, from) }
    }

    /// # Safety
    /// The segment must allow what `function` does to it.
    unsafe fn transfer(
        &self,
        (name, function): (&str, Transfer),
        offset: u64,
        segment: Segment<'_>,
    ) -> io::Result<usize> {
        // cuFile knows pinned memory only by the address that it was registered with.
        let mut pinned = self.pinned.iter().map(|pinned| &pinned.0);
        let base = pinned
            .find(|all| (all.address()..all.address() + all.size()).contains(&segment.address()))
            .map_or(segment.address(), |all| all.address());
        let on_host = segment.host().map(|span| span.address());
        let len = on_host.map_or(usize::MAX, bytes_to_edge).min(segment.len());
        let skip = (segment.address() - base) as i64;
        // SAFETY: base and skip add up to the segment, and the call is over when it returns.
        let run = || match unsafe { function(self.handle.0, base as _, len, offset as i64, skip) } {
            -1 => Ok(Err(io::Error::last_os_error())),
            moved @ 0.. => Ok(Ok(moved as usize)),
            code => check(name, Outcome { code: -code as i32, cuda: 0 }).map(|()| Ok(0)),
        };
        segment.device().map_or_else(run, |device| device.enter(run)).map_err(io::Error::other)?
    }
}

impl std::fmt::Debug for DirectFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("DirectFile")
    }
}

impl Drop for DirectFile {
    fn drop(&mut self) {
        // SAFETY: `self` owns the handle, and no transfer outlives `self`.
        unsafe { (self.library.deregister_file)(self.handle.0) }
    }
}
