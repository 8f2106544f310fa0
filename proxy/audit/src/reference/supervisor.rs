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
/// The exit code with which the reference says why it can't run. Trying again soon won't help.
const CANNOT_RUN: i32 = 2;

pub async fn supervise(reference: &Reference, config: &Config, program: &Path) {
    let availability = &reference.availability;
    let mut backoff = FIRST_BACKOFF;
    loop {
        let started = Instant::now();
        let ending = run_once(reference, config, program, &["--when-idle"]).await;
        let was_up = matches!(availability.send_replace(Availability::Down), Availability::Up(_));
        if started.elapsed() > LONGEST_BACKOFF {
            backoff = FIRST_BACKOFF;
        }
        let gave_up =
            !was_up && ending.as_ref().is_ok_and(|status| status.code() == Some(CANNOT_RUN));
        let wait = if gave_up { LONGEST_BACKOFF } else { backoff };
        let ending = ending.map_or_else(|error| error.to_string(), |status| status.to_string());
        tracing::warn!(ending, retry_in = ?wait, "the reference stopped; serving goes on without the shadow");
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
) -> io::Result<ExitStatus> {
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
    if let Some(Ok(url)) = line.strip_prefix("listening on ").map(str::parse) {
        tracing::info!(%url, pid = child.id(), "the reference is up");
        reference.availability.send_replace(Availability::Up(Endpoint { url, is_vllm: false }));
    }
    child.wait().await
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
    let options = [
        ("model", model.map(|model| model.source.clone())),
        ("revision", model.and_then(|model| model.revision.clone())),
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
