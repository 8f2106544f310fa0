//! How much GPU memory this process holds, as `nvidia-smi` would show it.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use super::driver::Gpu;
use super::library::{self, functions};

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Process {
    pid: c_uint,
    bytes: u64,
    instances: [c_uint; 2],
}

functions! {
    Nvml {
        fn nvmlInit_v2() -> c_int;
        fn nvmlShutdown() -> c_int;
        fn nvmlDeviceGetHandleByIndex_v2(c_uint, *mut *mut c_void) -> c_int;
        fn nvmlDeviceGetComputeRunningProcesses_v3(*mut c_void, *mut c_uint, *mut Process) -> c_int;
    }
}

/// What the process holds, given a context with its kernels loaded and nothing allocated.
///
/// In many containers NVML knows us only by the host's pid, and on Jetson it may be absent. The
/// estimate for those cases follows a context's main cost, a stack for every thread that the chip
/// can run, and is set above what we have measured.
pub fn overhead(gpu: &Gpu) -> usize {
    measured().unwrap_or((256 << 20) + gpu.multiprocessors as usize * (11 << 18))
}

fn measured() -> Option<usize> {
    let nvml = Nvml::resolve(library::open("libnvidia-ml.so.1")?).ok()?;
    let mut bytes = None;
    // SAFETY: NVML is used between its init and its shutdown, and fills at most `count` entries.
    unsafe {
        if (nvml.nvmlInit_v2)() != 0 {
            return None;
        }
        let (mut index, mut device) = (0, null_mut());
        while bytes.is_none() && (nvml.nvmlDeviceGetHandleByIndex_v2)(index, &mut device) == 0 {
            let mut processes = [Process::default(); 256];
            let mut count = processes.len() as c_uint;
            if (nvml.nvmlDeviceGetComputeRunningProcesses_v3)(
                device,
                &mut count,
                processes.as_mut_ptr(),
            ) == 0
            {
                let ours = processes.iter().find(|process| process.pid == std::process::id());
                bytes = ours
                    .map(|process| process.bytes)
                    .filter(|&bytes| bytes != 0 && bytes != u64::MAX);
            }
            index += 1;
        }
        (nvml.nvmlShutdown)();
    }
    bytes.map(|bytes| bytes as usize)
}
