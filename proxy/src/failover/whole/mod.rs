//! An answer that isn't streamed. The client has seen none of it, so a rescue starts over.

mod reading;
mod text;

use std::sync::Arc;
use std::time::Duration;

use plumbline_config::OnLoop;
use plumbline_guard::Level;

use super::ledger::Ledger;
use super::open::{self, Opened};
use super::{Cause, PATIENCE_WITH_A_WAY_BACK, PATIENCE_WITHOUT, Remedy};
use crate::backend::{Backend, Lease};
use crate::body::Response;
use crate::exchange::Exchange;
use text::Text;

/// Above 128,000 tokens with 20 logprobs each.
pub const MAX_RESPONSE_BYTES: usize = 256 << 20;
/// A second answer may take this many times as long as the first, on top of the usual patience.
const SLOWER_FALLBACK: u32 = 4;

/// One backend's try at a whole answer, as far as it has been read.
pub trait Draft: Sized + Send + Sync {
    /// `assembles` says that a stream was asked for in its place. `part` is its number in the ledger.
    fn new(exchange: &Arc<Exchange>, opened: Opened, assembles: bool, part: usize) -> Self;

    fn lease(&self) -> &Lease;

    /// Reads on to the end, or until an alarm reaches `stop_at`.
    fn read(
        &mut self,
        ledger: &mut Ledger,
        stop_at: Option<Level>,
    ) -> impl Future<Output = Verdict> + Send;

    fn is_complete(&self) -> bool;

    /// Since its request was sent.
    fn elapsed(&self) -> Duration;

    fn id(&self) -> Option<String>;

    fn discard(self, ledger: &Ledger);
}

pub enum Verdict {
    Sound,
    /// The backend put a 4xx into the stream that we had asked for.
    Refused,
    Loops(Level),
    Broken(Cause),
}

/// What is to become of the draft that was chosen.
pub enum Fate {
    Deliver,
    Fail(Cause),
    /// It is certain to loop.
    End,
}

pub async fn answer(ledger: &mut Ledger, opened: Opened, assembles: bool) -> Response {
    let first = Text::new(&ledger.exchange, opened, assembles, 0);
    match choose(ledger, first, assembles).await {
        (draft, Fate::Deliver) => draft.deliver(ledger),
        (draft, Fate::Fail(cause)) => draft.fail(ledger, cause),
        (draft, Fate::End) => draft.end(ledger).await,
    }
}

/// Reads a draft, and gets others in its place for as long as they are needed and may be had.
pub async fn choose<D: Draft>(ledger: &mut Ledger, mut draft: D, assembles: bool) -> (D, Fate) {
    let exchange = Arc::clone(&ledger.exchange);
    let guard = &exchange.plan.guard;
    let mut may_move = guard.on_loop == OnLoop::Failover;
    loop {
        let stop_at = match guard.on_loop {
            _ if may_move => Some(Level::Suspect),
            OnLoop::Failover | OnLoop::Stop => Some(Level::Certain),
            OnLoop::Observe | OnLoop::Off => None,
        };
        let second = match draft.read(ledger, stop_at).await {
            Verdict::Sound | Verdict::Refused => return (draft, Fate::Deliver),
            Verdict::Broken(cause) => {
                let Some(next) = restart(ledger, &draft, cause, assembles).await else {
                    return (draft, Fate::Fail(cause));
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
                let may_nudge =
                    guard.on_loop == OnLoop::Failover && guard.nudge && exchange.can_be_nudged();
                let nudged = if may_nudge {
                    redo(ledger, &draft, Remedy::Nudge, level, assembles).await
                } else {
                    None
                };
                let Some(nudged) = nudged else { return (draft, Fate::End) };
                nudged
            }
        };
        std::mem::replace(&mut draft, second).discard(ledger);
    }
}

/// Opens the request again elsewhere, after `broken` failed.
pub async fn restart<D: Draft>(
    ledger: &mut Ledger,
    broken: &D,
    cause: Cause,
    assembles: bool,
) -> Option<D> {
    let _timer = ledger.exchange.shared.metrics.of_process().rescue_delay.start_timer();
    for backend in ledger.candidates(broken.lease(), Remedy::Move) {
        if let Some(draft) = begin(ledger, broken, &backend, cause, Remedy::Move, assembles).await {
            ledger.took_over(broken.lease(), &backend, cause, "restart", None);
            return Some(draft);
        }
    }
    None
}

/// Gets a whole new answer in place of one that loops. `None` if there is no better one.
pub async fn redo<D: Draft>(
    ledger: &mut Ledger,
    first: &D,
    remedy: Remedy,
    level: Level,
    assembles: bool,
) -> Option<D> {
    let _timer = ledger.exchange.shared.metrics.of_process().rescue_delay.start_timer();
    let patience = match level {
        Level::Suspect if first.is_complete() => PATIENCE_WITH_A_WAY_BACK,
        _ => PATIENCE_WITHOUT,
    };
    let patience: Duration = patience + first.elapsed() * SLOWER_FALLBACK;
    let (method, stop_at) = match remedy {
        Remedy::Move => ("restart", Level::Suspect),
        Remedy::Nudge => ("nudge", Level::Certain),
    };
    for backend in ledger.candidates(first.lease(), remedy) {
        let attempt = async {
            let mut draft = begin(ledger, first, &backend, Cause::Loop, remedy, assembles).await?;
            Some((draft.read(ledger, Some(stop_at)).await, draft))
        };
        match tokio::time::timeout(patience, attempt).await {
            Ok(Some((Verdict::Sound, draft))) => {
                ledger.took_over(
                    first.lease(),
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

async fn begin<D: Draft>(
    ledger: &mut Ledger,
    from: &D,
    backend: &Arc<Backend>,
    cause: Cause,
    remedy: Remedy,
    assembles: bool,
) -> Option<D> {
    let opened = open::reopen(ledger, from.lease(), backend, cause, remedy, assembles).await?;
    let part = ledger.begin_part(backend, remedy, ("", ""));
    Some(D::new(&ledger.exchange, opened, assembles, part))
}
