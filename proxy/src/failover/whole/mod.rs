//! An answer that isn't streamed. The client has seen none of it, so a rescue starts over.

mod draft;
mod reading;

use std::sync::Arc;
use std::time::Duration;

use plumbline_config::OnLoop;
use plumbline_guard::Level;

use super::ledger::Ledger;
use super::open::{self, Opened};
use super::{Cause, PATIENCE_WITH_A_WAY_BACK, PATIENCE_WITHOUT, Remedy};
use crate::backend::Backend;
use crate::body::Response;
use crate::dialect::Ways;

use draft::{Draft, Verdict};

/// Above 128,000 tokens with 20 logprobs each.
pub const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// A second answer may take this many times as long as the first, on top of the usual patience.
const SLOWER_FALLBACK: u32 = 4;

pub async fn answer(ledger: &mut Ledger, opened: Opened, assembles: bool) -> Response {
    let exchange = Arc::clone(&ledger.exchange);
    let guard = &exchange.plan.guard;
    let mut draft = Draft::new(&exchange, opened, assembles, 0);
    let mut may_move = guard.on_loop == OnLoop::Failover;
    loop {
        let stop_at = match guard.on_loop {
            _ if may_move => Some(Level::Suspect),
            OnLoop::Failover | OnLoop::Stop => Some(Level::Certain),
            OnLoop::Observe | OnLoop::Off => None,
        };
        let second = match draft.read(ledger, stop_at).await {
            Verdict::Sound | Verdict::Refused => return draft.deliver(ledger),
            Verdict::Broken(cause) => {
                let Some(next) = restart(ledger, &draft, cause, assembles).await else {
                    return draft.fail(ledger, cause);
                };
                next
            }
            Verdict::Loops(level) if std::mem::take(&mut may_move) => {
                match redo(ledger, &draft, Remedy::Move, level, assembles).await {
                    Some(better) => better,
                    None => continue,
                }
            }
            Verdict::Loops(level) => {
                let may_nudge = guard.on_loop == OnLoop::Failover && guard.nudge;
                let nudged = if may_nudge {
                    redo(ledger, &draft, Remedy::Nudge, level, assembles).await
                } else {
                    None
                };
                let Some(nudged) = nudged else { return draft.end(ledger).await };
                nudged
            }
        };
        std::mem::replace(&mut draft, second).discard(ledger);
    }
}

/// Opens the request again elsewhere, after `broken` failed.
async fn restart(
    ledger: &mut Ledger,
    broken: &Draft,
    cause: Cause,
    assembles: bool,
) -> Option<Draft> {
    for backend in ledger.candidates(&broken.lease, Remedy::Move) {
        if let Some(draft) = begin(ledger, broken, &backend, cause, Remedy::Move, assembles).await {
            ledger.took_over(&broken.lease, &backend, cause, "restart", None);
            return Some(draft);
        }
    }
    None
}

/// Gets a whole new answer in place of one that loops. `None` if there is no better one.
async fn redo(
    ledger: &mut Ledger,
    first: &Draft,
    remedy: Remedy,
    level: Level,
    assembles: bool,
) -> Option<Draft> {
    let patience = match level {
        Level::Suspect if first.is_complete() => PATIENCE_WITH_A_WAY_BACK,
        _ => PATIENCE_WITHOUT,
    };
    let patience: Duration = patience + first.elapsed() * SLOWER_FALLBACK;
    let (method, stop_at) = match remedy {
        Remedy::Move => ("restart", Level::Suspect),
        Remedy::Nudge => ("nudge", Level::Certain),
    };
    for backend in ledger.candidates(&first.lease, remedy) {
        let attempt = async {
            let mut draft = begin(ledger, first, &backend, Cause::Loop, remedy, assembles).await?;
            Some((draft.read(ledger, Some(stop_at)).await, draft))
        };
        match tokio::time::timeout(patience, attempt).await {
            Ok(Some((Verdict::Sound, draft))) => {
                ledger.took_over(
                    &first.lease,
                    &backend,
                    Cause::Loop,
                    method,
                    draft.id().as_deref(),
                );
                return Some(draft);
            }
            Ok(Some((Verdict::Loops(_), draft))) => {
                ledger.missed("repeats");
                draft.discard(ledger);
                return None;
            }
            Ok(Some((Verdict::Broken(_) | Verdict::Refused, draft))) => {
                ledger.missed("backend_failed");
                draft.discard(ledger);
            }
            Ok(None) => {}
            Err(_) => ledger.missed("timeout"),
        }
    }
    None
}

async fn begin(
    ledger: &mut Ledger,
    from: &Draft,
    backend: &Arc<Backend>,
    cause: Cause,
    remedy: Remedy,
    assembles: bool,
) -> Option<Draft> {
    let exchange = Arc::clone(&ledger.exchange);
    let request = exchange.request_for(backend).await.ok();
    let usable = request.and_then(|mut request| {
        (remedy == Remedy::Move || backend.dialect().nudge(&mut request)).then_some(request)
    });
    let Some(mut request) = usable else {
        ledger.missed("cannot_move");
        return None;
    };
    if assembles {
        open::ask_stream(&mut request);
    }
    if !ledger.pay(&from.lease, cause).await {
        return None;
    }
    let timeout = exchange.plan.guard.first_token_timeout.filter(|_| assembles);
    let opened = open::send_rescue(ledger, backend, &request, timeout).await?;
    Some(Draft::new(&exchange, opened, assembles, ledger.begin_part(backend, remedy, ("", ""))))
}
