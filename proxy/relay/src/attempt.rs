//! The one loop over other backends. Each sink says how to ask, and which response will do.

use std::sync::Arc;
use std::time::Duration;

use plumbline_config::{Mode, OnBroken};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::State;
use plumbline_guard::Channel;
use plumbline_protocol::defect::DefectKind;
use plumbline_request::exchange::{Exchange, Outgoing};
use plumbline_request::fault::Fault;
use plumbline_request::observer::Outcome;
use plumbline_request::upstream::{FROZEN_AFTER, Head, Sending, Upstream};

use crate::decide::{Action, Situation, decide};
use crate::log::AnswerLog;

/// How long a rescue may keep an answer waiting that could as well go on where it is.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a rescue's backend may take when there is nothing to go back to.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(600);

/// A long file may be suspected again and again, and each time costs a prefill.
const MAX_EARLY_ASKS: usize = 3;

/// One sink's way of having another backend take over.
pub trait Attempt: Send {
    type Answer: Send;

    /// Where it may go from `current`, best first. That is among them only if it `may_stay`.
    fn candidates(
        &self,
        exchange: &Exchange,
        current: &Backend,
        may_stay: bool,
    ) -> Vec<Arc<Backend>> {
        candidates(exchange, current, may_stay)
    }

    /// For each backend, from its request until it is accepted.
    fn timeout(&self, steers: bool) -> Option<Duration>;

    fn request(
        &mut self,
        log: &mut AnswerLog,
        backend: &Arc<Backend>,
        steers: bool,
    ) -> impl Future<Output = Result<Outgoing, Miss>> + Send;

    /// Reads as much of the response as shows that it can take over.
    fn accept(
        &mut self,
        log: &mut AnswerLog,
        sending: Sending,
    ) -> impl Future<Output = Result<Self::Answer, Miss>> + Send;

    /// Whether the backend that missed is to be asked once more, in other words.
    fn rephrase(&mut self, _miss: Miss) -> bool {
        false
    }
}

fn candidates(exchange: &Exchange, current: &Backend, may_stay: bool) -> Vec<Arc<Backend>> {
    let mut backends = match exchange.pinned_to() {
        Some(backend) => vec![Arc::clone(backend)],
        None => exchange.generation.fleet.for_rescue(&exchange.plan),
    };
    backends.retain(|it| if it.id == current.id { may_stay } else { it.state() != State::Ejected });
    // The current one may be at fault.
    backends.sort_by_key(|it| (it.down.is_set(), it.id == current.id));
    backends
}

/// Whether an answer of `current` with this kind of defect could be replaced just now.
pub fn has_second_answer(log: &AnswerLog, current: &Backend, kind: DefectKind) -> bool {
    let exchange = &log.exchange;
    let can_answer = |it: &Arc<Backend>| !it.down.is_set() && !log.is_systematic(it, kind);
    kind.handling(&exchange.plan.guard.checks) == OnBroken::Retry
        && !exchange.request.info.has_side_effects
        && (log.can_afford_attempt() || exchange.generation.fleet.is_on_trial(current))
        && candidates(exchange, current, exchange.is_sampled(current)).iter().any(can_answer)
}

/// Why a backend did not take over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    /// The request would lose its meaning there.
    CannotMove,
    /// The client already has `max_tokens`.
    NoTokensLeft,
    /// There is no room for a second answer beside the first.
    NoMemory,
    /// It objects to what the request says, and may take it in other words.
    Rejected,
    /// Its text can't follow what the client has, or its stream can't be made into a whole answer.
    Diverged,
    /// It loops too, so the model is at fault and no other backend is asked.
    Repeats,
    /// Its answer is broken too.
    Broken,
    /// The first response has finished, brought news, or waited for as long as it may.
    NotNeeded,
    TimedOut,
    Fault(Fault),
}

/// What has been done about one choice's loops, and what can be.
#[derive(Clone, Copy, Default)]
pub struct ChoiceState {
    /// It moves once for a loop.
    pub has_moved_for_loop: bool,
    /// The last stretch of repetition that another backend was asked about, and how many were.
    pub asked_about: Option<usize>,
    pub times_asked: usize,
    /// That backend repeated too.
    pub has_second_repeated: bool,
    pub cannot_steer: bool,
    pub is_whole: bool,
    pub is_rigid: bool,
    pub is_json: bool,
    /// The client has some of what is broken, or a second answer has been asked for.
    pub keeps_broken: bool,
    /// The response that is at fault is still being written.
    pub is_running: bool,
    pub doubts_refusal: bool,
}

pub enum Recovery<T> {
    TakenOver(T),
    /// Keep to the response as it is.
    GoOn,
    End,
    /// The response broke just where the answer had to end.
    OutOfTokens,
    /// With the fault to report.
    Fail(Fault),
}

impl<T> Recovery<T> {
    pub fn map<U>(self, take_over: impl FnOnce(T) -> U) -> Recovery<U> {
        match self {
            Self::TakenOver(answer) => Recovery::TakenOver(take_over(answer)),
            Self::GoOn => Recovery::GoOn,
            Self::End => Recovery::End,
            Self::OutOfTokens => Recovery::OutOfTokens,
            Self::Fail(fault) => Recovery::Fail(fault),
        }
    }
}

/// Deals with a fault of `current`, and leaves in the log how the answer then stands.
///
/// A frozen response stays open meanwhile, and is kept to if `resumed` completes first.
pub async fn recover<A: Attempt>(
    log: &mut AnswerLog,
    current: &Backend,
    fault: Fault,
    choice: &mut ChoiceState,
    attempt: &mut A,
    resumed: impl Future<Output = ()>,
) -> Recovery<A::Answer> {
    let mut situation = situation(&log.exchange, choice, fault);
    match log.exchange.plan.mode {
        Mode::Guard => log.note_decision(fault, decide(fault, &situation)),
        _ => observe(log, current, fault),
    }
    let (mut resumed, earlier) = (std::pin::pin!(resumed), log.unpaid_attempts());
    loop {
        let steers = match decide(fault, &situation) {
            Action::Move => false,
            Action::Steer => true,
            action => {
                log.pay_for_attempts(earlier);
                return conclude(log, fault, action);
            }
        };
        choice.cannot_steer |= steers;
        choice.keeps_broken |= matches!(fault, Fault::Broken(_));
        // Another draw may go better, but it must not queue behind the first.
        let may_draw_again = match fault {
            Fault::Broken(_) => !choice.is_running,
            Fault::Loop(alarm) => {
                alarm.is_proven() && alarm.channel == Channel::ToolArguments && !choice.is_rigid
            }
            _ => false,
        };
        let may_stay = steers || (may_draw_again && log.exchange.is_sampled(current));
        *(if steers { &mut situation.can_steer } else { &mut situation.can_move }) = false;
        let tried = tokio::select! {
            biased;
            () = &mut resumed, if fault == Fault::Frozen => return Recovery::GoOn,
            tried = try_each(log, current, fault, (steers, may_stay), attempt) => tried,
        };
        if let Fault::Loop(alarm) = fault {
            (choice.asked_about, choice.times_asked) =
                (Some(alarm.stretch), choice.times_asked + 1);
            choice.has_second_repeated = matches!(tried, Err(Some(Miss::Repeats)));
        }
        match tried {
            Ok(answer) => {
                choice.has_moved_for_loop |= matches!(fault, Fault::Loop(_) | Fault::EndedAsLoop);
                if fault == Fault::Frozen {
                    log.backend_failed(current, fault.cause());
                }
                return Recovery::TakenOver(answer);
            }
            Err(Some(Miss::NoTokensLeft)) if fault.is_final() || fault == Fault::Frozen => {
                return Recovery::OutOfTokens;
            }
            Err(Some(Miss::Fault(Fault::Shutdown))) => {
                return conclude(log, Fault::Shutdown, Action::Fail);
            }
            Err(Some(Miss::Fault(own))) if own.is_ours() && fault.is_final() => {
                return conclude(log, own, Action::Fail);
            }
            Err(_) => {}
        }
    }
}

/// The same for a response that nothing can take over from any more.
pub fn without_rescue(log: &mut AnswerLog, fault: Fault) -> Recovery<()> {
    let usual = situation(&log.exchange, &ChoiceState::default(), fault);
    let action = decide(fault, &Situation { can_move: false, can_steer: false, ..usual });
    if log.exchange.plan.mode == Mode::Guard {
        log.note_decision(fault, action);
    }
    conclude(log, fault, action)
}

/// Notes what `mode = "guard"` would do about a fault that is only watched.
pub fn observe(log: &mut AnswerLog, current: &Backend, fault: Fault) {
    let (exchange, info) = (&log.exchange, &log.exchange.request.info);
    let may_draw_again = matches!(fault, Fault::Broken(_)) && exchange.is_sampled(current);
    let others = candidates(exchange, current, may_draw_again);
    let is_rigid = info.stream && info.constrained;
    let choice = ChoiceState { is_whole: !info.stream, is_rigid, ..ChoiceState::default() };
    let in_guard = Situation {
        on_loop: exchange.plan.on_loop_in_guard,
        can_move: others.iter().any(|it| !it.down.is_set()),
        can_steer: exchange.plan.guard.nudge && exchange.can_be_nudged(),
        ..situation(exchange, &choice, fault)
    };
    let action = if info.is_watched_only { Action::GoOn } else { decide(fault, &in_guard) };
    log.note_decision(fault, action);
}

fn situation(exchange: &Exchange, choice: &ChoiceState, fault: Fault) -> Situation {
    let (info, guard) = (&exchange.request.info, &exchange.plan.guard);
    let retries = exchange.plan.mode == Mode::Guard;
    let has_asked =
        matches!(fault, Fault::Loop(alarm) if choice.asked_about == Some(alarm.stretch));
    let may_ask = !choice.has_moved_for_loop;
    Situation {
        medium: info.medium,
        on_loop: guard.on_loop,
        can_move: retries,
        can_steer: retries && guard.nudge && exchange.can_be_nudged() && !choice.cannot_steer,
        has_side_effects: info.has_side_effects,
        is_whole: choice.is_whole,
        may_ask_early: may_ask && !has_asked && choice.times_asked < MAX_EARLY_ASKS,
        may_ask_on_proof: may_ask && !(has_asked && choice.has_second_repeated),
        is_rigid: choice.is_rigid,
        is_json: choice.is_json,
        may_retry_broken: !choice.keeps_broken && info.choices == 1,
        doubts_refusal: choice.doubts_refusal,
    }
}

fn conclude<T>(log: &mut AnswerLog, fault: Fault, action: Action) -> Recovery<T> {
    let (outcome, recovery) = match (action, fault) {
        (Action::Fail, _) => (Outcome::Failed, Recovery::Fail(fault)),
        (Action::End, _) => (Outcome::Ended, Recovery::End),
        (_, Fault::Refused) => (Outcome::Refused, Recovery::GoOn),
        (_, Fault::Aborted) => (Outcome::Failed, Recovery::GoOn),
        (_, Fault::Loop(alarm)) => {
            log.kept_to(alarm);
            return Recovery::GoOn;
        }
        (_, Fault::Broken(_)) => {
            log.is_flawed = true;
            return Recovery::GoOn;
        }
        _ => return Recovery::GoOn,
    };
    if log.outcome != Outcome::Failed {
        log.outcome = outcome;
    }
    recovery
}

/// The error is the miss that stopped the search, if one did.
async fn try_each<A: Attempt>(
    log: &mut AnswerLog,
    current: &Backend,
    fault: Fault,
    (steers, may_stay): (bool, bool),
    attempt: &mut A,
) -> Result<A::Answer, Option<Miss>> {
    let exchange = Arc::clone(&log.exchange);
    // While the first response can go on, a backend that is down isn't worth a wait.
    let has_way_back = !fault.is_final() && fault != Fault::Aborted;
    let mut candidates = attempt.candidates(&exchange, current, may_stay);
    candidates.retain(|it| log.may_try(it, fault) && !(has_way_back && it.down.is_set()));
    if candidates.is_empty() {
        // That fault comes again for as long as it lasts.
        if fault != Fault::Frozen {
            log.missed("no_backend");
        }
        return Err(None);
    }
    let _timer = exchange.metrics().of_process().rescue_delay.start_timer();
    for (place, backend) in candidates.iter().enumerate() {
        let is_last_hope = !has_way_back && place + 1 == candidates.len();
        let frozen_after = if is_last_hope { SHORT_TIMEOUT } else { FROZEN_AFTER };
        loop {
            let timeout = attempt.timeout(steers);
            let trying = async {
                let request = attempt.request(log, backend, steers).await.map_err(Some)?;
                if !log.begin_attempt(current, fault).await {
                    return Err(None);
                }
                let sending = Sending::new(&exchange, backend, request, frozen_after);
                attempt.accept(log, sending).await.map_err(Some)
            };
            let tried = match timeout {
                Some(timeout) => {
                    tokio::time::timeout(timeout, trying).await.unwrap_or(Err(Some(Miss::TimedOut)))
                }
                None => trying.await,
            };
            if fault == Fault::Frozen && tried.is_err() {
                log.note_offered(backend);
            }
            let miss = match tried {
                Err(Some(miss)) => miss,
                done => return done,
            };
            record_miss(log, backend, miss);
            let asks_again = attempt.rephrase(miss);
            if matches!(
                miss,
                Miss::NoTokensLeft
                    | Miss::NoMemory
                    | Miss::Repeats
                    | Miss::Broken
                    | Miss::NotNeeded
                    | Miss::Fault(Fault::Shutdown | Fault::Exhausted(_))
            ) {
                return Err(Some(miss));
            }
            if !asks_again {
                break;
            }
        }
    }
    Err(None)
}

fn record_miss(log: &mut AnswerLog, backend: &Backend, miss: Miss) {
    let reason = match miss {
        Miss::NoTokensLeft | Miss::Fault(Fault::Shutdown) => return,
        Miss::CannotMove => "cannot_move",
        Miss::NoMemory => "buffered_size",
        Miss::Rejected | Miss::Fault(Fault::Refused) => "refused",
        Miss::Diverged => "diverged",
        Miss::Repeats => "repeats",
        Miss::Broken => "broken_too",
        Miss::NotNeeded => "not_needed",
        Miss::TimedOut => "timeout",
        Miss::Fault(Fault::Busy) => "backend_failed",
        Miss::Fault(Fault::Exhausted(_)) => {
            log.waive_attempt();
            "exhausted"
        }
        Miss::Fault(fault) => {
            if fault == Fault::Unreachable {
                log.waive_attempt();
            }
            log.backend_failed(backend, fault.cause());
            "backend_failed"
        }
    };
    log.missed(reason);
}

/// The head of a rescue's response, which only a success is good for.
pub async fn success(sending: Sending) -> Result<Upstream, Miss> {
    let upstream = match sending.head().await {
        Head::Arrived(upstream) => *upstream,
        Head::Failed(fault) => return Err(Miss::Fault(fault)),
        Head::Frozen(_) => return Err(Miss::Fault(Fault::Frozen)),
    };
    match upstream.status_fault() {
        None => Ok(upstream),
        Some(Fault::Refused) if matches!(upstream.head.status.as_u16(), 400 | 422) => {
            Err(Miss::Rejected)
        }
        Some(fault) => Err(Miss::Fault(fault)),
    }
}
