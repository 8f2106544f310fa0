//! Spans for OpenTelemetry. They hold names, counts and times, and never a prompt or an answer.
//!
//! Until [`Span::export_to`] is called every span is empty, and costs one test of a pointer.

use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue, Value};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};

/// Of a name that a client chose, so many bytes are kept.
const MAX_NAME_BYTES: usize = 256;

static TRACER: OnceLock<BoxedTracer> = OnceLock::new();

/// It ends when its last copy is dropped.
#[derive(Clone, Default)]
pub struct Span(Option<Box<Context>>);

impl Span {
    pub fn export_to(tracer: BoxedTracer) {
        TRACER.get_or_init(|| tracer);
    }

    /// Within the trace that `headers` name, if they name one.
    pub fn of_request(name: impl FnOnce() -> String, headers: &HeaderMap) -> Self {
        Self(TRACER.get().map(|tracer| {
            let parent =
                global::get_text_map_propagator(|it| it.extract(&HeaderExtractor(headers)));
            let span = tracer.span_builder(name()).with_kind(SpanKind::Server);
            Box::new(parent.with_span(span.start_with_context(tracer, &parent)))
        }))
    }

    /// A request to a backend.
    pub fn attempt(&self, name: impl FnOnce() -> String) -> Self {
        self.child(name, SpanKind::Client, Duration::ZERO)
    }

    /// Text that has been kept from the client for `so_far`.
    pub fn hold(&self, so_far: Duration) -> Self {
        self.child(|| "hold".into(), SpanKind::Internal, so_far)
    }

    fn child(&self, name: impl FnOnce() -> String, kind: SpanKind, age: Duration) -> Self {
        Self(self.0.as_ref().zip(TRACER.get()).map(|(parent, tracer)| {
            let span = tracer
                .span_builder(name())
                .with_kind(kind)
                .with_start_time(SystemTime::now() - age);
            Box::new(parent.with_span(span.start_with_context(tracer, parent)))
        }))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    pub fn trace_id(&self) -> Option<String> {
        Some(self.0.as_ref()?.span().span_context().trace_id().to_string())
    }

    /// Each key is to be set once.
    pub fn set(&self, key: &'static str, value: impl Into<Value>) {
        if let Some(context) = &self.0 {
            context.span().set_attribute(KeyValue::new(key, value));
        }
    }

    pub fn set_name(&self, key: &'static str, name: &str) {
        if self.is_on() {
            self.set(key, shortened(name).to_owned());
        }
    }

    pub fn set_status(&self, status: StatusCode) {
        self.set("http.response.status_code", i64::from(status.as_u16()));
    }

    pub fn fail(&self, error: &'static str) {
        self.set("error.type", error);
        self.0.iter().for_each(|context| context.span().set_status(Status::error(error)));
    }

    /// Makes it the parent of whatever spans the backend has.
    pub fn pass_on(&self, headers: &mut HeaderMap) {
        if let Some(context) = &self.0 {
            global::get_text_map_propagator(|it| {
                it.inject_context(context, &mut HeaderInjector(headers))
            });
        }
    }
}

pub fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
}
