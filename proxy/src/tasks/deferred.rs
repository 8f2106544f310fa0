//! `model.deferred`: the model's files are read once a serving backend is up.
//!
//! A sidecar must listen before its engine may start, and the engine is what downloads the files.
//! Waiting for them to appear would not do: a half-filled cache loads, with the wrong template.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use plumbline_config::{Mode, Role};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_net::error::Error;
use tokio::time::{sleep, timeout};

use crate::state::{App, Configured};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a download may keep a backend from getting traffic.
const DOWNLOAD_WAIT: Duration = Duration::from_secs(10);

/// Loads the model for each configuration that lacks it, for ever.
pub async fn run(app: Arc<App>) {
    loop {
        let configured = app.latest();
        tokio::select! {
            () = keep_trying(&app, &configured), if lacks_model(&configured) => {}
            () = app.replaced(&configured) => {}
        }
    }
}

/// Waits for the model, so that a backend that has just come up is probed and examined with it.
/// True if `configured` has been replaced meanwhile.
pub async fn supersedes(app: &App, configured: &Arc<Configured>, backend: &Backend) -> bool {
    if !lacks_model(configured) || configured.generation.fleet.role_of(backend) != Role::Serve {
        return false;
    }
    let mut failed = configured.model_failed.subscribe();
    tokio::select! {
        () = app.replaced(configured) => true,
        _ = timeout(DOWNLOAD_WAIT, failed.wait_for(|&failed| failed)) => false,
    }
}

fn lacks_model(configured: &Configured) -> bool {
    configured.generation.model.is_none()
        && configured.generation.config.model.is_some()
        && configured.generation.config.mode != Mode::Bypass
}

async fn keep_trying(app: &App, configured: &Arc<Configured>) {
    loop {
        let backends = configured.generation.fleet.serving();
        let waits: Vec<_> = backends.map(|backend| Box::pin(comes_up(backend))).collect();
        if !waits.is_empty() {
            select_all(waits).await;
        }
        let Err(error) = load(app, configured).await else { return };
        if !configured.model_failed.send_replace(true) {
            tracing::warn!(%error, "cannot read the model yet, so prompts and logits go unchecked");
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn comes_up(backend: &Backend) {
    while backend.check().await.is_err() {
        sleep(CHECK_INTERVAL).await;
    }
}

async fn load(app: &App, configured: &Arc<Configured>) -> Result<(), Error> {
    let model = Model::load(&configured.generation.config, None).await?;
    let _turn = app.turn_to_change().await;
    if Arc::ptr_eq(configured, &app.latest()) {
        app.advance(Arc::clone(&configured.generation.config), model)?;
        tracing::info!("the model's files are loaded");
    }
    Ok(())
}
