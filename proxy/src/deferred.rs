//! `model.deferred`: the model's files are read once a serving backend is up.
//!
//! A sidecar must listen before its engine may start, and the engine is what downloads the files.
//! Waiting for them to appear would not do: a half-filled cache loads, with the wrong template.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use plumbline_config::{Mode, Role};
use tokio::time::{sleep, timeout};

use crate::backend::Backend;
use crate::shared::{Current, Error, Shared, load_model};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How long a download may keep a backend from getting traffic.
const PATIENCE: Duration = Duration::from_secs(10);

/// Loads the model for each configuration that lacks it, for ever.
pub async fn run(current: Current) {
    loop {
        let shared = current.get();
        tokio::select! {
            () = keep_trying(&current, &shared), if lacks_model(&shared) => {}
            () = current.replaced(&shared) => {}
        }
    }
}

/// Waits for the model, so that a backend that has just come up is probed and examined with it.
/// True if `shared` has been replaced meanwhile.
pub async fn supersedes(current: &Current, shared: &Arc<Shared>, backend: &Backend) -> bool {
    if !lacks_model(shared) || shared.fleet.role_of(backend) != Role::Serve {
        return false;
    }
    let mut failed = shared.model_failed.subscribe();
    tokio::select! {
        () = current.replaced(shared) => true,
        _ = timeout(PATIENCE, failed.wait_for(|&failed| failed)) => false,
    }
}

fn lacks_model(shared: &Shared) -> bool {
    shared.model.is_none() && shared.config.model.is_some() && shared.config.mode != Mode::Bypass
}

async fn keep_trying(current: &Current, shared: &Arc<Shared>) {
    loop {
        let backends = shared.fleet.serving();
        let waits: Vec<_> = backends.map(|backend| Box::pin(comes_up(backend))).collect();
        if !waits.is_empty() {
            select_all(waits).await;
        }
        let Err(error) = load(current, shared).await else { return };
        if !shared.model_failed.send_replace(true) {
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

async fn load(current: &Current, shared: &Arc<Shared>) -> Result<(), Error> {
    let model = load_model(&shared.config, None).await?;
    let _turn = current.turn_to_change().await;
    if Arc::ptr_eq(shared, &current.get()) {
        let mut next = shared.successor(Arc::clone(&shared.config)).await?;
        next.model = model;
        current.set(next);
        tracing::info!("the model's files are loaded");
    }
    Ok(())
}
