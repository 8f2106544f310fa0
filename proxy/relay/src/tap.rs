//! The sink that holds nothing: every byte is passed on as it arrives, and the guard looks on. It is
//! for `mode = "observe"`, and for answers that their backend keeps a record of.

use bytes::Bytes;
use http_body::Frame;
use http_body_util::StreamBody;
use plumbline_net::body::{self, Response};
use plumbline_net::offload;
use plumbline_protocol::event::{self, Payload};
use plumbline_protocol::format::Writer;
use plumbline_request::fault::Fault;
use plumbline_request::upstream::Upstream;

use crate::attempt;
use crate::log::AnswerLog;
use crate::source::{Read, Source};

pub fn answer(log: AnswerLog, upstream: Upstream) -> Response {
    let mut head = upstream.head.clone();
    log.mark(&mut head.headers);
    let exchange = &log.exchange;
    let writer =
        upstream.is_event_stream().then(|| exchange.api.format().writer(exchange.answer_context()));
    let mut tap =
        Tap { source: Source::new(exchange, upstream, 0), log, writer, is_between_events: true };
    // A body that is said to be empty is never polled.
    tap.look();
    let frames = async_stream::stream! {
        while let Some(piece) = tap.next().await {
            yield Ok(Frame::data(piece));
        }
        match tap.source.upstream.closed() {
            Some(Err(Fault::Shutdown)) if let Some(error) = tap.shutdown_event() => yield Ok(Frame::data(error)),
            Some(Err(fault)) => yield Err(fault.cause().name()),
            _ => {}
        }
    };
    Response::from_parts(head, body::boxed(StreamBody::new(frames)))
}

struct Tap {
    log: AnswerLog,
    source: Source,
    /// Follows a stream up to its last event, so that a shutdown can end it in its API's own way.
    writer: Option<Box<dyn Writer>>,
    is_between_events: bool,
}

impl Tap {
    /// The next bytes, once they have been looked at: a client hangs up when it has the last.
    async fn next(&mut self) -> Option<Bytes> {
        let mut piece = None;
        loop {
            let is_pending = self.look();
            let is_closed = self.source.upstream.closed().is_some();
            if is_closed && !is_pending {
                return piece;
            }
            if let Some(piece) = piece.take_if(|_| !is_closed) {
                return Some(piece);
            }
            if let Some(prompt) = self.source.monitor.prompt_to_read() {
                offload::in_background(move || prompt.read()).await;
            }
            if let Some(bytes) = self.source.upstream.wait(None).await {
                self.is_between_events = bytes.ends_with(b"\n\n") || bytes.ends_with(b"\n\r\n");
                piece = Some(bytes);
            }
        }
    }

    /// Reads what has arrived. True if there is more to read.
    fn look(&mut self) -> bool {
        loop {
            let mut is_over = match self.source.read(&mut self.log) {
                Read::Pending => return true,
                Read::NoEvent => self.source.is_spent(),
                Read::Event(event, _) => {
                    let is_last = match &event.payload {
                        Payload::Chunk(chunk) => chunk.frame == event::Frame::Last,
                        payload => matches!(payload, Payload::Done),
                    };
                    self.writer.take_if(|_| is_last);
                    self.writer.iter_mut().for_each(|writer| writer.follow(&event));
                    is_last
                }
            };
            while let Some((choice, fault)) = self.source.take_fault() {
                attempt::observe(&mut self.log, self.source.backend(), fault);
                if !matches!(fault, Fault::Loop(_) | Fault::EndedAsLoop | Fault::Broken(_)) {
                    attempt::without_rescue(&mut self.log, fault);
                }
                if fault.is_final() {
                    self.source.mute(choice);
                    is_over = true;
                }
            }
            if is_over {
                self.log.note_id(|| self.writer.as_mut()?.id());
                self.log.conclude(self.source.prompt_tokens());
            }
            if self.source.is_spent() {
                return false;
            }
        }
    }

    fn shutdown_event(&mut self) -> Option<Bytes> {
        let (writer, mut out) =
            (self.writer.as_mut().filter(|_| self.is_between_events)?, Vec::new());
        writer.fail(&mut out, None, &Fault::Shutdown.to_api_error());
        Some(out.into())
    }
}
