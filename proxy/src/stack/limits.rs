//! Reads a guarded request's body into memory, within limits: a rescue has to send it again.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use plumbline_net::body::{ApiError, Response};
use plumbline_net::listener::Limit;
use plumbline_net::memory::MemoryBudget;
use plumbline_net::pacing::take_turn;
use plumbline_protocol::depth::Depth;
use tokio::time::timeout_at;

use super::{Arrival, Stage};

/// The room for a body is at most this many times what has arrived of it.
const GROWTH: u64 = 8;

#[derive(Clone)]
pub struct Limits;

impl Stage<Arrival<Incoming>> for Limits {
    type Out = Arrival<Bytes>;

    async fn run(&self, arrival: Arrival<Incoming>) -> Result<Self::Out, Response> {
        let Arrival { app, configured, request, api, marker, at, span } = arrival;
        let limits = configured.generation.config.limits;
        let (head, body) = request.into_parts();
        let reading =
            timeout_at(at + limits.body_timeout, read(&app.process.memory, &limits, body));
        let read = reading.await.unwrap_or(Err(Unread::Past(Limit::BodyTimeout)));
        match read {
            Ok(bytes) => Ok(Arrival {
                app,
                configured,
                request: Request::from_parts(head, bytes),
                api,
                marker,
                at,
                span,
            }),
            Err(Unread::Past(limit)) => {
                app.process.metrics.refusals.count([limit.name()]);
                Err(limit.response(&limits))
            }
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

async fn read(
    memory: &Arc<MemoryBudget>,
    limits: &plumbline_config::Limits,
    mut body: Incoming,
) -> Result<Bytes, Unread> {
    let (mut reservation, mut depth) = (memory.reserve(), Depth::new(limits.json_depth));
    let (promised, largest) = (body.size_hint().lower(), MemoryBudget::largest_body(limits));
    within(Limit::BodySize, promised <= largest)?;
    within(Limit::BufferedSize, memory.has_room(promised, limits.buffered_size))?;

    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let Ok(piece) = frame.map_err(Unread::Broken)?.into_data() else { continue };
        within(Limit::BodySize, (bytes.len() + piece.len()) as u64 <= largest)?;
        within(Limit::BufferedSize, reservation.grow(piece.len() as u64, limits.buffered_size))?;
        within(Limit::JsonDepth, depth.admits(&piece))?;
        // Room is made in few steps, but never on a promise alone.
        if bytes.capacity() - bytes.len() < piece.len() {
            let room = promised.min(GROWTH * (bytes.len() + piece.len()) as u64);
            bytes.reserve_exact((room as usize).saturating_sub(bytes.len()));
        }
        // Even a lone piece is copied: it shares a buffer with the head, and so with the client's
        // key, and a body may be kept for long.
        bytes.extend_from_slice(&piece);
        let length = piece.len();
        // hyper can reuse its buffer only once this is gone.
        drop(piece);
        take_turn(length).await;
    }
    // For parsing it and sending it on.
    take_turn(bytes.len()).await;
    Ok(reservation.attach(bytes.into_boxed_slice().into()))
}
