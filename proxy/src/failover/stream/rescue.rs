//! Tries backends in turn until one yields text that goes on from what the client has.

use std::sync::Arc;

use plumbline_guard::Level;
use tokio::time::Instant;

use super::continuation::{Continuation, Unfit};
use super::cut::{Cut, Means};
use super::leg::{Fault, Leg, Trouble};
use super::transcript::Transcript;
use crate::backend::Backend;
use crate::failover::ledger::Ledger;
use crate::failover::lookout::first_chars;
use crate::failover::open::{self, Unanswered};
use crate::failover::{Cause, PATIENCE_WITH_A_WAY_BACK, PATIENCE_WITHOUT, Remedy};

pub enum Rescue {
    /// This leg has new text ready. The name says how it was asked.
    TakenOver(Box<Leg>, &'static str),
    /// The client already has `max_tokens`.
    NoTokensLeft,
    Failed,
}

/// What follows a try that didn't settle the matter.
#[derive(Clone, Copy)]
enum Miss {
    SameBackend(Means),
    NextBackend,
}

/// `ahead` is the start of the text that the current leg holds.
pub async fn attempt(
    ledger: &mut Ledger,
    from: &Backend,
    trouble: Trouble,
    remedy: Remedy,
    transcript: &Transcript,
    ahead: &str,
) -> Rescue {
    let _timer = ledger.exchange.shared.metrics.of_process().rescue_delay.start_timer();
    let patience = match trouble.fault {
        Fault::Loop(found) if found.level == Level::Suspect => PATIENCE_WITH_A_WAY_BACK,
        _ => PATIENCE_WITHOUT,
    };
    let candidates = ledger.candidates(from, remedy);
    if candidates.is_empty() {
        ledger.missed("no_backend");
    }
    for backend in candidates {
        let mut cut = Cut { choice: trouble.choice, transcript, ahead, means: Means::WholeWords };
        loop {
            let trying = try_on(ledger, from, &backend, trouble.fault, remedy, cut);
            match tokio::time::timeout(patience, trying).await {
                Ok(Ok(rescue)) => return rescue,
                Ok(Err(Miss::SameBackend(means))) => cut.means = means,
                Ok(Err(Miss::NextBackend)) => break,
                Err(_) => {
                    ledger.missed("timeout");
                    break;
                }
            }
        }
    }
    Rescue::Failed
}

async fn try_on(
    ledger: &mut Ledger,
    from: &Backend,
    backend: &Arc<Backend>,
    fault: Fault,
    remedy: Remedy,
    cut: Cut<'_>,
) -> Result<Rescue, Miss> {
    let exchange = Arc::clone(&ledger.exchange);
    let Continuation { request, method, seam, second_best } =
        match Continuation::plan(&exchange, backend, remedy, cut).await {
            Ok(continuation) => continuation,
            Err(Unfit::NoTokensLeft) => return Ok(Rescue::NoTokensLeft),
            Err(Unfit::CannotMove) => {
                ledger.missed("cannot_move");
                return Err(Miss::NextBackend);
            }
        };
    if !ledger.pay(from, fault.cause()).await {
        return Ok(Rescue::Failed);
    }
    let timeout = exchange.plan.guard.first_token_timeout;
    let opened = open::send_rescue(ledger, backend, request, timeout).await;
    let again = second_best.map_or(Miss::NextBackend, Miss::SameBackend);
    let opened = opened.map_err(|why| match why {
        // A template may refuse an open message, and still answer the request itself.
        Unanswered::Rejected => again,
        Unanswered::Unavailable => Miss::NextBackend,
    })?;

    let part =
        ledger.begin_part(backend, remedy, (&cut.transcript.reasoning, &cut.transcript.content));

    let mut leg = Leg::first(&exchange, opened).joined_by(seam, part);
    let (channel, text) = cut.transcript.last_passage();
    let before_loop = match fault {
        Fault::Loop(found) if found.channel == channel => first_chars(text, found.onset),
        _ => text,
    };
    leg.lookout.recall(cut.choice, channel, before_loop);

    let (reason, result) = match audition(ledger, &mut leg, fault.cause()).await {
        None => return Ok(Rescue::TakenOver(Box::new(leg), method)),
        // After a cut, text that repeats is better than none. It is dealt with once it has the answer.
        Some(Fault::Loop(_) | Fault::EndedAsLoop) if fault.cause() != Cause::Loop => {
            return Ok(Rescue::TakenOver(Box::new(leg), method));
        }
        Some(Fault::Loop(_) | Fault::EndedAsLoop) => ("repeats", Ok(Rescue::Failed)),
        Some(_) if leg.diverged() => ("diverged", Err(again)),
        Some(_) => ("backend_failed", Err(Miss::NextBackend)),
    };
    ledger.missed(reason);
    ledger.discarded(backend, leg.discarded_tokens());
    result
}

/// Reads a leg until it has text for the client, or shows a fault first.
///
/// After a loop, text that repeats doesn't count however long it has waited, or a slow backend
/// would win the answer by repeating.
async fn audition(ledger: &mut Ledger, leg: &mut Leg, cause: Cause) -> Option<Fault> {
    let start = Instant::now();
    loop {
        let now = Instant::now();
        if let Some(trouble) = leg.trouble() {
            return Some(trouble.fault);
        }
        if leg.offers_text(if cause == Cause::Loop { start } else { now }) {
            return None;
        }
        if !leg.read(ledger, now) {
            leg.wait(ledger, now).await;
        }
    }
}
