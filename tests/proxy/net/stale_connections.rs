//! A backend that closes a kept-alive connection just as the next request comes.

use std::io;
use std::sync::{Arc, Mutex};

use plumbline_test_support::*;
use serde_json::json;

/// A server that answers a connection's first request, and leaves any later one to `on_reuse`.
struct Closing {
    port: Port,
    /// Each request, with whether it came on a reused connection.
    seen: Arc<Mutex<Vec<(Request, bool)>>>,
}

impl Backend for Closing {
    fn url(&self) -> String {
        self.port.url()
    }
}

impl Closing {
    fn start(on_reuse: fn(&mut ResponseWriter) -> io::Result<()>) -> Self {
        let server = Self { port: Port::reserve(), seen: Arc::default() };
        let seen = Arc::clone(&server.seen);
        server.port.open(move |request, out| {
            seen.lock().unwrap().push((request.clone(), out.is_reused));
            let is_fatal = request.json()["user"] == "fatal";
            if out.is_reused || is_fatal {
                on_reuse(out)?;
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
            let message = json!({"role": "assistant", "content": STORY});
            let choice = json!({"index": 0, "message": message, "finish_reason": "stop"});
            out.reply(200, JSON, json!({"choices": [choice]}).to_string().as_bytes())
        });
        server
    }

    /// Sends `request` until it meets a reused connection. Gives the reply, and what the server saw.
    fn ask_on_reused(&self, proxy: &Proxy, request: &serde_json::Value) -> (Reply, Vec<Request>) {
        wait_for("a connection is reused", || {
            proxy.send("GET", "/v1/models", &[], "");
            self.seen.lock().unwrap().clear();
            let reply = proxy.chat_with(&[("x-mark", "1")], request.clone());
            let mut seen = self.seen.lock().unwrap().clone();
            seen.retain(|(request, _)| request.headers.contains_key("x-mark"));
            seen[0].1.then(|| (reply, seen.into_iter().map(|(request, _)| request).collect()))
        })
    }
}

#[test]
fn a_request_that_meets_a_closing_connection_is_sent_again_on_a_new_one() {
    for mode in ["guard", "observe"] {
        let server = Closing::start(|_| Ok(()));
        let proxy = Proxy::in_front_of(&[&server], &format!("mode = '{mode}'\n{NO_ADMISSION}"));
        let (reply, seen) = server.ask_on_reused(&proxy, &whole(json!({})));
        assert_eq!(reply.json()["choices"][0]["message"]["content"], STORY);
        let [first, second] = &seen[..] else { panic!("{seen:?}") };
        assert_eq!((&first.headers, &first.body), (&second.headers, &second.body));
        for name in ["backend_failures_total", "failovers_total", "failed_rescues_total"] {
            assert_eq!(proxy.metric(name, &[]), 0, "{name}");
        }
    }
}

#[test]
fn health_checks_and_probes_are_sent_again_too() {
    let server = Closing::start(|_| Ok(()));
    let proxy = Proxy::in_front_of(&[&server], NO_ADMISSION);
    for route in ["/v1/models", "/health"] {
        wait_until(&format!("{route} is sent again at once"), || {
            // So that the check finds a connection open.
            proxy.send("GET", "/other", &[], "");
            let mut seen = server.seen.lock().unwrap().clone();
            seen.retain(|(request, _)| request.path == route);
            seen.windows(2).filter(|pair| pair[0].1 && !pair[1].1).count() > 0
        });
    }
    assert_eq!(proxy.states(), ["healthy"]);
    assert!(!proxy.log().contains("backend is down"));
}

#[test]
fn a_request_that_ends_every_connection_is_sent_only_once_more() {
    let server = Closing::start(|_| Ok(()));
    let proxy = Proxy::in_front_of(&[&server], NO_ADMISSION);
    let (reply, seen) = server.ask_on_reused(&proxy, &whole(json!({"user": "fatal"})));
    assert_eq!((reply.status, seen.len()), (502, 2));
}

#[test]
fn a_request_whose_response_has_begun_is_not_sent_again() {
    let server = Closing::start(|out| out.send(b"HTTP/1.1 2"));
    let proxy = Proxy::start(&config_for(&[&server], "mode = 'observe'"), &[]);
    let (reply, seen) = server.ask_on_reused(&proxy, &whole(json!({})));
    assert_eq!((reply.status, seen.len()), (502, 1));
}
