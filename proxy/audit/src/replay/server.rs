//! One server's part in a replay: a saved request is relayed to it as in `observe`, and what the
//! guard and the checks make of the answer is noted.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use plumbline_config::RequestFacts;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::Event;
use plumbline_net::body::{JSON, Response};
use plumbline_net::error::Error;
use plumbline_net::headers;
use plumbline_protocol::defect::DefectKind;
use plumbline_protocol::saved::SavedRequest;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::{
    Finding, FirstAttempt, Inspection, Observer, Outcome, Part, Report, Times,
};
use plumbline_request::process::Process;
use tokio::time::Instant;

use crate::context::Audit;
use crate::live_answer::assess_part;
use crate::scoring::Assessment;

const QUOTED_BYTES: usize = 300;
/// Enough for every probe that scoring one answer may take.
const PROBES: f64 = 4.0;

/// The relay, which this crate doesn't know.
pub type Relaying =
    Arc<dyn Fn(Arc<Exchange>, Box<dyn Observer>) -> BoxFuture<'static, Response> + Send + Sync>;

pub struct Server {
    pub audit: Audit,
    process: Arc<Process>,
    relay: Relaying,
}

/// What came of one request.
#[derive(Default)]
pub struct Replayed {
    /// Why there is no whole answer, in the server's own words if it has any.
    pub error: Option<String>,
    pub attempt: FirstAttempt,
    pub finding: Option<Finding>,
    pub part: Option<Part>,
    pub prompt_tokens: Option<u64>,
    pub times: Times,
    pub seconds: f64,
    pub assessment: Option<Assessment>,
}

impl Server {
    pub fn new(audit: Audit, relay: Relaying) -> Result<Self, Error> {
        audit.fleet().primary().apply(Event::Admitted);
        Ok(Self { audit, process: Arc::new(Process::new()?), relay })
    }

    pub fn backend(&self) -> &Arc<Backend> {
        self.audit.fleet().primary()
    }

    /// Whether it lists this name, or lists none.
    pub fn may_serve(&self, model: &str) -> bool {
        let profile = self.backend().profile();
        let is_listed =
            profile.base_names.iter().chain(&profile.adapters).any(|name| name == model);
        is_listed || (profile.base_names.is_empty() && !model.is_empty())
    }

    /// `None` if it is not a request that the proxy can guard.
    pub async fn exchange(&self, saved: &SavedRequest) -> Option<Exchange> {
        let mut head = http::Request::post(&saved.route)
            .header(CONTENT_TYPE, JSON)
            .body(())
            .ok()?
            .into_parts()
            .0;
        head.headers.insert("anthropic-version", http::HeaderValue::from_static("2023-06-01"));
        self.backend()
            .config
            .probe_key
            .iter()
            .for_each(|key| headers::set_key(&mut head.headers, key.expose()));
        let mut plan = self.audit.config().plan(&RequestFacts::default());
        plan.only_observe();
        plan.keep_requests = true;
        let (process, generation) = (Arc::clone(&self.process), Arc::clone(&self.audit.generation));
        let mut exchange = Exchange::new(
            process,
            generation,
            Instant::now(),
            head,
            saved.api()?,
            saved.parse()?,
            plan,
        );
        exchange.canonicalize().await;
        Some(exchange)
    }

    pub async fn answer(&self, mut exchange: Exchange, timeout: Duration) -> Replayed {
        exchange.arrived = Instant::now();
        let (exchange, heard) = (Arc::new(exchange), Heard::default());
        let reading = async {
            let (head, mut body) =
                (self.relay)(Arc::clone(&exchange), Box::new(heard.clone())).await.into_parts();
            let mut start = Vec::new();
            while let Some(Ok(frame)) = body.frame().await {
                start.extend(
                    frame.data_ref().into_iter().flatten().take(QUOTED_BYTES - start.len()),
                );
            }
            (!head.status.is_success())
                .then(|| format!("{}: {}", head.status, String::from_utf8_lossy(&start)))
        };
        let late = || Some(format!("no whole answer within {} s", timeout.as_secs()));
        let error = tokio::time::timeout(timeout, reading).await.unwrap_or_else(|_| late());
        let mut replayed = std::mem::take(&mut *heard.0.lock());
        (replayed.error, replayed.seconds) =
            (error.or(replayed.error), exchange.arrived.elapsed().as_secs_f64());
        if let Some(part) =
            replayed.part.as_ref().filter(|it| it.has_begun && self.audit.reference.is_on())
        {
            self.audit.evidence(self.backend()).earn(PROBES);
            replayed.assessment =
                assess_part(&self.audit, &exchange, part, true, replayed.prompt_tokens).await.ok();
        }
        replayed
    }
}

#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Replayed>>);

impl Observer for Heard {
    fn wants_text(&self) -> bool {
        true
    }

    fn backend_failed(&self, _: &Backend) {}

    fn backend_looped(&self, _: &Backend) {}

    fn inspected(&self, _: &Backend, _: Inspection) {}

    fn is_systematic(&self, _: &Backend, _: DefectKind) -> bool {
        false
    }

    fn took_over(&self, _: &Backend) {}

    fn concluded(&self, report: Report<'_>) {
        *self.0.lock() = Replayed {
            error: (report.outcome != Outcome::Complete)
                .then(|| "the answer broke off, or was an error".into()),
            attempt: report.first_attempt.unwrap_or_default(),
            finding: report.finding,
            part: report.parts.into_iter().next(),
            prompt_tokens: report.prompt_tokens,
            times: report.times,
            ..Replayed::default()
        };
    }
}
