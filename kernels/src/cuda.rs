//! The CUDA device.

/// The limits within which the CUDA device works.
#[derive(Clone, Debug)]
pub struct CudaOptions {
    /// The most GPU memory that the process may hold, as the driver counts it, in bytes.
    pub gpu_memory: u64,
    /// The most host memory to pin for weights that don't fit on the GPU, in bytes.
    pub pinned_memory: u64,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self { gpu_memory: 3 << 30, pinned_memory: 1 << 30 }
    }
}
