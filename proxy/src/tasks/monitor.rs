//! Keeps one backend's health and profile current, and has it examined when it comes up.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use plumbline_audit::{ejection, prompts};
use plumbline_config::Mode;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::{Condition, Event};
use plumbline_fleet::probe;
use tokio::time::Instant;

use super::deferred;
use crate::state::App;

/// The wait before probing again a backend whose probes went unanswered.
const REPROBE_INTERVAL: Duration = Duration::from_secs(30);
/// A pool's servers are replaced without its ever being down.
const POOL_INTERVAL: Duration = Duration::from_secs(300);

/// Ends once a reload has removed the backend.
pub async fn run(app: Arc<App>, id: usize) {
    let (mut reprobe_at, mut probed_with, mut probed_at) = (None, None, Instant::now());
    loop {
        let configured = app.latest();
        let (generation, audit) = (&configured.generation, &configured.audit);
        let Some(backend) = generation.fleet.by_id(id) else { return };
        // What the probes find depends on these, which a reload can change.
        let model = generation.model.as_ref().map(|model| Arc::as_ptr(model).addr());
        let (entry, is_bypassed) = (&backend.config, generation.config.mode == Mode::Bypass);
        let keys = (entry.probe_key.clone(), entry.api_key.clone());
        let setting = Some((model, is_bypassed, entry.dialect, entry.model.clone(), keys));
        if probed_with != setting {
            (probed_with, reprobe_at) = (setting, Some(Instant::now()));
        }
        if backend.is_profile_doubted.swap(false, Ordering::Relaxed) {
            reprobe_at = reprobe_at.into_iter().chain([probed_at + REPROBE_INTERVAL]).min();
        }
        match backend.check().await {
            Err(error) => backend.note_failure(&error),
            Ok(())
                if !backend.health().is_up()
                    && deferred::supersedes(&app, &configured, backend).await =>
            {
                continue;
            }
            Ok(()) => {
                backend.apply(Event::CheckPassed);
                let is_new = backend.health().condition == Condition::Probing;
                if is_new {
                    audit.counts(backend).logged.clear();
                }
                if is_new || reprobe_at.is_some_and(|at| Instant::now() >= at) {
                    probed_at = Instant::now();
                    let probed = tokio::select! {
                        probed = probe::learn(generation, backend) => probed,
                        () = until_down(backend), if !is_new => continue,
                    };
                    reprobe_at = match backend.was_short_since(probed_at) {
                        true => Some(probed_at),
                        false if !probed.is_complete => Some(Instant::now() + REPROBE_INTERVAL),
                        false => entry.pool.then(|| Instant::now() + POOL_INTERVAL),
                    };
                    if let Some((prompt, reported)) = &probed.mismatch {
                        prompts::record_probe(audit, backend, prompt, reported);
                    }
                }
                if is_new {
                    ejection::admit(audit, backend).await;
                }
            }
        }
        backend.until_next_check().await;
    }
}

/// Goes on checking a backend that serves while it is probed.
async fn until_down(backend: &Backend) {
    while !backend.down.is_set() {
        backend.until_next_check().await;
        match backend.check().await {
            Err(error) => backend.note_failure(&error),
            Ok(()) if backend.down.is_set() => {}
            Ok(()) => _ = backend.apply(Event::CheckPassed),
        }
    }
}
