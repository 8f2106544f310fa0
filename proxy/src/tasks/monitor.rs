//! Keeps one backend's health and profile current, and has it examined when it comes up.

use std::sync::Arc;
use std::time::Duration;

use plumbline_audit::{ejection, prompts};
use plumbline_config::Mode;
use plumbline_fleet::health::{Condition, Event};
use plumbline_fleet::probe;
use tokio::time::Instant;

use super::deferred;
use crate::state::App;

/// The wait before probing again a backend whose probes went unanswered.
const REPROBE_INTERVAL: Duration = Duration::from_secs(30);

/// Ends once a reload has removed the backend.
pub async fn run(app: Arc<App>, id: usize) {
    let (mut reprobe_at, mut probed_with) = (None, None);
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
                    let start = Instant::now();
                    let probed = probe::learn(generation, backend).await;
                    reprobe_at = match backend.was_short_since(start) {
                        true => Some(start),
                        false => (!probed.is_complete).then(|| Instant::now() + REPROBE_INTERVAL),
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
