//! Takes a relayed body into memory, if it fits.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use plumbline_config::Limits;
use plumbline_net::body::{self, Body};
use plumbline_net::listener::Limit;
use plumbline_net::memory::MemoryBudget;

use super::Failure;

pub enum Held {
    Whole(Bytes),
    /// It is over the size asked for, or has trailers, which only a stream carries.
    Streamed,
    NoRoom,
}

/// Reads up to `most` bytes. Whatever the outcome, `body` still gives all that the client sends.
pub async fn hold(
    memory: &Arc<MemoryBudget>,
    limits: &Limits,
    body: &mut Body,
    most: u64,
) -> Result<Held, Failure> {
    if let Body::Whole(bytes) = body {
        return Ok(Held::Whole(bytes.clone()));
    }
    let promised = body.size_hint().lower();
    if promised > most {
        return Ok(Held::Streamed);
    }
    if !memory.has_room(promised, limits.buffered_size) {
        return Ok(Held::NoRoom);
    }

    let (mut reservation, mut bytes) = (memory.reserve(), Vec::new());
    let reading = async {
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(Failure::Client)?;
            match frame.data_ref().filter(|piece| (bytes.len() + piece.len()) as u64 <= most) {
                Some(piece) if reservation.grow(piece.len() as u64, limits.buffered_size) => {
                    bytes.extend_from_slice(piece);
                }
                Some(_) => return Ok(Some((Held::NoRoom, frame))),
                None => return Ok(Some((Held::Streamed, frame))),
            }
        }
        Ok(None)
    };
    let stopped = (tokio::time::timeout(limits.body_timeout, reading).await)
        .unwrap_or(Err(Failure::Past(Limit::BodyTimeout)))?;
    let bytes = reservation.attach(bytes.into_boxed_slice().into());
    let Some((outcome, frame)) = stopped else {
        *body = body::full(bytes.clone());
        return Ok(Held::Whole(bytes));
    };
    let start = (!bytes.is_empty()).then(|| Frame::data(bytes));
    let read = stream::iter(start.into_iter().chain([frame]).map(Ok));
    let rest = BodyStream::new(std::mem::replace(body, body::full(Bytes::new())));
    *body = body::boxed(StreamBody::new(read.chain(rest)));
    Ok(outcome)
}
