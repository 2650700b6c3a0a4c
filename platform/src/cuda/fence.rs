//! Waiting for the work that a caller has queued on one of its CUDA streams.

use crate::cuda_driver::{Device, Error, Handle, NOT_READY, call, check, library};
use cudarc::driver::sys::{self, CUevent_flags as Flags};
use std::sync::Arc;

/// A position in a CUDA stream. Clones share one event.
#[derive(Debug, Clone)]
pub struct Fence {
    device: Device,
    event: Result<Arc<Event>, Error>,
}

#[derive(Debug)]
struct Event {
    device: Device,
    handle: Handle<sys::CUevent_st>,
}

impl Fence {
    /// Marks the end of the work that has been queued on `stream` so far. 0 and 1 name the legacy
    /// default CUDA stream, and 2 names this thread's. An error is reported when the fence is waited
    /// for.
    ///
    /// # Safety
    /// Any other `stream` must be a live `CUstream`.
    pub unsafe fn record(device: Device, stream: usize) -> Self {
        let flags = Flags::CU_EVENT_DISABLE_TIMING as u32 | Flags::CU_EVENT_BLOCKING_SYNC as u32;
        let event = device.enter(|| {
            let mut handle = std::ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuEventCreate(&mut handle, flags))? };
            let event = Event { device, handle: Handle(handle) };
            // SAFETY: the event is new, and the caller passes a live CUDA stream.
            unsafe { call!(cuEventRecord(handle, stream as sys::CUstream))? };
            Ok(Arc::new(event))
        });
        Self { device, event }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Resolves once the work before the fence has finished. The future may be dropped at any time.
    #[doc(hidden)]
    pub async fn passed(&self) -> Result<(), Error> {
        let event = self.event.clone()?;
        // SAFETY: the event is live.
        let query = || match unsafe { (library()?.cuEventQuery)(event.handle.0) } {
            NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        };
        if self.device.enter(query)? {
            return Ok(());
        }
        // SAFETY: the thread owns a reference to the event.
        let wait =
            move || event.device.enter(|| unsafe { call!(cuEventSynchronize(event.handle.0)) });
        tokio::task::spawn_blocking(wait).await.map_err(|error| Error::new(error.to_string()))?
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: `self` owns the event, and CUDA allows destroying one that has not completed.
        let _ = self.device.enter(|| unsafe { call!(cuEventDestroy_v2(self.handle.0)) });
    }
}
