//! Loads compiled kernels, and launches them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Address, Context, Owned, Stream, call};
use crate::Result;

/// A value that a kernel takes as it is: an address, a 32-bit number or a C struct.
pub trait Argument {}
impl Argument for Address {}
impl Argument for u32 {}
impl Argument for f32 {}
impl Argument for sys::CUtensorMap {}

#[derive(Clone, Copy)]
pub struct Kernel {
    pub name: &'static CStr,
    pub threads: u32,
    /// Dynamic shared memory, in bytes: the same at every launch.
    pub shared: usize,
}

pub struct Module {
    module: Owned<sys::CUmodule>,
    functions: RefCell<HashMap<&'static CStr, sys::CUfunction>>,
    overlap: bool,
}

// SAFETY: the driver's handles are not tied to a thread.
unsafe impl Send for Module {}

impl Module {
    /// With `overlap`, each kernel starts while the one before it drains, and itself waits for that.
    pub fn load(context: &Arc<Context>, binary: &[u8], overlap: bool) -> Result<Self> {
        // SAFETY: the binary is NVRTC's, and ends in NUL.
        let create = |raw: &mut _| unsafe { call!(cuModuleLoadData(raw, binary.as_ptr().cast())) };
        let module = context.own(null_mut(), create, sys::cuModuleUnload)?;
        Ok(Self { module, functions: RefCell::default(), overlap })
    }

    fn function(&self, kernel: Kernel) -> Result<sys::CUfunction> {
        if let Some(&function) = self.functions.borrow().get(kernel.name) {
            return Ok(function);
        }
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        let mut function = null_mut();
        // SAFETY: the module is alive, and only the handle is written.
        unsafe {
            call!(cuModuleGetFunction(&mut function, self.module.raw(), kernel.name.as_ptr()))?;
            call!(cuFuncSetAttribute(function, limit, kernel.shared as i32))?;
        }
        self.functions.borrow_mut().insert(kernel.name, function);
        Ok(function)
    }

    /// # Safety
    /// The arguments must match the kernel's parameters in number and type.
    pub unsafe fn launch<const N: usize>(
        &self,
        stream: &Stream,
        kernel: Kernel,
        grid: [usize; 2],
        arguments: [&dyn Argument; N],
    ) -> Result<()> {
        let function = self.function(kernel)?;
        let mut arguments =
            arguments.map(|argument| from_ref(argument).cast::<c_void>().cast_mut());
        // SAFETY: zeros are a valid attribute, and the driver copies the arguments before it returns.
        unsafe {
            let mut overlap: sys::CUlaunchAttribute = std::mem::zeroed();
            overlap.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            overlap.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: grid[0] as u32,
                gridDimY: grid[1] as u32,
                gridDimZ: 1,
                blockDimX: kernel.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: kernel.shared as u32,
                hStream: stream.raw(),
                attrs: &mut overlap,
                numAttrs: self.overlap.into(),
            };
            call!(cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut()))
        }
    }
}

/// Describes a bf16 matrix to Hopper's copy engine, in swizzled boxes of 64 columns.
pub fn tensor_map(
    matrix: Address,
    rows: usize,
    width: usize,
    box_rows: u32,
) -> Result<sys::CUtensorMap> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: the arrays have the lengths that two dimensions call for, and `matrix` is not read.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            2,
            matrix as *mut c_void,
            [width as u64, rows as u64].as_ptr(),
            [2 * width as u64].as_ptr(),
            [64, box_rows].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
    }
    Ok(map)
}
