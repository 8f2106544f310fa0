//! Runs the reference as a child process, so that its crash costs samples and nothing else.

use std::io;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use plumbline_config::{Config, Device, Precision};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::time::Instant;

use super::{Availability, Endpoint, Reference};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
const STOPPED: &str = "the reference stopped; serving goes on without the shadow";
const UNSCORED: &str = "Loops, broken answers and prompts are still checked, and answers rescued";

/// How a run of the reference ended.
pub enum Ending {
    /// It doesn't implement the model, and never will in this process.
    Unsupported,
    /// It said why it can't load the model now. Trying again soon won't help.
    Failed,
    Exited(ExitStatus),
}

pub async fn supervise(reference: &Reference, config: &Config, program: &Path) {
    let mut backoff = FIRST_BACKOFF;
    loop {
        let started = Instant::now();
        let ending = run_once(reference, config, program, &["--in-background"]).await;
        reference.give_up();
        if started.elapsed() > LONGEST_BACKOFF {
            backoff = FIRST_BACKOFF;
        }
        let (problem, mut wait) = (reference.problem().unwrap_or_default(), backoff);
        match ending {
            Ok(Ending::Unsupported) => {
                return tracing::warn!(
                    "{problem}. {UNSCORED}; to compare logits too, set `shadow.url` to a vLLM that you trust"
                );
            }
            Ok(Ending::Failed) => {
                wait = LONGEST_BACKOFF;
                tracing::warn!(retry_in = ?wait, "{problem}. {UNSCORED}");
            }
            Ok(Ending::Exited(status)) => {
                tracing::warn!(ending = %status, retry_in = ?wait, "{STOPPED}")
            }
            Err(error) => tracing::warn!(ending = %error, retry_in = ?wait, "{STOPPED}"),
        }
        tokio::time::sleep(wait).await;
        backoff = (backoff * 2).min(LONGEST_BACKOFF);
    }
}

/// Starts the reference, and returns when it has exited.
pub async fn run_once(
    reference: &Reference,
    config: &Config,
    program: &Path,
    flags: &[&str],
) -> io::Result<Ending> {
    let mut command = Command::new(program);
    command
        .args(arguments(config))
        .args(flags)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn()?;
    // The child exits when this closes, even if we are killed. `wait` would close it early.
    let _stdin = child.stdin.take();
    let mut output = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?).lines();
    let line = output.next_line().await?.unwrap_or_default();
    let refusal = match line.split_once(": ") {
        Some(("unsupported", reason)) => Some((Ending::Unsupported, "does not support", reason)),
        Some(("failed", reason)) => Some((Ending::Failed, "cannot load", reason)),
        _ => None,
    };
    reference.problem.send_replace(
        refusal
            .as_ref()
            .map(|(_, verb, reason)| format!("the reference {verb} this model ({reason})")),
    );
    if let Some(Ok(url)) = line.strip_prefix("listening on ").map(str::parse) {
        tracing::info!(%url, pid = child.id(), "the reference is up");
        reference.availability.send_replace(Availability::Up(Endpoint { url, is_vllm: false }));
    }
    let status = child.wait().await?;
    Ok(refusal.map_or(Ending::Exited(status), |(ending, ..)| ending))
}

pub(super) fn arguments(config: &Config) -> Vec<String> {
    let (shadow, model) = (&config.shadow, config.model.as_ref());
    let device = match shadow.device {
        Device::Auto => "auto",
        Device::Cpu => "cpu",
        Device::Cuda => "cuda",
    };
    let precision = shadow.precision.map(|precision| match precision {
        Precision::Fast => "fast",
        Precision::Exact => "exact",
    });
    let overrides = model.map(|model| &model.config_overrides).filter(|it| !it.is_empty());
    let options = [
        ("model", model.map(|model| model.source.clone())),
        ("revision", model.and_then(|model| model.revision.clone())),
        ("config-overrides", overrides.map(|it| serde_json::Value::from(it.clone()).to_string())),
        ("listen", Some("127.0.0.1:0".to_owned())),
        ("device", Some(device.to_owned())),
        ("precision", precision.map(str::to_owned)),
        ("gpu-memory", shadow.gpu_memory.map(|bytes| bytes.to_string())),
        ("pinned-memory", shadow.pinned_memory.map(|bytes| bytes.to_string())),
        ("gpu-share", Some(shadow.gpu_share.get().to_string())),
    ];
    let options =
        options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
    ["reference", "--supervised"].map(str::to_owned).into_iter().chain(options).collect()
}
