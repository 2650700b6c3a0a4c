//! The CUDA driver's library, which is loaded at its first use.
//!
//! cudarc supplies only the types. Its loader tries `libcuda.so` first, which may be the toolkit's
//! link-time stub.

use super::error::{Error, ErrorKind};
use cudarc::driver::sys::*;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

/// `CUresult` as a plain number, since later drivers have codes that cudarc's enum lacks.
pub type Code = c_uint;

pub const NOT_READY: Code = CUresult::CUDA_ERROR_NOT_READY as Code;
const STUB_LIBRARY: Code = CUresult::CUDA_ERROR_STUB_LIBRARY as Code;

macro_rules! functions {
    (
        required { $($name:ident($($argument:ty),*);)* }
        optional { $($optional:ident($($optional_argument:ty),*);)* }
    ) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "the names and types are those of cuda.h")]
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Code,)*
            $(pub $optional: Option<unsafe extern "C" fn($($optional_argument),*) -> Code>,)*
            _library: libloading::Library,
        }

        fn load() -> Result<Library, Error> {
            let absent = |_| ErrorKind::NoDriver;
            let lacks = |function| ErrorKind::OldDriver { function };
            // SAFETY: loading runs only the driver's initialisers, and the types are cuda.h's.
            unsafe {
                let library = libloading::Library::new("libcuda.so.1").map_err(absent)?;
                Ok(Library {
                    $($name: *library.get(stringify!($name)).map_err(|_| lacks(stringify!($name)))?,)*
                    $($optional: library.get(stringify!($optional)).ok().map(|function| *function),)*
                    _library: library,
                })
            }
        }
    };
}

// Drivers have had all the required functions since CUDA 11.1.
functions! {
    required {
        cuInit(c_uint);
        cuGetErrorName(Code, *mut *const c_char);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGet(*mut CUdevice, c_int);
        cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
        cuCtxPushCurrent_v2(CUcontext);
        cuCtxPopCurrent_v2(*mut CUcontext);
        cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
        cuStreamCreate(*mut CUstream, c_uint);
        cuStreamSynchronize(CUstream);
        cuEventCreate(*mut CUevent, c_uint);
        cuEventRecord(CUevent, CUstream);
        cuEventQuery(CUevent);
        cuEventSynchronize(CUevent);
        cuEventDestroy_v2(CUevent);
        cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
        cuMemGetInfo_v2(*mut usize, *mut usize);
        cuMemAlloc_v2(*mut CUdeviceptr, usize);
        cuMemFree_v2(CUdeviceptr);
        cuMemHostRegister_v2(*mut c_void, usize, c_uint);
        cuMemHostUnregister(*mut c_void);
        cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
        cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
        cuIpcCloseMemHandle(CUdeviceptr);
        cuPointerGetAttributes(c_uint, *mut CUpointer_attribute, *mut *mut c_void, CUdeviceptr);
        cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr);
    }
    optional {
        cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, u64);
        cuMemcpyBatchAsync(
            *mut CUdeviceptr, *mut CUdeviceptr, *mut usize, usize,
            *mut CUmemcpyAttributes, *mut usize, usize, *mut usize, CUstream
        );
    }
}

/// Calls a function of the driver, and turns its code into a result. The caller must supply the
/// `unsafe` block, and is responsible for the arguments.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda_driver::library().and_then(|library| {
            $crate::cuda_driver::check(stringify!($function), (library.$function)($($argument),*))
        })
    };
}
pub(crate) use call;

pub fn library() -> Result<&'static Library, Error> {
    static LIBRARY: LazyLock<Result<Library, Error>> = LazyLock::new(load);
    LIBRARY.as_ref().map_err(Clone::clone)
}

/// Turns the code that `function` returned into a result.
pub fn check(function: &'static str, code: Code) -> Result<(), Error> {
    match code {
        0 => return Ok(()),
        STUB_LIBRARY => return Err(ErrorKind::Stub.into()),
        _ => {}
    }
    let mut name = std::ptr::null();
    // SAFETY: the driver leaves null or a static C string.
    let name = unsafe {
        (library()?.cuGetErrorName)(code, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    Err(ErrorKind::Call { function, code: name.to_string_lossy().into() }.into())
}
