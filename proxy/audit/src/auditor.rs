//! Takes each answer's report from the relay, and hands it to the checks that follow.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use plumbline_config::Config;
use plumbline_fleet::backend::Backend;
use plumbline_protocol::defect::DefectKind;
use plumbline_protocol::request::Medium;
use plumbline_request::exchange::{Exchange, Placement};
use plumbline_request::observer::{Inspection, Observer, Outcome, Report};
use tokio::time::Instant;

use crate::context::{Audit, LatestAudit};
use crate::incidents::Incident;
use crate::queue::Queue;
use crate::rollout::{Assignment, Rollout};
use crate::sampling::{self, Sample};
use crate::{ejection, history, prompts};

/// Samples being scored at once, which a reference on a GPU takes as one batch.
const SAMPLES_AT_ONCE: usize = 8;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

/// What the audit keeps for as long as the process lives. Queued work holds its [`Audit`], and no
/// `Audit` holds a queue, so a replaced generation goes with its last request.
pub struct Auditor {
    pub rollout: Rollout,
    prompts: Queue<prompts::Job>,
    samples: Queue<Sample>,
}

impl Auditor {
    pub fn new(config: &Config) -> Self {
        Self { rollout: Rollout::new(config), prompts: Queue::new(), samples: Queue::new() }
    }

    /// Draws a new request for the canary or not, and gives the observer of its answer.
    pub fn observe(
        self: &Arc<Self>,
        audit: &Arc<Audit>,
        exchange: &mut Exchange,
    ) -> Box<dyn Observer> {
        // The canary gets only what another backend could rescue, and so only those are compared.
        let can_move = exchange.pinned_to().is_none() && !exchange.request.info.has_side_effects;
        let assignment = match can_move {
            true => Assignment::draw(&self.rollout, exchange),
            false => Assignment::default(),
        };
        if assignment.is_for_canary() {
            exchange.placement = Placement::Canary;
        }
        let wants_text = exchange.plan.sample > 0.0
            && exchange.generation.model.is_some()
            && exchange.request.info.medium == Medium::Text;
        Box::new(AnswerAudit {
            auditor: Arc::clone(self),
            audit: Arc::clone(audit),
            assignment,
            wants_text,
        })
    }

    /// Works through the queues and moves the rollout along, for ever.
    pub async fn run(&self, latest: LatestAudit) {
        let metrics = Arc::clone(&latest.borrow().metrics);
        let samplers = (0..SAMPLES_AT_ONCE).map(|_| async {
            loop {
                if !self.samples.work_on_next(sampling::assess_sample).await {
                    metrics.shadow_skipped.count(["all", "expired"]);
                }
            }
        });
        let incidents = Arc::clone(&latest.borrow().incidents);
        let max_size = || latest.borrow().generation.config.incidents.max_size;
        tokio::join!(
            prompts::verify_queued(&self.prompts, &metrics),
            expire_failed_requests(&latest),
            keep_history(&latest),
            join_all(samplers),
            incidents.write_queued(max_size),
            self.rollout.run(latest.clone()),
        );
    }
}

async fn expire_failed_requests(latest: &LatestAudit) {
    loop {
        tokio::time::sleep(EXPIRY_INTERVAL).await;
        let audit = Arc::clone(&latest.borrow());
        let is_configured = |id| audit.fleet().by_id(id).is_some();
        audit.failed_requests.expire(Instant::now(), is_configured);
    }
}

async fn keep_history(latest: &LatestAudit) {
    loop {
        tokio::time::sleep(history::PERIOD).await;
        let audit = Arc::clone(&latest.borrow());
        audit.begin_period();
    }
}

struct AnswerAudit {
    auditor: Arc<Auditor>,
    audit: Arc<Audit>,
    assignment: Assignment,
    wants_text: bool,
}

impl Observer for AnswerAudit {
    fn wants_text(&self) -> bool {
        self.wants_text
    }

    fn backend_failed(&self, backend: &Backend) {
        self.audit.counts(backend).failures += 1;
    }

    fn backend_looped(&self, backend: &Backend) {
        self.audit.counts(backend).loops += 1;
        ejection::suspect(&self.audit, backend);
    }

    fn inspected(&self, backend: &Backend, inspection: Inspection) {
        let mut counts = self.audit.counts(backend);
        counts.inspected += 1;
        counts.defects.record(inspection);
        drop(counts);
        if inspection.defect.is_some_and(|kind| kind != DefectKind::RepeatedTurns) {
            ejection::suspect_parsers(&self.audit, backend);
        }
    }

    fn is_systematic(&self, backend: &Backend, kind: DefectKind) -> bool {
        self.audit.counts(backend).defects.systematic(kind).is_some()
    }

    fn took_over(&self, backend: &Backend) {
        self.audit.counts(backend).takeovers += 1;
    }

    fn concluded(&self, report: Report<'_>) {
        let Self { auditor, audit, assignment, .. } = self;
        let Report { exchange, origin, outcome, prompt_tokens, .. } = report;
        audit.counts(origin).answers += 1;
        audit.evidence(origin).earn(audit.config().shadow.probe_share.get());
        assignment.concluded(&report);
        let incident = report.finding.as_ref().map(|finding| {
            let incident = Incident::of_answer(&report, finding);
            let id = incident.id.clone();
            audit.incidents.add(incident, Some(exchange));
            id
        });
        if matches!(outcome, Outcome::Complete | Outcome::Ended) {
            prompts::offer(&auditor.prompts, audit, exchange, assignment, origin, prompt_tokens);
        }
        // Abandoned answers are scored too, or a client could keep the unlikely ones and drop the rest.
        if self.wants_text
            && outcome != Outcome::Refused
            && report.parts.iter().any(|part| part.has_begun)
        {
            sampling::offer(
                &auditor.samples,
                audit,
                exchange,
                assignment,
                report.parts,
                prompt_tokens,
                incident,
            );
        }
    }
}
