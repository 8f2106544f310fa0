//! The flags with which `reference` and `score` choose a model and its device.

use std::num::NonZeroUsize;
use std::thread;

use anyhow::Result;
use plumbline_canonicalizer::ModelFiles;
use plumbline_kernels::CudaOptions;
use plumbline_shadow::{ByteSize, DeviceChoice, Downloads, Options, Reference};

/// More threads than this seldom help, since the weights come from memory no faster.
const MAX_DEFAULT_THREADS: usize = 16;

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A Hugging Face id, or a folder
    #[arg(long)]
    pub model: String,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long)]
    revision: Option<String>,
    /// What to change in the model's config.json, as for vLLM's --hf-overrides
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    config_overrides: Option<Overrides>,
    /// Where to score
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// How much a GPU may round; the CPU is always exact
    #[arg(long, value_enum, default_value_t = Precision::Exact)]
    precision: Precision,
    /// CPU threads [default: the cores available, up to 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The most GPU memory to hold; larger models are streamed
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(CudaOptions::default().gpu_memory))]
    gpu_memory: ByteSize,
    /// The most host memory to pin for streaming
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(CudaOptions::default().pinned_memory))]
    pinned_memory: ByteSize,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Device {
    /// A GPU if one can run the model, else the CPU
    Auto,
    /// The CPU
    Cpu,
    /// An NVIDIA GPU
    Cuda,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    /// As good as bf16
    Fast,
    /// As good as fp32
    Exact,
}

pub type Overrides = serde_json::Map<String, serde_json::Value>;

pub fn json_object(text: &str) -> serde_json::Result<Overrides> {
    serde_json::from_str(text)
}

impl ModelArgs {
    pub fn load(&self, downloads: Downloads, gpu_share: f64) -> Result<(ModelFiles, Reference)> {
        let cores =
            || thread::available_parallelism().map_or(1, usize::from).min(MAX_DEFAULT_THREADS);
        let threads = self.threads.map_or_else(cores, usize::from);
        let options = Options {
            device: match self.device {
                Device::Auto => DeviceChoice::Auto,
                Device::Cpu => DeviceChoice::Cpu,
                Device::Cuda => DeviceChoice::Cuda,
            },
            precision: match self.precision {
                Precision::Fast => plumbline_kernels::Precision::Fast,
                Precision::Exact => plumbline_kernels::Precision::Exact,
            },
            threads: NonZeroUsize::new(threads).unwrap_or(NonZeroUsize::MIN),
            cuda: CudaOptions {
                gpu_memory: self.gpu_memory.0,
                pinned_memory: self.pinned_memory.0,
                gpu_share,
            },
            config_overrides: self.config_overrides.clone().unwrap_or_default(),
            downloads,
        };
        let files = ModelFiles::open_at(&self.model, self.revision.as_deref())?;
        let reference = Reference::load(&files, options)?;
        Ok((files, reference))
    }
}
