//! Speech, which may run on far past what its text can explain.
//!
//! A file is measured whole, and a stream up to its first bytes: until then another backend can
//! start over. Audio can't be joined, so after that an overrun can only be ended.

mod bound;
mod feed;
mod gauge;
mod take;

use std::sync::Arc;

use http::header::CONTENT_LENGTH;
use http_body::Frame;
use http_body_util::StreamBody;

pub use bound::longest_speech;
pub use gauge::{Gauge, State};

use crate::body::{self, Response};
use crate::exchange::Exchange;
use crate::failover::ledger::{Ledger, Outcome};
use crate::failover::mark;
use crate::failover::whole::{self, Draft, Fate};
use take::Take;

pub async fn answer(exchange: Arc<Exchange>) -> Response {
    let (mut ledger, opened) = match super::open(exchange).await {
        Ok(found) => found,
        Err(response) => return response,
    };
    let first = Take::new(&ledger.exchange, opened, false, 0);
    let (take, fate) = if super::only_observes(&ledger.exchange) {
        (first, Fate::Deliver)
    } else {
        whole::choose(&mut ledger, first, false).await
    };
    let rescued = ledger.rescued();
    let mut response = match fate {
        Fate::Fail(cause) if !take.reports_failure() => {
            ledger.conclude(Outcome::Failed, None);
            return cause.to_api_error().into_response();
        }
        _ => relay(ledger, take),
    };
    mark(&mut response, rescued);
    response
}

fn relay(mut ledger: Ledger, mut take: Take) -> Response {
    let (mut head, start) = take.opening();
    if take.may_be_cut() {
        head.headers.remove(CONTENT_LENGTH);
    }
    if take.end() == Some(Ok(())) {
        ledger.conclude(take.outcome().unwrap_or(Outcome::Complete), None);
        return Response::from_parts(head, body::full(start));
    }
    // Runs only while hyper polls it: a slow client slows the backend, and one that leaves drops it.
    let frames = async_stream::stream! {
        let mut piece = start;
        loop {
            // Clients hang up once they have the last byte or the last event.
            if let Some(outcome) = take.outcome() {
                ledger.conclude(outcome, None);
            }
            if !piece.is_empty() {
                yield Ok(Frame::data(piece));
            }
            match take.end() {
                None => piece = take.next(&mut ledger).await,
                Some(Ok(())) => break,
                // Audio has no way to say so, and a clean end would pass for the whole.
                Some(Err(cause)) => break yield Err(cause.name()),
            }
        }
    };
    Response::from_parts(head, body::boxed(StreamBody::new(frames)))
}
