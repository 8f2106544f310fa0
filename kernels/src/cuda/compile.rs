//! Compiles the kernels with NVRTC, for one GPU and one network's widths.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use super::library::{self, functions};
use super::support::Shape;
use crate::{Error, Result};

const SOURCE: &str = concat!(
    include_str!("cu/common.cu"),
    include_str!("cu/rows.cu"),
    include_str!("cu/rope.cu"),
    include_str!("cu/mma.cu"),
    include_str!("cu/tile.cu"),
    include_str!("cu/softmax.cu"),
    include_str!("cu/attention.cu"),
    include_str!("cu/hopper.cu"),
    include_str!("cu/attention_hopper.cu"),
    include_str!("cu/swiglu_hopper.cu"),
    include_str!("cu/route.cu"),
    include_str!("cu/experts.cu"),
    include_str!("cu/delta_rows.cu"),
    include_str!("cu/delta.cu"),
    include_str!("cu/unpack.cu"),
    include_str!("cu/head.cu"),
    include_str!("cu/tower.cu"),
    "\0",
);

type Program = *mut c_void;

functions! {
    /// NVIDIA's run-time compiler.
    Nvrtc {
        fn nvrtcGetNumSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcGetSupportedArchs(*mut c_int) -> c_int;
        fn nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const c_void, *const c_void) -> c_int;
        fn nvrtcDestroyProgram(*mut Program) -> c_int;
        fn nvrtcCompileProgram(Program, c_int, *const *const c_char) -> c_int;
        fn nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
        fn nvrtcGetProgramLog(Program, *mut u8) -> c_int;
        fn nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
        fn nvrtcGetCUBIN(Program, *mut u8) -> c_int;
        fn nvrtcGetPTXSize(Program, *mut usize) -> c_int;
        fn nvrtcGetPTX(Program, *mut u8) -> c_int;
    }
}

/// What to compile for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Machine code for this architecture.
    Native(u32),
    /// PTX for sm_80, which the driver compiles for a GPU that is newer than NVRTC.
    Portable,
}

impl Target {
    /// Whether a kernel may be launched while the one before it drains.
    pub fn overlaps_launches(self) -> bool {
        matches!(self, Self::Native(90..))
    }

    /// Whether the MLP's first product, and those of experts, use Hopper's own instructions.
    pub fn has_hopper_products(self, shape: &Shape) -> bool {
        self == Self::Native(90) && !shape.exact && !shape.tower
    }

    pub fn has_hopper_attention(self, shape: &Shape) -> bool {
        self.has_hopper_products(shape) && shape.padded_dim() == 128
    }

    fn name(self) -> String {
        match self {
            Self::Native(90) => "sm_90a".into(),
            Self::Native(architecture) => format!("sm_{architecture}"),
            Self::Portable => "compute_80".into(),
        }
    }
}

impl Nvrtc {
    pub fn open(cuda_version: u32) -> Result<Self> {
        Self::resolve(library::open_toolkit("nvrtc", cuda_version)?)
    }

    pub fn target_for(&self, architecture: u32) -> Target {
        let mut count = 0;
        // SAFETY: the list is as long as NVRTC asks for.
        let known = unsafe {
            (self.nvrtcGetNumSupportedArchs)(&mut count);
            let mut known = vec![0; count as usize];
            (self.nvrtcGetSupportedArchs)(known.as_mut_ptr());
            known
        };
        if known.contains(&(architecture as c_int)) {
            Target::Native(architecture)
        } else {
            Target::Portable
        }
    }

    /// Returns a binary for the driver to load.
    pub fn compile(&self, target: Target, shape: &Shape) -> Result<Vec<u8>> {
        let options = [
            format!("--gpu-architecture={}", target.name()),
            "--std=c++17".into(),
            format!("-DEXACT={}", u8::from(shape.exact)),
            format!("-DTOWER={}", u8::from(shape.tower)),
            format!("-DHIDDEN={}", shape.hidden),
            format!("-DHEAD_DIM={}", shape.head_dim.max(1)),
            format!("-DPADDED_DIM={}", shape.padded_dim()),
            format!("-DROTARY_PAIRS={}", shape.rotary_pairs),
            format!("-DDELTA_DIM={}", shape.delta_dim),
            format!("-DDELTA_TAPS={}", shape.delta_taps),
            format!("-DHAS_EXPERTS={}", u8::from(shape.has_experts)),
            format!("-DHOPPER_PRODUCTS={}", u8::from(target.has_hopper_products(shape))),
            format!("-DHOPPER_ATTENTION={}", u8::from(target.has_hopper_attention(shape))),
        ]
        .map(|option| CString::new(option).unwrap_or_default());
        let options = options.each_ref().map(|option| option.as_ptr());
        let failed = |why: &str| {
            Error::Unavailable(format!(
                "NVRTC can't compile the kernels for {}: {why}",
                target.name()
            ))
        };

        let mut program = null_mut();
        // SAFETY: every string ends in NUL and outlives the program, and each buffer has the size
        // that NVRTC gave for it.
        unsafe {
            let (source, name) = (SOURCE.as_ptr().cast(), c"plumbline.cu".as_ptr());
            if (self.nvrtcCreateProgram)(&mut program, source, name, 0, null(), null()) != 0 {
                return Err(failed("it could not start"));
            }
            let status =
                (self.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr());
            let (get_size, get) = match (status, target) {
                (0, Target::Native(_)) => (self.nvrtcGetCUBINSize, self.nvrtcGetCUBIN),
                (0, Target::Portable) => (self.nvrtcGetPTXSize, self.nvrtcGetPTX),
                _ => (self.nvrtcGetProgramLogSize, self.nvrtcGetProgramLog),
            };
            let mut size = 0;
            get_size(program, &mut size);
            let mut output = vec![0; size + 1];
            get(program, output.as_mut_ptr());
            (self.nvrtcDestroyProgram)(&mut program);
            match status {
                0 => Ok(output),
                _ => Err(failed(
                    CStr::from_bytes_until_nul(&output)
                        .unwrap_or_default()
                        .to_string_lossy()
                        .trim(),
                )),
            }
        }
    }
}
