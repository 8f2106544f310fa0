//! Loads compiled kernels, and launches them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::driver::sys;

use super::compile::{Arithmetic, Nvrtc};
use super::driver::{Address, Context, Owned, Stream, call};
use super::kernel::{Kernel, Kernels, Unit};
use super::mirror::{Parameters, mirrored};
use crate::{Error, Result};

mirrored! {
    #[repr(align(64))]
    pub struct TensorMap {
        opaque: [u64; 16],
    }
}

pub struct Launcher {
    nvrtc: Arc<Nvrtc>,
    arithmetic: Arithmetic,
    modules: Vec<Owned<sys::CUmodule>>,
    functions: HashMap<(Unit, &'static str), sys::CUfunction>,
}

// SAFETY: the driver's handles are not tied to a thread.
unsafe impl Send for Launcher {}

impl Launcher {
    pub fn new(nvrtc: Arc<Nvrtc>, arithmetic: Arithmetic) -> Self {
        Self { nvrtc, arithmetic, modules: Vec::new(), functions: HashMap::new() }
    }

    pub fn load(&mut self, context: &Arc<Context>, kernels: &Kernels) -> Result<()> {
        let binaries = self.nvrtc.compile_all(self.arithmetic, kernels)?;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        for ((unit, kernels), binary) in kernels.0.iter().zip(binaries) {
            // SAFETY: the binary is NVRTC's, and ends in NUL.
            let create =
                |raw: &mut _| unsafe { call!(cuModuleLoadData(raw, binary.as_ptr().cast())) };
            let module = context.own(null_mut(), create, sys::cuModuleUnload)?;
            let raw = module.raw();
            self.modules.push(module);
            for (&name, needs) in kernels {
                let (mut function, symbol) = (null_mut(), CString::new(name).unwrap_or_default());
                // SAFETY: the module is alive, and only the handle is written.
                unsafe {
                    call!(cuModuleGetFunction(&mut function, raw, symbol.as_ptr()))?;
                    call!(cuFuncSetAttribute(function, limit, needs.shared as i32))?;
                }
                self.functions.insert((unit.clone(), name), function);
            }
        }
        Ok(())
    }

    /// From sm_90 on, a kernel starts while the one before it drains, and itself waits for that.
    pub fn launch<P: Parameters>(
        &self,
        stream: &Stream,
        kernel: &Kernel<P>,
        grid: [usize; 2],
        parameters: P,
    ) -> Result<()> {
        let missing = || Error::Unsupported(format!("{}, which is not loaded", P::KERNEL));
        let &function = self.functions.get(&kernel.id).ok_or_else(missing)?;
        let mut arguments = [from_ref(&parameters).cast::<c_void>().cast_mut()];
        // SAFETY: zeros are a valid attribute. The kernel compiled only because it takes one `P`,
        // which the driver copies before it returns.
        unsafe {
            let mut overlap: sys::CUlaunchAttribute = std::mem::zeroed();
            overlap.id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            overlap.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: grid[0] as u32,
                gridDimY: grid[1] as u32,
                gridDimZ: 1,
                blockDimX: kernel.threads as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: kernel.shared as u32,
                hStream: stream.raw(),
                attrs: &mut overlap,
                numAttrs: self.arithmetic.target.overlaps_launches().into(),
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
    box_rows: usize,
) -> Result<TensorMap> {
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
            [64, box_rows as u32].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
    }
    Ok(TensorMap { opaque: map.opaque })
}
