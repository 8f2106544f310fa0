//! Speech, which may run on far past what its text can explain.
//!
//! A file is buffered whole, and a stream up to its first bytes: until then another backend can
//! start over. Audio can't be joined, so after that a fault can only end it.

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http_body::Frame;
use http_body_util::StreamBody;
use plumbline_net::body::{self, Response};
use plumbline_protocol::sse;
use plumbline_request::fault::Fault;
use plumbline_request::observer::Outcome;
use plumbline_request::upstream::Upstream;

use crate::attempt::{self, Recovery};
use crate::buffer::Buffer;
use crate::log::AnswerLog;
use crate::source::{Read, Source};

pub async fn answer(mut log: AnswerLog, upstream: Upstream) -> Response {
    let mut buffer = Buffer::new(&log.exchange, upstream, 0);
    if let Err(fault) = buffer.fill(&mut log).await {
        return buffer.fail(&mut log, fault);
    }
    let (mut start, mut source) = (buffer.take_audio(), buffer.source);
    let mut head = source.upstream.head.clone();
    log.mark(&mut head.headers);
    if let Some(limiter) = source.limiter.as_ref().filter(|_| log.outcome == Outcome::Ended) {
        let mut file = start.to_vec();
        limiter.repair_header(&mut file);
        start = log.exchange.process.memory.count(file.into());
    }
    if log.outcome == Outcome::Ended || !source.is_spent() {
        head.headers.remove(CONTENT_LENGTH);
    }
    if source.is_spent() {
        log.conclude(None);
        return Response::from_parts(head, body::full(start));
    }
    // Runs only while hyper polls it: a slow client slows the backend, and one that leaves drops it.
    let frames = async_stream::stream! {
        yield Ok(Frame::data(start));
        while !source.is_spent() {
            match next(&mut log, &mut source).await {
                Ok(piece) => yield Ok(Frame::data(piece)),
                Err(fault) if source.upstream.is_event_stream() => {
                    let ours = || sse::event(&fault.to_api_error().to_json());
                    yield Ok(Frame::data(source.upstream.take_error().unwrap_or_else(ours)));
                }
                // Bare audio has no way to say so, and a clean end would pass for the whole.
                Err(fault) => yield Err(fault.cause().name()),
            }
        }
    };
    Response::from_parts(head, body::boxed(StreamBody::new(frames)))
}

/// The next piece, which may be empty.
async fn next(log: &mut AnswerLog, source: &mut Source) -> Result<Bytes, Fault> {
    let piece = loop {
        match source.read(log) {
            Read::Event(event, _) => break event.raw,
            Read::NoEvent => break Bytes::new(),
            Read::Pending => _ = source.upstream.wait(None).await,
        }
    };
    let recovery = source.take_fault().map(|(_, fault)| attempt::without_rescue(log, fault));
    if matches!(recovery, Some(Recovery::End | Recovery::Fail(_))) {
        source.mute(0);
    }
    // Clients hang up once they have the last event.
    if !source.has_open_choices() {
        log.conclude(None);
    }
    match recovery {
        Some(Recovery::Fail(fault)) => Err(fault),
        _ => Ok(piece),
    }
}
