//! `plumbline check`: is this backend faithful to its model?

mod embeddings;
mod html;
mod text;

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use plumbline_config::{Backend, BaseUrl, Config, Dialect, Role};
use plumbline_proxy::CheckOptions;
use plumbline_verdict::report::Verdict;

use super::Outcome;
use super::connection::{self, PrecisionArg, reference_key};
use super::reference::{Overrides, json_object};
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
    #[command(flatten)]
    connection: connection::Args,
    /// A request or an incident file to replay, in place of the built-in requests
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
    /// A running `plumbline reference` or trusted vLLM, in place of starting a reference; its key
    /// is read from $PLUMBLINE_REFERENCE_KEY. Without --model, its answers are the baseline
    #[arg(long, value_name = "URL")]
    reference: Option<BaseUrl>,
    /// The --hf-overrides that the server was given
    #[arg(long, value_name = "JSON", requires = "model", value_parser = json_object)]
    config_overrides: Option<Overrides>,
}

pub fn run(args: Args) -> Result<Outcome> {
    let request = args.request.as_deref().map(input::text).transpose()?;
    connection::ensure_folder("--html", args.html.as_deref())?;
    connection::ensure_folder("--record", args.record.as_deref())?;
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
            .args(args.connection.revision.iter().flat_map(|revision| ["--revision", revision]));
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
        let mut config = self.connection.config(
            &self.backend,
            self.model.as_deref(),
            self.reference.as_ref(),
        )?;
        for backend in &mut config.backends {
            (backend.tolerance, backend.dialect) = (self.tolerance, self.dialect);
            backend.baseline = self.baseline.clone();
            // A backend that is being measured may have any precision.
            backend.precision =
                self.precision.or(self.calibrate.then_some(PrecisionArg::Four)).map(Into::into);
        }
        if let Some(model) = &mut config.model {
            model.config_overrides = self.config_overrides.clone().unwrap_or_default();
        }
        Ok(config)
    }
}
