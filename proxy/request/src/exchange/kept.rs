//! What is left of a request for the checks that follow its answer.

use std::ops::Deref;
use std::sync::Arc;

use http::{HeaderMap, Uri};
use parking_lot::Mutex;

use plumbline_protocol::defect::Expected;

use super::{Exchange, Placement};

/// An exchange without any of its client's headers, and without its URL's query.
#[derive(Clone)]
pub struct KeptExchange(Arc<Exchange>);

impl Deref for KeptExchange {
    type Target = Exchange;

    fn deref(&self) -> &Exchange {
        &self.0
    }
}

impl Exchange {
    /// It shares the body and the canonical prompt.
    pub fn keep(&self) -> KeptExchange {
        KeptExchange(Arc::new(Self {
            expected: Expected::new(Default::default()),
            process: Arc::clone(&self.process),
            generation: Arc::clone(&self.generation),
            id: self.id.clone(),
            trace_id: self.trace_id.clone(),
            span: Default::default(),
            arrived: self.arrived,
            api: self.api,
            request: Arc::clone(&self.request),
            plan: self.plan.clone(),
            placement: Placement::Any,
            has_prefill_pod: self.has_prefill_pod,
            prompt_text: plumbline_guard::Prompt::default(),
            canonical: self.canonical.clone(),
            // Parsed anew, since the original shares one buffer with all of the request's head.
            uri: Uri::try_from(self.uri.path()).unwrap_or_default(),
            headers: HeaderMap::new(),
            sent_to: Mutex::default(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use http::{Method, Request};
    use plumbline_config::{Backend, Config, RequestFacts, Role};
    use plumbline_fleet::generation::Generation;
    use plumbline_protocol::{chat, routes};
    use tokio::time::Instant;

    use super::*;
    use crate::process::Process;

    #[test]
    fn a_kept_exchange_has_the_body_and_the_trace_but_no_header_or_query() {
        const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
        let mut config = Config::default();
        config.backends = vec![Backend::from_flag("http://backend", Role::Serve).unwrap()];
        let plan = config.plan(&RequestFacts::default());
        let generation = Arc::new(Generation::new(Arc::new(config), None, None).unwrap());
        let request = Request::post(format!("{}?key=secret", chat::PATH))
            .header("authorization", "Bearer secret")
            .header("x-tenant", "secret")
            .header("traceparent", format!("00-{TRACE}-00f067aa0ba902b7-01"));
        let (head, ()) = request.body(()).unwrap().into_parts();
        let api = routes::api_of(&Method::POST, chat::PATH).unwrap();
        let body = r#"{"model": "m", "messages": [{"role": "user", "content": "Hi"}]}"#;
        let parsed = api.read(&head.headers, body.into()).unwrap();
        let process = Arc::new(Process::new().unwrap());
        let kept =
            Exchange::new(process, generation, Instant::now(), head, api, parsed, plan).keep();
        assert!(kept.headers().is_empty() && kept.uri == chat::PATH);
        assert_eq!((&*kept.request.info.model, kept.trace_id()), ("m", Some(TRACE)));
    }
}
