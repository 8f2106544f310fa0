//! One device interface for the reference model, on the CPU and on CUDA.
