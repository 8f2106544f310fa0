//! The CUDA device: cuBLASLt for matrix products, and kernels of our own for the rest.
//!
//! Nothing of CUDA is needed to build. The driver, NVRTC and cuBLASLt are found at run time, and
//! the kernels in `cuda/cu` are compiled when a network loads.
//!
//! Loading has the `blocks` lay the network out as stages, each of weights and of the steps that use
//! them (`builder`). It then decides what the budget allows (`plan`) and allocates all of it
//! (`weights`). A batch is laid out in rows (`packing`, `pass`), which the `engine` takes through the
//! stages and the `head`. Between batches, a vision `tower` may borrow their memory.
#![allow(unsafe_code)]

mod arena;
mod blas;
mod blob;
mod blocks;
mod buffer;
mod builder;
mod compile;
mod driver;
mod embedding;
mod engine;
mod head;
mod kernel;
mod launch;
mod library;
mod mirror;
mod ops;
mod pacer;
mod packing;
mod pass;
mod plan;
mod staging;
mod stream_buffer;
#[cfg(test)]
mod tests;
mod tiles;
mod tower;
mod usage;
mod weights;
mod window;

use std::sync::Arc;

use self::blas::CublasLt;
use self::compile::{Arithmetic, Nvrtc, Target};
use self::driver::{Context, Gpu};
use self::engine::Engine;
use self::ops::Ops;
use self::plan::MemoryPlan;
use crate::{Device, Error, Model, Network, Precision, Result};

/// Kept back from the budget for what the driver adds later: cuBLASLt's kernels, which it loads on
/// first use, and the rounding of allocations.
const RESERVE: usize = 96 << 20;

/// The limits within which the CUDA device works.
#[derive(Clone, Debug)]
pub struct CudaOptions {
    /// The most GPU memory that the process may hold, as the driver counts it, in bytes.
    pub gpu_memory: u64,
    /// The most host memory to pin for weights that don't fit on the GPU, in bytes.
    pub pinned_memory: u64,
    /// The largest part of the GPU's time to take, above 0 and at most 1.
    pub gpu_share: f64,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self { gpu_memory: 3 << 30, pinned_memory: 1 << 30, gpu_share: 1.0 }
    }
}

/// The first GPU that `CUDA_VISIBLE_DEVICES` leaves visible.
pub struct Cuda {
    options: CudaOptions,
    gpu: Gpu,
    target: Target,
    nvrtc: Arc<Nvrtc>,
    cublas: Arc<CublasLt>,
}

impl Cuda {
    /// Finds the GPU and the libraries, or says what is missing.
    ///
    /// This takes no GPU memory. [`Device::load`] takes all that the model will ever use, and
    /// dropping the model gives it back.
    pub fn open(options: CudaOptions) -> Result<Self> {
        if options.pinned_memory < staging::MIN_BYTES as u64 {
            return Err(Error::Invalid(
                "the CUDA device needs at least 1 MiB of pinned memory".into(),
            ));
        }
        if !(options.gpu_share > 0.0 && options.gpu_share <= 1.0) {
            return Err(Error::Invalid("gpu_share must be above 0 and at most 1".into()));
        }
        let gpu = Gpu::find()?;
        let nvrtc = Arc::new(Nvrtc::open(gpu.cuda_version)?);
        let cublas = Arc::new(CublasLt::open(gpu.cuda_version)?);
        Ok(Self { options, target: nvrtc.target_for(gpu.architecture), gpu, nvrtc, cublas })
    }

    fn arithmetic(&self, precision: Precision) -> Arithmetic {
        Arithmetic { exact: precision == Precision::Exact, target: self.target }
    }

    /// Plans within the budget, or within what the card has free if that is less.
    fn plan(&self, context: &Context, network: &Network, ops: &Ops) -> Result<MemoryPlan> {
        let budget = self.options.gpu_memory as usize;
        let held = usage::overhead(&self.gpu) + RESERVE;
        // Memory that is shared with the host looks full when it merely caches files.
        let free = if self.gpu.integrated { usize::MAX } else { context.free_memory()? };
        let room = budget.saturating_sub(held).min(free.saturating_sub(RESERVE));

        let plan = MemoryPlan::new(network, ops.arithmetic, room)?;
        // The GPU holds 8 bytes of page table for every pinned page.
        let page_tables = plan.streamed_bytes().min(self.options.pinned_memory as usize) / 512;
        let plan = if page_tables > 0 {
            MemoryPlan::new(network, ops.arithmetic, room.saturating_sub(page_tables))?
        } else {
            plan
        };

        let needed = plan.bytes() + page_tables;
        if held + needed > budget {
            Err(Error::Invalid(format!(
                "gpu_memory is {} MiB, but this model needs at least {} MiB, of which CUDA itself takes {}",
                budget >> 20,
                (held + needed).div_ceil(1 << 20),
                held >> 20,
            )))
        } else if needed > room {
            Err(Error::OutOfMemory(format!(
                "the GPU has {} MiB free, but this model needs {} MiB",
                free >> 20,
                (needed + RESERVE).div_ceil(1 << 20),
            )))
        } else {
            if held + room < budget && plan.streamed_bytes() > 0 {
                tracing::warn!(
                    "the GPU has only {} MiB free, less than gpu_memory allows",
                    free >> 20
                );
            }
            tracing::info!(
                gpu_mib = (held + needed) >> 20,
                streamed_mib = plan.streamed_bytes() >> 20,
                max_tokens = plan.max_tokens(),
                "planned the GPU's memory"
            );
            Ok(plan)
        }
    }
}

impl Device for Cuda {
    fn name(&self) -> String {
        format!("cuda ({})", self.gpu.name)
    }

    fn load(&self, network: Network, precision: Precision) -> Result<Box<dyn Model>> {
        network.validate()?;
        let kernels = blocks::lay_out(&network, self.arithmetic(precision), usize::MAX)?.kernels;
        let context = Context::new(&self.gpu)?;
        let ops = Ops::new(self, &context, precision, kernels)?;
        let plan = self.plan(&context, &network, &ops)?;
        Ok(Box::new(Engine::new(context, ops, network, plan, self.options.pinned_memory as usize)?))
    }
}
