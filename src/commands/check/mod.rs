//! `plumbline check`: is this backend faithful to its model?

mod embeddings;
mod html;
mod text;

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use plumbline_config::{Backend, BackendPrecision, BaseUrl, Config, Device, Dialect, Role, Secret};
use plumbline_proxy::CheckOptions;
use plumbline_verdict::report::Verdict;

use super::Outcome;
use super::reference::{KEY_VARIABLE, Overrides, json_object};
use crate::input;

#[derive(clap::Args)]
pub struct Args {
    /// The model that the backend should be serving, as a Hugging Face id or a folder. Without it or
    /// a baseline, only tool calls, JSON and markup are checked
    #[arg(long)]
    model: Option<String>,
    /// The inference server
    #[arg(long, value_name = "URL")]
    backend: String,
    /// Which server it is, where that can't be recognised
    #[arg(long, value_parser = dialect, value_name = "vllm|trtllm|sglang|llamacpp|edgellm|openai")]
    dialect: Option<Dialect>,
    /// A PEM file of the authorities to trust for an https:// backend, in place of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A chat request or an incident file to replay, in place of the built-in requests
    #[arg(long, value_name = "FILE")]
    request: Option<PathBuf>,
    /// Save the answers of this server, which you trust, as a baseline; needs no --model
    #[arg(long, value_name = "FILE", conflicts_with = "request")]
    record: Option<PathBuf>,
    /// Hold the server to a baseline from --record; needs no --model
    #[arg(long, value_name = "FILE", conflicts_with = "request")]
    baseline: Option<PathBuf>,
    /// A safetensors dump of the server's vision embeddings for that request, to compare
    #[arg(long, value_name = "FILE", requires_all = ["request", "model"])]
    vision_embeddings: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The precision that the backend computes in [default: 8bit, or 4bit if the checkpoint's activations are]
    #[arg(long, value_enum)]
    precision: Option<PrecisionArg>,
    /// The error in logits to allow, in nats, in place of what rounding does to this model
    #[arg(long, value_name = "NATS", conflicts_with = "precision")]
    tolerance: Option<f64>,
    /// Measure the noise of a backend that you trust, and print the tolerance to configure
    #[arg(long, requires = "model", conflicts_with_all = ["precision", "tolerance"])]
    calibrate: bool,
    /// Ask trtllm-serve for logprobs too; not safe with speculative decoding
    #[arg(long)]
    logprobs: bool,
    /// The backend's API key
    #[arg(long, env = "PLUMBLINE_API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// A running `plumbline reference` or trusted vLLM, in place of starting a reference; its key
    /// is read from $PLUMBLINE_REFERENCE_KEY. Without --model, its answers are the baseline
    #[arg(long, value_name = "URL")]
    reference: Option<BaseUrl>,
    /// Where the reference runs
    #[arg(long, value_enum, default_value = "auto")]
    device: DeviceArg,
    /// The branch, tag or commit of a Hugging Face model
    #[arg(long)]
    revision: Option<String>,
    /// The --hf-overrides that the server was given
    #[arg(long, value_name = "JSON", requires = "model", value_parser = json_object)]
    config_overrides: Option<Overrides>,
    /// The chat template that the server was given in place of the model's
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PrecisionArg {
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

pub fn run(args: Args) -> Result<Outcome> {
    let request = args.request.as_deref().map(input::text).transpose()?;
    for (flag, file) in [("--html", &args.html), ("--record", &args.record)] {
        let Some(folder) = file.as_deref().and_then(|file| file.parent()) else { continue };
        ensure!(
            folder.as_os_str().is_empty() || folder.is_dir(),
            "{flag}: there is no folder {}",
            folder.display()
        );
    }
    let dump = args.vision_embeddings.as_deref().map(embeddings::read).transpose()?;
    let program = std::env::current_exe().context("cannot find the plumbline binary")?;
    let options = CheckOptions {
        request: request.as_deref(),
        record: args.record.as_deref(),
        trusted: args.trusted_config()?,
        calibrate: args.calibrate,
    };
    let checking = plumbline_proxy::check(args.to_config()?, &program, options);
    let mut report = tokio::runtime::Runtime::new()?.block_on(checking)?;
    if let (Some(dump), Some(request), Some(model)) = (&dump, &request, &args.model) {
        let mut score = Command::new(&program);
        score
            .args(["score", "--model", model])
            .args(args.revision.iter().flat_map(|revision| ["--revision", revision]));
        if let Some(overrides) = &args.config_overrides {
            score.args(["--config-overrides", &serde_json::to_string(overrides)?]);
        }
        match embeddings::compare(&embeddings::of_reference(score, request)?, dump) {
            Ok(note) => report.notes.push(note),
            Err(finding) => {
                report.verdict = Verdict::Fail;
                report.findings.push(*finding);
                report.findings.sort_by_key(|finding| finding.kind);
            }
        }
    }
    if let Some(tolerance) = report.measured_tolerance {
        report.notes.push(format!("For this backend and others like it, set `tolerance = {tolerance:.2}` under [[backends]]."));
    }

    let printed = if args.json {
        format!("{}\n", serde_json::to_value(&report)?)
    } else {
        text::describe(&report)
    };
    let written = args.html.as_ref().map(|path| {
        std::fs::write(path, html::page(&report)?)
            .with_context(|| format!("cannot write {}", path.display()))
    });
    std::io::stdout().write_all(printed.as_bytes())?;
    written.transpose()?;
    match report.verdict {
        Verdict::Pass => Ok(Outcome::Fine),
        Verdict::Fail => Ok(Outcome::FaultFound),
        Verdict::Inconclusive if report.baseline.is_some() => {
            bail!("too few answers could be compared with the baseline")
        }
        Verdict::Inconclusive if args.model.is_none() => bail!("the backend answered no request"),
        Verdict::Inconclusive => bail!("too few answers could be compared with the reference"),
    }
}

fn dialect(name: &str) -> Result<Dialect, serde_json::Error> {
    serde_json::from_value(name.into())
}

fn reference_key() -> Result<Option<Secret>> {
    let key = std::env::var(KEY_VARIABLE).ok().map(|key| key.parse()).transpose();
    key.map_err(anyhow::Error::msg).context(KEY_VARIABLE)
}

impl Args {
    /// For a reference that has to do without a model.
    fn trusted_config(&self) -> Result<Option<Config>> {
        let Some(url) = self.reference.as_ref().filter(|_| self.model.is_none()) else {
            return Ok(None);
        };
        ensure!(
            self.request.is_none() && self.baseline.is_none(),
            "--reference needs --model beside --request or --baseline"
        );
        let mut trusted =
            Backend::from_flag(&url.to_string(), Role::Serve).map_err(anyhow::Error::msg)?;
        trusted.probe_key = reference_key()?;
        let mut config = Config::default();
        config.backends = vec![trusted];
        Ok(Some(config))
    }

    fn to_config(&self) -> Result<Config> {
        let mut backend = Backend::from_flag(&self.backend, Role::Serve)
            .map_err(anyhow::Error::msg)
            .context("--backend")?;
        (backend.tolerance, backend.dialect) = (self.tolerance, self.dialect);
        backend.baseline = self.baseline.clone();
        if let Some(ca) = &self.ca {
            backend.tls.get_or_insert_default().ca = Some(ca.clone());
        }
        backend.logprobs = self.logprobs.then_some(true);
        backend.probe_key = self
            .api_key
            .as_deref()
            .map(str::parse::<Secret>)
            .transpose()
            .map_err(anyhow::Error::msg)?;
        // A backend that is being measured may have any precision.
        backend.precision = self.precision.or(self.calibrate.then_some(PrecisionArg::Four)).map(
            |bits| match bits {
                PrecisionArg::Bf16 => BackendPrecision::Bits16,
                PrecisionArg::Eight => BackendPrecision::Bits8,
                PrecisionArg::Four => BackendPrecision::Bits4,
            },
        );

        let mut config = Config::default();
        config.backends = vec![backend];
        if let Some(source) = &self.model {
            let model = config.model.get_or_insert_default();
            (model.source, model.revision, model.template) =
                (source.clone(), self.revision.clone(), self.template.clone());
            model.config_overrides = self.config_overrides.clone().unwrap_or_default();
            if let Some(url) = &self.reference {
                (config.shadow.url, config.shadow.key) = (Some(url.clone()), reference_key()?);
            }
        }
        config.shadow.device = match self.device {
            DeviceArg::Auto => Device::Auto,
            DeviceArg::Cpu => Device::Cpu,
            DeviceArg::Cuda => Device::Cuda,
        };
        // Someone is waiting for this one.
        config.shadow.gpu_share = 1.0.try_into().map_err(anyhow::Error::msg)?;
        Ok(config)
    }
}
