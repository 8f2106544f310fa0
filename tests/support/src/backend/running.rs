//! A test's handle on a mock backend.

use std::sync::Arc;

use serde_json::Value;

use super::{Call, Health, MockBackend, Script};
use crate::{Backend, CHAT, Canned, Port, Reply, Request, send};

pub struct RunningBackend {
    backend: Arc<MockBackend>,
    port: Port,
}

impl Backend for RunningBackend {
    fn url(&self) -> String {
        self.port.url()
    }

    fn entry(&self) -> &str {
        self.backend.entry
    }
}

impl RunningBackend {
    pub(super) fn new(backend: MockBackend, port: Port) -> Self {
        Self { backend: Arc::new(backend), port }
    }

    pub fn come_up(&self) {
        let backend = Arc::clone(&self.backend);
        self.port.open(move |request, out| backend.handle(request, out));
    }

    pub fn crash(&self) {
        self.port.close();
    }

    pub fn set_script(&self, script: Script) {
        self.backend.state().script_for = Arc::new(move |_| script.clone());
    }

    /// The response to every request that has the header `x-canned`.
    pub fn set_canned(&self, canned: Canned) {
        self.backend.state().canned = Some(("", canned));
    }

    /// The same on one route. The others are served as usual.
    pub fn set_canned_at(&self, route: &'static str, canned: Canned) {
        self.backend.state().canned = Some((route, canned));
    }

    pub fn begin_to_ignore_ids(&self) {
        self.backend.state().has_begun_to_ignore_ids = true;
    }

    pub fn set_health(&self, health: Health) {
        self.backend.state().health = health;
    }

    /// Closes each stream's connection after so many events, of any kind.
    pub fn cut_after_events(&self, count: Option<usize>) {
        self.backend.state().cut_after_events = count;
    }

    /// Ends every wait that a script asks for, now and from now on.
    pub fn resume(&self) {
        self.backend.resumed.open();
    }

    /// What a client gets without the proxy.
    pub fn chat(&self, request: &Value) -> Reply {
        send("POST", &format!("{}{CHAT}", self.url()), &[], request.to_string()).finish()
    }

    /// The prompts that asked [`QUESTION`](crate::QUESTION) and wanted an answer.
    pub fn calls(&self) -> Vec<Call> {
        self.backend.state().calls.clone()
    }

    pub fn call_count(&self) -> usize {
        self.backend.state().calls.len()
    }

    #[track_caller]
    pub fn last_call(&self) -> Call {
        let last = self.backend.state().calls.last().cloned();
        last.expect("the backend was never asked")
    }

    /// Every request, probes included.
    pub fn requests(&self) -> Vec<Request> {
        self.backend.state().requests.clone()
    }

    /// The bodies of the requests to this route, or to one below it.
    pub fn requests_to(&self, route: &str) -> Vec<Value> {
        let requests = self.requests().into_iter();
        let asks_if_it_exists = |seen: &Request| {
            seen.method == "GET"
                && seen.path == route
                && route.starts_with("/v1/")
                && route != "/v1/models"
        };
        requests
            .filter(|seen| seen.path.starts_with(route) && !asks_if_it_exists(seen))
            .map(|seen| seen.json())
            .collect()
    }
}
