//! Matrix products, through cuBLASLt.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t as OperationAttribute,
    cublasLtMatmulHeuristicResult_t as Heuristic,
    cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutAttribute, cudaDataType_t as Type,
};
use cudarc::driver::sys::CUstream;

use super::driver::{Address, Context, Owned, Stream};
use super::library::{self, functions};
use crate::{Error, Result};

/// The GPU memory that cuBLASLt gets for its own use.
pub const WORKSPACE: usize = 32 << 20;

/// Every prompt length brings new shapes, so those remembered are forgotten at this many.
const MAX_PLANS: usize = 1024;

type Handle = *mut c_void;

functions! {
    /// The library.
    CublasLt {
        fn cublasLtCreate(*mut Handle) -> c_int;
        fn cublasLtDestroy(Handle) -> c_int;
        fn cublasLtMatmulDescCreate(*mut Handle, Compute, Type) -> c_int;
        fn cublasLtMatmulDescDestroy(Handle) -> c_int;
        fn cublasLtMatmulDescSetAttribute(Handle, OperationAttribute, *const c_void, usize) -> c_int;
        fn cublasLtMatrixLayoutCreate(*mut Handle, Type, u64, u64, i64) -> c_int;
        fn cublasLtMatrixLayoutDestroy(Handle) -> c_int;
        fn cublasLtMatrixLayoutSetAttribute(Handle, LayoutAttribute, *const c_void, usize) -> c_int;
        fn cublasLtMatmulPreferenceCreate(*mut Handle) -> c_int;
        fn cublasLtMatmulPreferenceDestroy(Handle) -> c_int;
        fn cublasLtMatmulPreferenceSetAttribute(Handle, Preference, *const c_void, usize) -> c_int;
        fn cublasLtMatmulAlgoGetHeuristic(
            Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int,
        ) -> c_int;
        fn cublasLtMatmul(
            Handle, Handle, *const f32, Address, Handle, Address, Handle, *const f32, Address, Handle,
            Address, Handle, *const Algorithm, Address, usize, CUstream,
        ) -> c_int;
    }
}

impl CublasLt {
    pub fn open(cuda_version: u32) -> Result<Self> {
        Self::resolve(library::open_toolkit("cublasLt", cuda_version)?)
    }
}

/// The shape of `out[rows, outputs] = x[rows, inputs] · weight[outputs, inputs]ᵀ`, with bf16 operands.
/// Pitches are in elements, and every row starts at a multiple of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// Of `out`, `x` and `weight`.
    pub pitches: [usize; 3],
    /// How many such products there are, and the ways from one's matrices to the next one's.
    pub batch: (usize, [usize; 3]),
    /// Whether `weight` is `[inputs, outputs]` instead.
    pub transposed: bool,
    /// Whether `out` is fp32 rather than bf16.
    pub wide: bool,
}

struct Object {
    raw: Handle,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

// SAFETY: cuBLASLt's objects are not tied to a thread.
unsafe impl Send for Object {}

impl Object {
    fn new(
        create: impl FnOnce(&mut Handle) -> c_int,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Self> {
        let mut raw = null_mut();
        check(create(&mut raw), "setting up")?;
        Ok(Self { raw, destroy })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and `destroy` is its kind's destructor.
        unsafe { (self.destroy)(self.raw) };
    }
}

fn check(status: c_int, doing: &str) -> Result<()> {
    match status {
        0 => Ok(()),
        3 => Err(Error::OutOfMemory(format!("in cuBLASLt, {doing}"))),
        15 => {
            Err(Error::Unsupported(format!("a matrix shape that cuBLASLt refused while {doing}")))
        }
        _ => Err(Error::Lost(format!("cuBLASLt gave status {status} while {doing}"))),
    }
}

/// The alignment that cuBLASLt may count on.
///
/// compute-sanitizer's racecheck can't run cuBLASLt's Hopper kernels, so tests can ask for older ones.
fn row_alignment() -> u32 {
    if cfg!(test) && std::env::var_os("PLUMBLINE_RACECHECK").is_some() { 4 } else { 16 }
}

struct MatmulPlan {
    weight: Object,
    x: Object,
    out: Object,
    algorithm: Algorithm,
}

pub struct Blas {
    plans: HashMap<Product, MatmulPlan>,
    /// For weights as they usually are, and for transposed ones.
    operations: [Object; 2],
    preference: Object,
    handle: Object,
    workspace: Owned<Address>,
    lt: Arc<CublasLt>,
}

impl Blas {
    pub fn new(lt: Arc<CublasLt>, context: &Arc<Context>) -> Result<Self> {
        const TRANSPOSED: i32 = 1;
        // Partial sums of a split product are added in fp32, in a fixed order.
        const REDUCE_IN_FP32: u32 = 2;
        // SAFETY: each attribute gets a value of the type that cublasLt.h gives for it.
        unsafe {
            let handle = Object::new(|raw| (lt.cublasLtCreate)(raw), lt.cublasLtDestroy)?;
            let create = |raw: &mut _| {
                (lt.cublasLtMatmulDescCreate)(raw, Compute::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F)
            };
            let operation = || Object::new(create, lt.cublasLtMatmulDescDestroy);
            let operations = [operation()?, operation()?];
            let transpose = OperationAttribute::CUBLASLT_MATMUL_DESC_TRANSA;
            check(
                (lt.cublasLtMatmulDescSetAttribute)(
                    operations[0].raw,
                    transpose,
                    from_ref(&TRANSPOSED).cast(),
                    4,
                ),
                "setting up",
            )?;

            let preference = Object::new(
                |raw| (lt.cublasLtMatmulPreferenceCreate)(raw),
                lt.cublasLtMatmulPreferenceDestroy,
            )?;
            let prefer = |attribute, value: &[u8]| {
                let set = lt.cublasLtMatmulPreferenceSetAttribute;
                check(
                    set(preference.raw, attribute, value.as_ptr().cast(), value.len()),
                    "setting up",
                )
            };
            prefer(Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &WORKSPACE.to_ne_bytes())?;
            prefer(
                Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                &REDUCE_IN_FP32.to_ne_bytes(),
            )?;
            for alignment in [
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                prefer(alignment, &row_alignment().to_ne_bytes())?;
            }
            let workspace = context.allocate(WORKSPACE)?;
            Ok(Self { plans: HashMap::new(), operations, preference, handle, workspace, lt })
        }
    }

    /// `out = factor * product + kept * out`. If `kept` is 0, `out` is not read.
    pub fn multiply(
        &mut self,
        stream: &Stream,
        product: Product,
        [out, x, weight]: [Address; 3],
        [factor, kept]: [f32; 2],
    ) -> Result<()> {
        if !self.plans.contains_key(&product) {
            if self.plans.len() == MAX_PLANS {
                self.plans.clear();
            }
            let plan = self.plan(product)?;
            self.plans.insert(product, plan);
        }
        let plan = &self.plans[&product];
        // SAFETY: the handles are alive, and the addresses are only ever read on the GPU.
        let status = unsafe {
            (self.lt.cublasLtMatmul)(
                self.handle.raw,
                self.operations[usize::from(product.transposed)].raw,
                &factor,
                weight,
                plan.weight.raw,
                x,
                plan.x.raw,
                &kept,
                out,
                plan.out.raw,
                out,
                plan.out.raw,
                &plan.algorithm,
                self.workspace.raw(),
                WORKSPACE,
                stream.raw(),
            )
        };
        check(status, "multiplying")
    }

    /// cuBLASLt is column-major, so it is asked for the transpose: `outᵀ = weight · xᵀ`.
    fn plan(&self, product: Product) -> Result<MatmulPlan> {
        let Product { rows, inputs, outputs, pitches, batch: (count, strides), transposed, wide } =
            product;
        let lt = &self.lt;
        let layout = |which: usize, kind, [width, height]: [usize; 2]| {
            let (width, height, pitch) = (width as u64, height as u64, pitches[which] as i64);
            // SAFETY: it writes only the handle.
            let create = |raw: &mut _| unsafe {
                (lt.cublasLtMatrixLayoutCreate)(raw, kind, width, height, pitch)
            };
            let layout = Object::new(create, lt.cublasLtMatrixLayoutDestroy)?;
            let set = |attribute, value: &[u8]| {
                let set = lt.cublasLtMatrixLayoutSetAttribute;
                // SAFETY: each attribute gets a value of the type that cublasLt.h gives for it.
                let status =
                    unsafe { set(layout.raw, attribute, value.as_ptr().cast(), value.len()) };
                check(status, "setting up")
            };
            if count > 1 {
                let (count, stride) = (count as i32, strides[which] as i64);
                set(LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count.to_ne_bytes())?;
                let offset = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                set(offset, &stride.to_ne_bytes())?;
            }
            Ok(layout)
        };
        let (bf16, f32) = (Type::CUDA_R_16BF, Type::CUDA_R_32F);
        let out = layout(0, if wide { f32 } else { bf16 }, [outputs, rows])?;
        let x = layout(1, bf16, [inputs, rows])?;
        let weight =
            layout(2, bf16, if transposed { [outputs, inputs] } else { [inputs, outputs] })?;
        let mut found = 0;
        // SAFETY: the handles are alive, zeros are a valid result, and one result is asked for.
        let best = unsafe {
            let mut best: Heuristic = std::mem::zeroed();
            let status = (lt.cublasLtMatmulAlgoGetHeuristic)(
                self.handle.raw,
                self.operations[usize::from(transposed)].raw,
                weight.raw,
                x.raw,
                out.raw,
                out.raw,
                self.preference.raw,
                1,
                &mut best,
                &mut found,
            );
            check(status, "choosing a kernel")?;
            best
        };
        if found == 0 {
            return Err(Error::Unsupported(format!(
                "a {rows} × {inputs} × {outputs} product in cuBLASLt"
            )));
        }
        Ok(MatmulPlan { weight, x, out, algorithm: best.algo })
    }
}
