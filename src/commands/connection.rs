//! The flags by which `check` and `replay` reach a server and a reference.

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use plumbline_config::{Backend, BackendPrecision, BaseUrl, Config, Device, Role, Secret};

use super::reference::KEY_VARIABLE;

#[derive(clap::Args)]
#[group(id = "connection")]
pub struct Args {
    /// A PEM file of the authorities to trust for an https:// backend, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Ask trtllm-serve for logprobs too; not safe with speculative decoding
    #[arg(long)]
    logprobs: bool,
    /// The backend's API key
    #[arg(long, env = "PLUMBLINE_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// Where the reference runs
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceArg,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long)]
    pub revision: Option<String>,
    /// The chat template that the server was given in place of the model's
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum PrecisionArg {
    #[value(aliases = ["fp16", "fp32"])]
    Bf16,
    #[value(name = "8bit", aliases = ["fp8", "int8"])]
    Eight,
    #[value(name = "4bit", aliases = ["nvfp4", "int4"])]
    Four,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DeviceArg {
    Auto,
    Cpu,
    Cuda,
}

impl From<PrecisionArg> for BackendPrecision {
    fn from(bits: PrecisionArg) -> Self {
        match bits {
            PrecisionArg::Bf16 => Self::Bits16,
            PrecisionArg::Eight => Self::Bits8,
            PrecisionArg::Four => Self::Bits4,
        }
    }
}

impl Args {
    /// With the one backend that the flag `backend` gives.
    pub fn config(
        &self,
        backend: &str,
        model: Option<&str>,
        reference: Option<&BaseUrl>,
    ) -> Result<Config> {
        let mut backend =
            Backend::from_flag(backend, Role::Serve).map_err(Error::msg).context("--backend")?;
        if let Some(ca) = &self.ca {
            backend.tls.get_or_insert_default().ca = Some(ca.clone());
        }
        backend.logprobs = self.logprobs.then_some(true);
        backend.probe_key =
            self.api_key.as_deref().map(str::parse::<Secret>).transpose().map_err(Error::msg)?;

        let mut config = Config::default();
        config.backends = vec![backend];
        if let Some(source) = model {
            let model = config.model.get_or_insert_default();
            (model.source, model.revision, model.template) =
                (source.to_owned(), self.revision.clone(), self.template.clone());
            if let Some(url) = reference {
                (config.shadow.url, config.shadow.key) = (Some(url.clone()), reference_key()?);
            }
        }
        config.shadow.device = match self.device {
            DeviceArg::Auto => Device::Auto,
            DeviceArg::Cpu => Device::Cpu,
            DeviceArg::Cuda => Device::Cuda,
        };
        // Someone is waiting for this one.
        config.shadow.gpu_share = 1.0.try_into().map_err(Error::msg)?;
        Ok(config)
    }
}

pub fn reference_key() -> Result<Option<Secret>> {
    let key = std::env::var(KEY_VARIABLE).ok().map(|key| key.parse()).transpose();
    key.map_err(Error::msg).context(KEY_VARIABLE)
}

/// Finds out before a long run that its result could not be written.
pub fn ensure_folder(flag: &str, file: Option<&Path>) -> Result<()> {
    let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
    ensure!(
        folder.as_os_str().is_empty() || folder.is_dir(),
        "{flag}: there is no folder {}",
        folder.display()
    );
    Ok(())
}
