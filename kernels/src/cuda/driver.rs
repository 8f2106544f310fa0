//! The driver's objects, as values that free themselves and calls that return errors.
//!
//! cudarc's safe layer allocates from a pool that keeps memory, and so can't honour a budget.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::mirror::Mirrored;
use crate::{Error, Result};

/// An address in GPU memory. 0 is null.
pub type Address = u64;

/// Makes a driver call, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::driver::check(
            cudarc::driver::sys::$function($($argument),*),
            stringify!($function),
        )
    };
}
pub(super) use call;

pub fn check(status: CUresult, function: &str) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(format!("in {function}"))),
        _ => Err(Error::Lost(format!(
            "{function} gave CUDA error {}: {}",
            status as u32,
            explain(status)
        ))),
    }
}

fn explain(status: CUresult) -> String {
    let mut text = std::ptr::null();
    // SAFETY: the driver leaves null in `text`, or a static C string.
    unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() {
            "unknown".into()
        } else {
            CStr::from_ptr(text).to_string_lossy().into()
        }
    }
}

/// The first visible GPU. Knowing about it costs none of its memory.
#[derive(Clone, Debug)]
pub struct Gpu {
    device: sys::CUdevice,
    pub name: String,
    /// The compute capability, as in `sm_90`.
    pub architecture: u32,
    pub multiprocessors: u32,
    /// Whether it shares the host's memory, as on Jetson.
    pub integrated: bool,
    /// The newest major version of CUDA that the driver runs.
    pub cuda_version: u32,
}

impl Gpu {
    pub fn find() -> Result<Self> {
        // SAFETY: loading the driver's library runs only its own initializers.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Unavailable("no NVIDIA driver: libcuda.so.1 was not found".into()));
        }
        let gpu = Self::query().map_err(|error| match error {
            Error::Lost(reason) => Error::Unavailable(format!("no usable NVIDIA GPU: {reason}")),
            other => other,
        })?;
        let Self { name, architecture, cuda_version, .. } = &gpu;
        if *cuda_version < 12 {
            Err(Error::Unavailable(format!(
                "the NVIDIA driver is for CUDA {cuda_version}; 12 or later is needed"
            )))
        } else if *architecture < 80 {
            Err(Error::Unavailable(format!(
                "{name} is sm_{architecture}; sm_80 or later is needed"
            )))
        } else {
            Ok(gpu)
        }
    }

    fn query() -> Result<Self> {
        let (mut device, mut version, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: the library is present, and each call writes only to the locals that it is given.
        unsafe {
            call!(cuInit(0))?;
            call!(cuDriverGetVersion(&mut version))?;
            call!(cuDeviceGet(&mut device, 0))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }
                .map(|()| value as u32)
        };
        Ok(Self {
            device,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            architecture: 10 * get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            integrated: get(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            cuda_version: version as u32 / 1000,
        })
    }
}

/// A hold on the GPU's primary context. When the last one goes, so does all its memory.
pub struct Context {
    device: sys::CUdevice,
    raw: sys::CUcontext,
}

// SAFETY: the driver's calls are thread-safe, and any thread may bind a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Also binds it.
    pub fn new(gpu: &Gpu) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        // SAFETY: the device came from the driver.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, gpu.device))? };
        let context = Arc::new(Self { device: gpu.device, raw });
        context.bind()?;
        Ok(context)
    }

    /// Makes this the context of the calling thread's next calls.
    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    /// The bytes that no process holds.
    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes only to the two locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    /// Takes ownership of the handle that `create` writes over `empty`.
    pub fn own<T: Copy>(
        self: &Arc<Self>,
        mut empty: T,
        create: impl FnOnce(&mut T) -> Result<()>,
        destroy: unsafe fn(T) -> CUresult,
    ) -> Result<Owned<T>> {
        create(&mut empty)?;
        Ok(Owned { raw: empty, destroy, context: self.clone() })
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Owned<Address>> {
        // SAFETY: it writes only the address.
        self.own(0, |raw| unsafe { call!(cuMemAlloc_v2(raw, bytes.max(1))) }, sys::cuMemFree_v2)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made in the context holds it, and so is gone.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// A handle that the driver made.
pub struct Owned<T: Copy> {
    raw: T,
    destroy: unsafe fn(T) -> CUresult,
    context: Arc<Context>,
}

// SAFETY: the driver's handles are not tied to a thread.
unsafe impl<T: Copy> Send for Owned<T> {}

impl<T: Copy> Owned<T> {
    pub fn raw(&self) -> T {
        self.raw
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: the handle is ours, and `destroy` is its kind's destructor.
            unsafe { (self.destroy)(self.raw) };
        }
    }
}

/// Host memory that the GPU can copy from while the host goes on.
pub struct Pinned {
    memory: Owned<*mut c_void>,
    len: usize,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        // SAFETY: it writes only the pointer.
        let create = |raw: &mut _| unsafe { call!(cuMemHostAlloc(raw, len.max(1), 0)) };
        Ok(Self { memory: context.own(null_mut(), create, sys::cuMemFreeHost)?, len })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is ours and `len` long, and the kernel hands out only zeroed pages.
        unsafe { std::slice::from_raw_parts_mut(self.memory.raw.cast(), self.len) }
    }
}

/// A point in a stream. One that was never recorded counts as passed.
pub struct Event(Owned<sys::CUevent>);

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // A waiting thread sleeps: a sidecar has no core to spin on.
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32
            | sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it writes only the handle.
        let create = |raw: &mut _| unsafe { call!(cuEventCreate(raw, flags)) };
        context.own(null_mut(), create, sys::cuEventDestroy_v2).map(Self)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.0.raw)) }
    }
}

/// A queue of work for the GPU.
pub struct Stream {
    stream: Owned<sys::CUstream>,
    drained: Event,
}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes only the handle.
        let create = |raw: &mut _| unsafe { call!(cuStreamCreate(raw, flags)) };
        let stream = context.own(null_mut(), create, sys::cuStreamDestroy_v2)?;
        Ok(Self { stream, drained: Event::new(context)? })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.stream.raw
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuEventRecord(event.0.raw, self.raw())) }
    }

    /// Holds back what is queued next until `event`, as last recorded, has passed.
    pub fn after(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.0.raw, 0)) }
    }

    pub fn drain(&self) -> Result<()> {
        self.record(&self.drained)?;
        self.drained.wait()
    }

    /// Queues a copy to the GPU.
    ///
    /// # Safety
    /// If `from` is pinned, it must stay as it is until the copy has run. Other memory is read at once.
    pub unsafe fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the caller keeps `from` alive, and the driver checks `to`.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.raw())) }
    }

    /// Queues a copy from the GPU.
    ///
    /// # Safety
    /// Nothing else may use `to` until the copy has run.
    pub unsafe fn fetch(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the caller keeps `to` alive, and the driver checks `from`.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.raw())) }
    }

    /// Queues a copy to the GPU of values in pageable memory, which are read at once.
    pub fn put<T: Mirrored>(&self, to: Address, values: Vec<T>) -> Result<()> {
        let (from, bytes) = (values.as_ptr().cast(), size_of_val(&values[..]));
        // SAFETY: a vector's memory is not pinned, and the driver checks `to`.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from, bytes, self.raw())) }
    }

    /// Queues a copy within the GPU.
    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: it touches only GPU memory.
        unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw())) }
    }

    /// Waits for the stream, and copies 32-bit words from the GPU.
    pub fn download(&self, from: Address, count: usize) -> Result<Vec<u32>> {
        let mut words = vec![0u32; count];
        self.drain()?;
        // SAFETY: `words` has room, and a copy to pageable memory is complete when the call returns.
        unsafe {
            call!(cuMemcpyDtoHAsync_v2(words.as_mut_ptr().cast(), from, 4 * count, self.raw()))?
        };
        Ok(words)
    }
}
