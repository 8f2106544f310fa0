//! Finds the backend that accepts a request. Nothing has reached the client yet.

use std::sync::Arc;
use std::time::Duration;

use plumbline_config::Mode;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::State;
use plumbline_net::body::Response;
use plumbline_protocol::request::Medium;
use plumbline_request::exchange::{Exchange, Outgoing, Overrides, Placement};
use plumbline_request::fault::{Cause, Fault};
use plumbline_request::observer::Outcome;
use plumbline_request::upstream::{FROZEN_AFTER, Head, Sending, Upstream};

use crate::attempt::{self, Attempt, ChoiceState, Miss, Recovery};
use crate::log::AnswerLog;
use crate::{passthrough, source};

/// How long a request waits for a serving backend that has just come up, before it goes elsewhere.
const ADMISSION_WAIT: Duration = Duration::from_secs(1);

/// Gives a response that can be read as an answer. The error is what the client gets otherwise.
pub async fn open(log: &mut AnswerLog, as_stream: bool) -> Result<Upstream, Response> {
    let mut opening = Opening { as_stream, ..Opening::default() };
    let head = match opening.send_first(log).await {
        Some(sending) => sending.head().await,
        None => return Err(opening.give_up(log, Fault::Unreachable)),
    };
    match opening.check(log, head).await {
        Ok(upstream) => Ok(opening.begin(log, upstream)),
        // Boxed, since few requests come this way.
        Err(head) => Box::pin(opening.go_elsewhere(log, head)).await,
    }
}

#[derive(Default)]
struct Opening {
    as_stream: bool,
    /// Every backend that has had its turn. The last has the request.
    tried: Vec<Arc<Backend>>,
    /// The first backend that the request left, and why.
    left: Option<(Arc<Backend>, Fault)>,
    /// For the client, if no backend does better: a canary's refusal, or else the first 5xx.
    best_failure: Option<Box<Upstream>>,
    /// The request that is open has frozen, so the next has to show that it does better.
    is_frozen: bool,
    /// A backend has taken the request and failed it, so there is something to tell the client.
    is_broken: bool,
}

/// A response that has come, or one that isn't waited for yet.
enum Opened {
    Sent(Box<Sending>),
    Answering(Box<Upstream>),
}

impl Opening {
    /// Sends the request to the first backend where it keeps its meaning.
    async fn send_first(&mut self, log: &mut AnswerLog) -> Option<Sending> {
        let exchange = Arc::clone(&log.exchange);
        let (fleet, plan) = (&exchange.generation.fleet, &exchange.plan);
        let is_observed = exchange.plan.mode == Mode::Observe;
        let conversation = exchange.request.info.conversation;
        if is_observed || exchange.pinned_to().is_some() {
            let backend = exchange
                .pinned_to()
                .cloned()
                .or_else(|| fleet.for_observing(plan, conversation))?;
            log.meant_for(&backend);
            let restated =
                if is_observed { None } else { self.request_for(&exchange, &backend).await.ok() };
            self.tried = vec![Arc::clone(&backend)];
            let request = restated.unwrap_or_else(|| exchange.as_it_came());
            return Some(Sending::new(&exchange, &backend, request, FROZEN_AFTER));
        }
        if !fleet.is_ready() {
            let admitted = fleet.least_busy().reaches(|state| state != State::Probing);
            let _ = tokio::time::timeout(ADMISSION_WAIT, admitted).await;
        }
        let candidates =
            fleet.for_request(plan, matches!(exchange.placement, Placement::Canary), conversation);
        let first = candidates.first()?;
        let meant_for = fleet.meant_for(first, plan);
        log.meant_for(meant_for);
        // A fallback is first only while no serving backend is up and admitted.
        let stands_in = meant_for.id != first.id && !log.is_rescued();
        self.left = stands_in.then(|| (Arc::clone(meant_for), Fault::Unreachable));
        for backend in candidates {
            // A request that is opened again may have been failed already.
            if !log.may_try(&backend, Fault::Cut) {
                continue;
            }
            match self.request_for(&exchange, &backend).await {
                Ok(request) => {
                    return Some(Sending::new(&exchange, &backend, request, FROZEN_AFTER));
                }
                Err(_) => log.missed("cannot_move"),
            }
        }
        None
    }

    async fn request_for(
        &mut self,
        exchange: &Arc<Exchange>,
        backend: &Arc<Backend>,
    ) -> Result<Outgoing, Miss> {
        self.tried.push(Arc::clone(backend));
        let overrides = Overrides { as_stream: self.as_stream, ..Overrides::default() };
        exchange.outgoing(backend, overrides).await.map_err(|_| Miss::CannotMove)
    }

    /// Gives the head back if it is not that of an answer.
    async fn check(&self, log: &AnswerLog, head: Head) -> Result<Upstream, Head> {
        let mut upstream = match head {
            Head::Arrived(upstream) if upstream.status_fault().is_none() => upstream,
            head => return Err(head),
        };
        // Its sink depends on the kind of response, so one that should have streamed is read here.
        let info = &log.exchange.request.info;
        let is_odd = info.stream && info.medium != Medium::Speech && !upstream.is_event_stream();
        if is_odd
            && source::may_edit(&log.exchange)
            && let Err(fault) = upstream.await_output().await
            && fault.is_final()
        {
            return Err(Head::Failed(fault));
        }
        Ok(*upstream)
    }

    async fn go_elsewhere(
        mut self,
        log: &mut AnswerLog,
        mut head: Head,
    ) -> Result<Upstream, Response> {
        loop {
            let Some(backend) = self.tried.last().cloned() else {
                return Err(self.give_up(log, Fault::Unreachable));
            };
            let (fault, mut frozen, failure) = match head {
                Head::Arrived(upstream) if upstream.is_rate_limit() => {
                    return self.overflow(log, upstream).await;
                }
                Head::Frozen(sending) => (Fault::Frozen, Some(sending), None),
                Head::Failed(fault) => (fault, None, None),
                Head::Arrived(upstream) => {
                    (upstream.status_fault().unwrap_or(Fault::Error), None, Some(upstream))
                }
            };
            log.fault(&backend, fault);
            if fault == Fault::Unreachable {
                log.waive_attempt();
            }
            let fleet = &log.exchange.generation.fleet;
            let is_translated =
                self.left.is_some() && backend.dialect() != fleet.written_for().dialect();
            let doubts_refusal = fleet.is_on_trial(&backend) || is_translated;
            let resumed = async {
                if let Some(sending) = &mut frozen {
                    sending.resumed().await;
                }
            };
            self.is_frozen = fault == Fault::Frozen;
            self.is_broken |= fault.cause() != Cause::Down;
            let (mut choice, tried) =
                (ChoiceState { doubts_refusal, ..ChoiceState::default() }, self.tried.len());
            let recovery =
                attempt::recover(log, &backend, fault, &mut choice, &mut self, resumed).await;
            if fault == Fault::Refused || self.best_failure.is_none() {
                self.best_failure = failure;
            }
            let next = match (recovery, frozen) {
                (Recovery::TakenOver(opened), _) => {
                    self.left.get_or_insert((backend, fault));
                    match opened {
                        Opened::Sent(sending) => sending.head().await,
                        Opened::Answering(upstream) => Head::Arrived(upstream),
                    }
                }
                (Recovery::GoOn, Some(sending)) => {
                    self.tried.truncate(tried);
                    sending.head().await
                }
                (Recovery::Fail(fault), _) => return Err(self.give_up(log, fault)),
                _ => return Err(self.give_up(log, fault)),
            };
            head = match self.check(log, next).await {
                Ok(upstream) => return Ok(self.begin(log, upstream)),
                Err(head) => head,
            };
        }
    }

    /// A 429 is tried once on another serving backend. If that does no better, the client gets the first.
    async fn overflow(
        mut self,
        log: &mut AnswerLog,
        refusal: Box<Upstream>,
    ) -> Result<Upstream, Response> {
        let (exchange, first) = (Arc::clone(&log.exchange), Arc::clone(refusal.backend()));
        let (fleet, info) = (&exchange.generation.fleet, &exchange.request.info);
        self.best_failure = Some(refusal);
        let may_move = exchange.plan.mode == Mode::Guard && !info.has_side_effects;
        let other = (self.candidates(&exchange, &first, false).into_iter())
            .find(|it| may_move && fleet.takes_overflow(it) && log.may_try(it, Fault::Busy));
        if let Some(other) = other
            && let Ok(request) = self.request_for(&exchange, &other).await
        {
            let head = Sending::new(&exchange, &other, request, FROZEN_AFTER).head().await;
            let checked = self.check(log, head).await;
            let result = if checked.is_ok() { "answered" } else { "refused" };
            exchange.metrics().rate_limit_retries.count([first.name(), result]);
            if let Ok(upstream) = checked {
                if fleet.is_on_trial(&first) {
                    self.left = Some((first, Fault::Refused));
                } else if self.left.is_none() {
                    log.meant_for(&other);
                }
                return Ok(self.begin(log, upstream));
            }
        }
        Err(self.give_up(log, Fault::Refused))
    }

    fn begin(self, log: &mut AnswerLog, upstream: Upstream) -> Upstream {
        if let Some((canary, Fault::Refused)) = &self.left {
            log.backend_failed(canary, Cause::Error);
        }
        let backend = upstream.backend();
        if let Some((from, fault)) = self.left.as_ref().filter(|(from, _)| from.id != backend.id) {
            log.took_over(from, backend, fault.cause(), "restart", None);
        }
        log.began_on(backend);
        upstream
    }

    /// `fault` is the last. The client is told of the first, unless the last is the proxy's own.
    fn give_up(mut self, log: &mut AnswerLog, fault: Fault) -> Response {
        let failure = self.best_failure.take().filter(|_| !fault.is_ours());
        let refusal = failure.as_ref().filter(|it| it.status_fault() == Some(Fault::Refused));

        if let Some(refusal) = refusal {
            log.began_on(refusal.backend());
        }
        log.outcome = if refusal.is_some() { Outcome::Refused } else { Outcome::Failed };
        log.conclude(None);
        let first = self.left.filter(|_| !fault.is_ours()).map_or(fault, |(_, first)| first);
        let mut response = match failure.map(|upstream| upstream.into_response()) {
            Some((response, lease)) => passthrough::relay(response, lease),
            None => first.to_api_error().into_response(),
        };
        log.mark(response.headers_mut());
        response
    }
}

impl Attempt for Opening {
    type Answer = Opened;

    /// However unfit, the last backend that can serve still gets the requests that arrive.
    fn candidates(&self, exchange: &Exchange, current: &Backend, _: bool) -> Vec<Arc<Backend>> {
        let is_canarys = matches!(exchange.placement, Placement::Canary);
        let ranked = exchange.generation.fleet.for_request(
            &exchange.plan,
            is_canarys,
            exchange.request.info.conversation,
        );
        // A frozen request may wait for long enough that a backend that it left is back. It may
        // also be answered yet, which is better than an ejected backend's answer.
        let has_turn = |backend: &Arc<Backend>| match self.is_frozen {
            true => backend.id != current.id && backend.state() != State::Ejected,
            false => self.tried.iter().all(|it| it.id != backend.id),
        };
        ranked.filter(|backend| exchange.pinned_to().is_none() && has_turn(backend)).collect()
    }

    fn timeout(&self, _: bool) -> Option<Duration> {
        None
    }

    async fn request(
        &mut self,
        log: &mut AnswerLog,
        backend: &Arc<Backend>,
        _: bool,
    ) -> Result<Outgoing, Miss> {
        self.request_for(&log.exchange, backend).await
    }

    async fn accept(&mut self, _: &mut AnswerLog, sending: Sending) -> Result<Opened, Miss> {
        // One that is down may be frozen, and would then keep the request for ever.
        let is_long_shot = self.is_broken && sending.backend().down.is_set();
        if !(self.is_frozen || is_long_shot) {
            return Ok(Opened::Sent(Box::new(sending)));
        }
        let mut upstream = attempt::success(sending).await?;
        upstream.await_output().await.map_err(Miss::Fault)?;
        Ok(Opened::Answering(Box::new(upstream)))
    }
}
