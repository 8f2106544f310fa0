//! Compiles kernels with NVRTC, for one GPU and one precision.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use rayon::prelude::*;

use super::kernel::{Kernels, Unit};
use super::library::{self, functions};
use crate::{Error, Result};

/// What a unit, with its assertions, has become. A load that finds the card full is tried again.
type Binaries = HashMap<(Arithmetic, Unit, String), Arc<OnceLock<Result<Vec<u8>>>>>;
static BINARIES: LazyLock<Mutex<Binaries>> = LazyLock::new(Mutex::default);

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// Machine code for this architecture.
    Native(u32),
    /// PTX for sm_80, which the driver compiles for a GPU that is newer than NVRTC.
    Portable,
}

/// How products are computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    pub exact: bool,
    pub target: Target,
}

impl Arithmetic {
    /// How many bf16 values stand for one operand of a product.
    pub fn planes(self) -> usize {
        1 + usize::from(self.exact)
    }

    /// The bytes of `width` activations, whether operands or products.
    pub fn bytes(self, width: usize) -> usize {
        2 * self.planes() * width
    }

    /// The operations on tensor cores for each multiplication of two activations.
    pub fn flops(self) -> usize {
        2 * (2 * self.planes() - 1)
    }

    pub fn is_on_hopper(self) -> bool {
        self.target == Target::Native(90)
    }

    /// The shared memory that a block can count on: Hopper's, or else the smallest chips'.
    pub fn shared_memory(self) -> usize {
        if self.is_on_hopper() { 227 << 10 } else { 99 << 10 }
    }
}

impl Target {
    /// Whether a kernel may be launched while the one before it drains.
    pub fn overlaps_launches(self) -> bool {
        matches!(self, Self::Native(90..))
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

    /// Returns a binary for the driver to load for each unit, in their order.
    pub fn compile_all(&self, arithmetic: Arithmetic, kernels: &Kernels) -> Result<Vec<Vec<u8>>> {
        let units = kernels.0.par_iter().map(|(unit, kernels)| {
            let assertions: String = kernels.values().map(|needs| (needs.assertions)()).collect();
            let key = (arithmetic, unit.clone(), assertions.clone());
            let binary = Arc::clone(BINARIES.lock().entry(key).or_default());
            binary.get_or_init(|| self.compile(arithmetic, unit, &assertions)).clone()
        });
        units.collect()
    }

    fn compile(&self, arithmetic: Arithmetic, unit: &Unit, assertions: &str) -> Result<Vec<u8>> {
        let Arithmetic { exact, target } = arithmetic;
        let constants = unit.constants.iter().copied().chain([("EXACT", exact.into())]);
        let options = constants.map(|(name, value)| format!("-D{name}={value}"));
        let options = options.chain(["--std=c++17", "-default-device"].map(String::from));
        let options = options.chain([format!("-arch={}", target.name())]);
        let options: Vec<_> = options.map(|it| CString::new(it).unwrap_or_default()).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let source = CString::new([unit.source.text(), assertions].concat()).unwrap_or_default();
        let failed = |why: &str| {
            Error::Unavailable(format!("NVRTC can't compile {unit:?} for {}: {why}", target.name()))
        };

        let mut program = null_mut();
        // SAFETY: every string ends in NUL and outlives the program, and each buffer has the size
        // that NVRTC gave for it.
        unsafe {
            let (source, name) = (source.as_ptr(), c"common.cu".as_ptr());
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
