//! Reads a guarded request's body into memory, within limits: a rescue has to send it again.

mod depth;

use bytes::Bytes;
use http::{Request, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout_at;

use super::{Arrival, Stage};
use crate::body::{ApiError, Response};
use crate::listener::{Budget, Limit};
use crate::shared::Shared;
pub use depth::Depth;

#[derive(Clone)]
pub struct Limits;

impl Stage<Arrival<Incoming>> for Limits {
    type Out = Arrival<Bytes>;

    async fn run(&self, arrival: Arrival<Incoming>) -> Result<Self::Out, Response> {
        let Arrival { shared, request, at } = arrival;
        let (head, body) = request.into_parts();
        let reading = timeout_at(at + shared.config.limits.body_timeout, read(&shared, body));
        let read = reading.await.unwrap_or(Err(Unread::Past(Limit::BodyTimeout)));
        match read {
            Ok(bytes) => Ok(Arrival { shared, request: Request::from_parts(head, bytes), at }),
            Err(Unread::Past(limit)) => Err(limit.refuse(&shared)),
            Err(Unread::Broken(error)) => {
                let message = format!("cannot read the request body: {error}");
                Err(ApiError::new(StatusCode::BAD_REQUEST, "unreadable_body", message)
                    .into_response())
            }
        }
    }
}

enum Unread {
    Past(Limit),
    Broken(hyper::Error),
}

fn within(limit: Limit, is_within: bool) -> Result<(), Unread> {
    is_within.then_some(()).ok_or(Unread::Past(limit))
}

async fn read(shared: &Shared, mut body: Incoming) -> Result<Bytes, Unread> {
    let limits = &shared.config.limits;
    let (mut charge, mut depth) = (shared.buffered.charge(), Depth::new(limits.json_depth));
    let (promised, largest) = (body.size_hint().lower(), Budget::largest_body(limits));
    within(Limit::BodySize, promised <= largest)?;
    within(Limit::BufferedSize, shared.buffered.has_room(promised, limits.buffered_size))?;

    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let Ok(piece) = frame.map_err(Unread::Broken)?.into_data() else { continue };
        within(Limit::BodySize, (bytes.len() + piece.len()) as u64 <= largest)?;
        within(Limit::BufferedSize, charge.grow(piece.len() as u64, limits.buffered_size))?;
        within(Limit::JsonDepth, depth.admits(&piece))?;
        if bytes.is_empty() && body.is_end_stream() {
            return Ok(charge.attach(piece));
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(charge.attach(bytes.into_boxed_slice().into()))
}
