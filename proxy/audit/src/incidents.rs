//! One JSON file for each conviction and rescue, in a folder that never outgrows its cap.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use plumbline_config::Config;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::generation::Generation;
use plumbline_metrics::Metrics;
use plumbline_protocol::request::Content;
use plumbline_request::exchange::Exchange;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::queue::Queue;
use crate::scoring::Assessment;

pub const FORMAT_VERSION: u32 = 1;
/// What a small file takes on disk.
const BLOCK_BYTES: u64 = 4096;
const UNFINISHED: &str = "unfinished.tmp";

/// Without the operator's consent it holds positions and scores, and no text or token id.
#[derive(Serialize)]
pub struct Incident {
    version: u32,
    kind: &'static str,
    reason: &'static str,
    time: String,
    backend: String,
    engine: String,
    model: Option<String>,
    model_revision: Option<String>,
    request_id: Option<String>,
    #[serde(flatten)]
    details: serde_json::Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    request: Option<Box<RawValue>>,
    /// Becomes `request` on the thread that writes, since it may be large.
    #[serde(skip)]
    content: Option<Content>,
}

impl Incident {
    pub fn new(
        generation: &Generation,
        kind: &'static str,
        reason: &'static str,
        backend: &Backend,
    ) -> Self {
        Self {
            version: FORMAT_VERSION,
            kind,
            reason,
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            backend: backend.name().to_owned(),
            engine: backend.profile().engine.clone(),
            model: generation.config.model.as_ref().map(|model| model.source.clone()),
            model_revision: generation.model_revision().map(str::to_owned),
            request_id: None,
            details: serde_json::Map::new(),
            request: None,
            content: None,
        }
    }

    pub fn about(mut self, exchange: &Exchange) -> Self {
        let config = &exchange.generation.config;
        self.request_id = Some(exchange.id.clone());
        if config.incidents.keep_requests && config.state_dir.is_some() {
            self.content = Some(exchange.as_it_came().content);
        }
        self
    }

    pub fn with(mut self, name: &str, value: Value) -> Self {
        self.details.insert(name.to_owned(), value);
        self
    }

    pub fn with_scores(self, assessment: &Assessment) -> Self {
        let first_token = assessment.first_token.as_ref().map(
            |first| json!({"kl": first.divergence.kl, "largest_gap": first.divergence.largest_gap}),
        );
        let answer = assessment.answer.as_ref().ok().map(|answer| {
            let evidence = &answer.evidence;
            let rounded = |gap: f64| (gap * 100.0).round() / 100.0 + 0.0;
            let gaps: Vec<f64> = evidence.tokens.iter().map(|token| rounded(token.gap)).collect();
            json!({
                "evidence": evidence.peak,
                "onset": evidence.onset,
                "impossible_at": evidence.impossible,
                "ignored_stop_at": answer.ignored_stop,
                "gaps": gaps,
            })
        });
        let scores = json!({
            "score": assessment.score(),
            "tolerance": assessment.noise.tolerance,
            "first_token": first_token,
            "answer": answer,
        });
        self.with("scores", scores)
    }
}

pub struct Incidents {
    folder: Option<PathBuf>,
    waiting: Queue<Incident>,
    metrics: Arc<Metrics>,
}

impl Incidents {
    pub fn new(config: &Config, metrics: Arc<Metrics>) -> Self {
        Self {
            folder: config.state_dir.as_ref().map(|dir| dir.join("incidents")),
            waiting: Queue::new(),
            metrics,
        }
    }

    pub fn add(&self, incident: Incident) {
        let size = incident.content.as_ref().map_or(0, Content::size);
        if self.folder.is_some() && !self.waiting.offer(incident, size) {
            self.metrics.incidents.count(["dropped"]);
        }
    }

    /// Writes what is added, for ever. A disk that is full or read-only costs incidents and nothing else.
    pub async fn write_queued(&self, max_size: impl Fn() -> u64) {
        let Some(path) = self.folder.clone() else { return };
        let mut folder = Folder { path, cap: 0, files: None };
        let mut failed_last_time = false;
        loop {
            let incident = self.waiting.next().await;
            folder.cap = max_size();
            let writing = tokio::task::spawn_blocking(move || (folder.write(incident), folder));
            let Ok((result, returned)) = writing.await else { return };
            folder = returned;
            self.metrics.incidents.count([if result.is_ok() { "written" } else { "failed" }]);
            if let Err(error) = result.as_ref().map_err(ToString::to_string)
                && !failed_last_time
            {
                tracing::warn!(folder = %folder.path.display(), error, "cannot write incidents");
            }
            failed_last_time = result.is_err();
        }
    }
}

struct Folder {
    path: PathBuf,
    cap: u64,
    /// Oldest first, with their sizes and the sum of those. Read from disk at the first write.
    files: Option<(VecDeque<(PathBuf, u64)>, u64)>,
}

impl Folder {
    fn write(&mut self, mut incident: Incident) -> io::Result<()> {
        // One huge request must not push out every other incident.
        let content = incident.content.take().filter(|it| it.size() as u64 <= self.cap / 4);
        incident.request = content.and_then(|it| serde_json::from_slice(&it.to_bytes()).ok());
        let json = serde_json::to_vec_pretty(&incident)?;
        let size = (json.len() as u64).next_multiple_of(BLOCK_BYTES);
        if size > self.cap {
            return Err(io::Error::other("an incident is larger than incidents.max_size"));
        }
        fs::create_dir_all(&self.path)?;
        let (files, total) = match &mut self.files {
            Some(known) => known,
            unknown => unknown.insert(list(&self.path)?),
        };
        while *total + size > self.cap
            && let Some((oldest, freed)) = files.pop_front()
        {
            // Someone may have tidied up already.
            let _ = fs::remove_file(oldest);
            *total -= freed;
        }

        let name = format!(
            "{}-{}-{:08x}.json",
            incident.time.replace([':', '-'], ""),
            incident.kind,
            fastrand::u32(..)
        );
        let (unfinished, finished) = (self.path.join(UNFINISHED), self.path.join(name));
        let mut options = fs::File::options();
        std::os::unix::fs::OpenOptionsExt::mode(
            options.write(true).create(true).truncate(true),
            0o600,
        );
        let mut file = options.open(&unfinished)?;
        file.write_all(&json)?;
        file.sync_all()?;
        fs::rename(unfinished, &finished)?;
        files.push_back((finished, size));
        *total += size;
        Ok(())
    }
}

/// Only files named as ours are counted, and so ever removed.
fn list(folder: &Path) -> io::Result<(VecDeque<(PathBuf, u64)>, u64)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".json") && (name.contains("Z-conviction-") || name.contains("Z-rescue-"))
        {
            files.push((entry.path(), entry.metadata()?.len().next_multiple_of(BLOCK_BYTES)));
        }
    }
    files.sort();
    let total = files.iter().map(|(_, size)| size).sum();
    Ok((files.into(), total))
}
