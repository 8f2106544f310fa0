//! A mock of a server that has one audio route and no chat.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use super::CLIENT_HEADER;
use crate::server::cut;
use crate::{Backend, Canned, JSON, Port, Request, ResponseWriter, wait_until};

pub struct AudioBackend {
    route: &'static str,
    port: Port,
    state: Arc<Mutex<State>>,
}

struct State {
    /// `None` hangs up before the head.
    response: Option<Canned>,
    uploads: Vec<Vec<u8>>,
    /// How many of those are no longer being answered.
    closed: usize,
}

impl Backend for AudioBackend {
    fn url(&self) -> String {
        self.port.url()
    }
}

impl AudioBackend {
    pub fn start(route: &'static str, response: Canned) -> Self {
        let state = State { response: Some(response), uploads: Vec::new(), closed: 0 };
        let backend = Self { route, port: Port::reserve(), state: Arc::new(Mutex::new(state)) };
        backend.come_up();
        backend
    }

    pub fn come_up(&self) {
        let (route, state) = (self.route, Arc::clone(&self.state));
        self.port.open(move |request, out| match request.route() {
            own if own == route => respond(&state, request, out),
            "/v1/models" => out.reply(200, JSON, br#"{"data": [{"id": "voice"}]}"#),
            _ => out.reply(404, JSON, b"{}"),
        });
    }

    pub fn set_response(&self, response: Canned) {
        self.state().response = Some(response);
    }

    /// From now on it closes the connection in place of a response.
    pub fn hang_up(&self) {
        self.state().response = None;
    }

    /// The bodies of the requests that came from a test's client.
    pub fn uploads(&self) -> Vec<Vec<u8>> {
        self.state().uploads.clone()
    }

    /// Waits until none of those is being answered any more.
    #[track_caller]
    pub fn wait_until_idle(&self) {
        wait_until("the proxy hangs up", || {
            let state = self.state();
            state.closed == state.uploads.len()
        });
    }

    pub fn crash(&self) {
        self.port.close();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn respond(state: &Mutex<State>, request: Request, out: &mut ResponseWriter) -> io::Result<()> {
    let is_clients = request.headers.contains_key(CLIENT_HEADER);
    let response = {
        let mut state = state.lock().unwrap();
        state.uploads.extend(is_clients.then_some(request.body));
        state.response.clone()
    };
    let sent = response.map_or_else(cut, |response| response.write_to(out));
    state.lock().unwrap().closed += usize::from(is_clients);
    sent
}
