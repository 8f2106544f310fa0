//! Sends an answer, and breaks it where the script says.

use std::io;
use std::ops::Range;

use super::Dialect::{Edgellm, Llamacpp, Trtllm};
use super::api::{Api, DONE, Rendered};
use super::{Call, Fault, MockBackend, Script};
use crate::server::cut;
use crate::{JSON, ResponseWriter};

const MESSAGE: &str = "the engine is unwell";

pub struct Delivery<'a, 'b> {
    pub backend: &'a MockBackend,
    pub api: Api,
    pub script: &'a Script,
    pub is_stream: bool,
    pub cut_after_events: Option<usize>,
    /// Its places among the backend's calls.
    pub recorded: Range<usize>,
    pub out: &'a mut ResponseWriter<'b>,
}

impl Delivery<'_, '_> {
    pub fn send(mut self, answer: Rendered) -> io::Result<()> {
        self.out.batch_writes();
        let responded = self.respond(answer);
        let sent = self.out.flush().and(responded);
        if sent.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::Other) {
            self.record(|call| call.aborted = true);
        }
        sent
    }

    fn respond(&mut self, answer: Rendered) -> io::Result<()> {
        self.out.piece = self.script.piece;
        let fault = self.script.fault.map(|(_, fault)| fault);
        let precedes_head =
            matches!(fault, Some(Fault::Status(_) | Fault::HangUp | Fault::Queue | Fault::Empty));
        if let Some(fault) = fault.filter(|_| precedes_head || !self.is_stream) {
            self.wait_before(fault)?;
        }
        match fault {
            Some(Fault::Status(status)) => self.refuse(status),
            Some(Fault::HangUp) => cut(),
            Some(Fault::Empty) => self.head(Some(("content-length", "0"))),
            _ if self.is_stream => {
                self.stream(answer, self.script.fault.filter(|_| !precedes_head))
            }
            _ => self.whole(&answer.whole.to_string(), fault),
        }
    }

    fn whole(&mut self, json: &str, fault: Option<Fault>) -> io::Result<()> {
        let (body, ends) = match fault {
            // trtllm-serve reports its own failures as the client's.
            Some(Fault::Error) if self.backend.dialect == Trtllm => return self.refuse(400),
            Some(Fault::Error) => return self.refuse(500),
            Some(Fault::ErrorCoded(status)) => return self.refuse(status),
            Some(Fault::Cut | Fault::CutInsideEvent) => (half(json), false),
            Some(Fault::EndEarly | Fault::DoneEarly | Fault::CloseInsideBody) => (half(json), true),
            _ => (json.as_bytes(), true),
        };
        self.head_for(fault)?;
        self.write(body)?;
        if ends { self.out.end() } else { cut() }
    }

    fn stream(&mut self, answer: Rendered, fault: Option<(usize, Fault)>) -> io::Result<()> {
        self.head_for(fault.map(|(_, fault)| fault))?;
        let fault = fault.and_then(|(after, fault)| Some((*answer.steps.get(after)?, fault)));
        for (at, event) in self.script.framing.apply(answer.events).iter().enumerate() {
            if self.cut_after_events == Some(at) {
                return cut();
            }
            if let Some((_, fault)) = fault.filter(|(before, _)| *before == at) {
                self.wait_before(fault)?;
                match fault {
                    Fault::Cut => return cut(),
                    Fault::CutInsideEvent | Fault::CloseInsideBody => {
                        return self.write(half(event)).and(cut());
                    }
                    Fault::EndEarly => return self.out.end(),
                    Fault::DoneEarly => return self.end_with(&self.api.closing_event()),
                    Fault::Error => return self.fail(self.backend.crash_code, at),
                    Fault::ErrorCoded(code) => return self.fail(code, at),
                    _ => {}
                }
            }
            if !self.script.pause.is_zero() {
                self.out.flush()?;
                std::thread::sleep(self.script.pause);
            }
            self.write(event.as_bytes())?;
        }
        self.out.end()
    }

    fn wait_before(&mut self, fault: Fault) -> io::Result<()> {
        let waits = self.script.fault_waits || matches!(fault, Fault::Queue | Fault::Stall);
        if waits { self.out.wait_for(&self.backend.resumed) } else { Ok(()) }
    }

    fn fail(&mut self, code: u16, events_sent: usize) -> io::Result<()> {
        let error = self.api.error_event(code, MESSAGE, events_sent);
        match (self.backend.dialect, self.api) {
            (Trtllm | Edgellm, _) => cut(),
            (Llamacpp, _) | (_, Api::Messages | Api::Responses) => self.end_with(&error),
            _ => self.end_with(&(error + DONE)),
        }
    }

    fn refuse(&mut self, status: u16) -> io::Result<()> {
        self.out.head(status, &[("content-type", JSON)])?;
        self.end_with(&self.backend.error(status, MESSAGE).to_string())
    }

    fn head_for(&mut self, fault: Option<Fault>) -> io::Result<()> {
        self.head((fault == Some(Fault::CloseInsideBody)).then_some(("connection", "close")))
    }

    fn head(&mut self, framing: Option<(&str, &str)>) -> io::Result<()> {
        let content_type = if self.is_stream { "text/event-stream; charset=utf-8" } else { JSON };
        let headers: Vec<_> = [("content-type", content_type)].into_iter().chain(framing).collect();
        self.out.head(200, &headers)
    }

    fn end_with(&mut self, text: &str) -> io::Result<()> {
        self.write(text.as_bytes())?;
        self.out.end()
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.record(|call| call.sent.extend_from_slice(bytes));
        self.out.write(bytes)
    }

    fn record(&self, change: impl FnMut(&mut Call)) {
        self.backend.state().calls[self.recorded.clone()].iter_mut().for_each(change);
    }
}

fn half(text: &str) -> &[u8] {
    &text.as_bytes()[..text.len() / 2]
}
