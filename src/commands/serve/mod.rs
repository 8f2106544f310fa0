//! `plumbline serve`: the proxy, from a file, from flags, or from both.

mod traces;
mod watch;

use std::io;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use plumbline_config::{Backend, Config, ListenAddress, Role};
use plumbline_proxy::{Proxy, Stop};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use super::Outcome;
use watch::Snapshot;

/// A GPU server has hundreds of cores, and each idle thread is one more to wake for a chunk.
const MAX_THREADS: usize = 8;

#[derive(Clone, clap::Args)]
pub struct Args {
    /// A configuration file, reloaded on change and on SIGHUP; the other flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where clients connect [default: 127.0.0.1:8080]
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<ListenAddress>,
    /// Where /ui, /metrics, /healthz, /readyz and /status are served [default: 127.0.0.1:9090]
    #[arg(long, value_name = "ADDRESS")]
    admin: Option<ListenAddress>,
    /// The model that the backends serve, as a Hugging Face id or a folder; without it, prompts
    /// and logits go unchecked
    #[arg(long)]
    model: Option<String>,
    /// An inference server; the first serves, and any others are fallbacks
    #[arg(long, value_name = "[NAME=]URL")]
    backend: Vec<String>,
}

pub fn run(args: Args) -> Result<Outcome> {
    // Taken first, so that a change made while we start is not missed.
    let snapshot = Snapshot::of(args.config.clone());
    let config = args.config()?;
    let snapshot = snapshot.with_others(config.files());
    let program = std::env::current_exe().context("cannot find the plumbline binary")?;
    let runtime = runtime()?;
    let served = runtime.block_on(async {
        let hangups = signal(SignalKind::hangup())?;
        let warnings = config.warnings();
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        let exporter = traces::Exporter::start()?;
        let proxy = Proxy::bind(config, program).await?;
        let stopping = interrupted()?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let (listen, admin) = proxy.addresses()?;
        tracing::info!("listening on {scheme}://{listen}, admin on http://{admin}");
        tokio::spawn(watch::reload(args, snapshot, hangups, proxy.reloader()));
        let first = async {
            let stop = stopping.await;
            tracing::info!("finishing open requests; interrupt again to cut them");
            // Not SIGTERM, which an orchestrator may send twice.
            if let Ok(mut again) = signal(SignalKind::interrupt()) {
                tokio::spawn(async move {
                    again.recv().await;
                    std::process::exit(0);
                });
            }
            stop
        };
        proxy.run(first).await;
        tokio::task::spawn_blocking(|| drop(exporter)).await?;
        Ok(Outcome::Fine)
    });
    // Dropping it would wait for a model's download.
    runtime.shutdown_timeout(Duration::from_secs(1));
    served
}

fn runtime() -> io::Result<Runtime> {
    match std::thread::available_parallelism().map_or(1, NonZero::get) {
        1 => Builder::new_current_thread().enable_all().build(),
        cores => {
            Builder::new_multi_thread().worker_threads(cores.min(MAX_THREADS)).enable_all().build()
        }
    }
}

/// Completes on SIGINT or SIGTERM.
pub fn interrupted() -> Result<impl Future<Output = Stop>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => Stop::Now,
            _ = terminate.recv() => Stop::AfterNotice,
        }
    })
}

impl Args {
    fn config(&self) -> Result<Config> {
        let mut config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        config.listen = self.listen.unwrap_or(config.listen);
        config.admin = self.admin.unwrap_or(config.admin);
        if let Some(source) = self.model.clone() {
            config.model.get_or_insert_default().source = source;
        }
        if !self.backend.is_empty() {
            let roles = std::iter::once(Role::Serve).chain(std::iter::repeat(Role::Fallback));
            let backends =
                self.backend.iter().zip(roles).map(|(flag, role)| Backend::from_flag(flag, role));
            config.backends = backends
                .collect::<Result<_, _>>()
                .map_err(anyhow::Error::msg)
                .context("--backend")?;
        }
        Ok(config)
    }
}
