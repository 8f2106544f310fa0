//! The span of one request to a backend, in the words of OpenTelemetry's GenAI conventions.

use opentelemetry::{Array, StringValue, Value};
use plumbline_fleet::backend::Backend;
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::event::{Finish, Payload, Usage};

use super::Next;
use crate::exchange::Exchange;
use crate::fault::Fault;
use crate::span::{self, Span};

pub struct AttemptSpan {
    pub span: Span,
    usage: Option<Usage>,
    finishes: Vec<StringValue>,
    pub fault: Option<Fault>,
}

impl AttemptSpan {
    pub fn new(exchange: &Exchange, backend: &Backend) -> Option<Box<Self>> {
        let (operation, model) = (exchange.operation(), &exchange.request.info.model);
        let span = exchange.span.attempt(|| format!("{operation} {}", span::shortened(model)));
        if !span.is_on() {
            return None;
        }
        let server = backend.config.url.authority();
        span.set("gen_ai.operation.name", operation);
        span.set("gen_ai.provider.name", backend.dialect().name());
        span.set_name("gen_ai.request.model", model);
        span.set_name("server.address", server.host());
        server.port_u16().into_iter().for_each(|port| span.set("server.port", i64::from(port)));
        span.set_name("plumbline.backend", backend.name());
        Some(Box::new(Self { span, usage: None, finishes: Vec::new(), fault: None }))
    }

    pub fn note(&mut self, next: &Next) {
        match next {
            Next::Event(event) if let Payload::Chunk(chunk) = &event.payload => {
                self.usage = chunk.usage.or(self.usage);
                let finishes = chunk.deltas.iter().filter_map(|delta| match delta.finish? {
                    Finish::Stop if delta.claims_calls => Some("tool_calls"),
                    finish => Some(Finish::name(finish)),
                });
                self.finishes.extend(finishes.map(StringValue::from));
                self.finishes.truncate(plumbline_protocol::request::MAX_CHOICES);
            }
            Next::Fault(fault) if fault.is_final() => self.fault = Some(*fault),
            _ => {}
        }
    }
}

impl Drop for AttemptSpan {
    fn drop(&mut self) {
        let count = |tokens| i64::try_from(tokens).unwrap_or(i64::MAX);
        if let Some(usage) = self.usage {
            self.span.set("gen_ai.usage.input_tokens", count(usage.prompt_tokens));
            self.span.set("gen_ai.usage.output_tokens", count(usage.completion_tokens));
        }
        if !self.finishes.is_empty() {
            let finishes = Array::String(std::mem::take(&mut self.finishes));
            self.span.set("gen_ai.response.finish_reasons", Value::Array(finishes));
        }
        self.fault.iter().for_each(|fault| self.span.fail(fault.cause().name()));
    }
}
