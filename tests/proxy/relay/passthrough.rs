//! Routes that are only relayed: which backend gets them, and when they are sent again.

use std::cell::Cell;
use std::io;
use std::sync::{Arc, Mutex};

use plumbline_test_support::*;
use serde_json::json;

const EMBEDDINGS: &str = "/v1/embeddings";
const BODY: &str = r#"{"model": "teller", "input": "Hi"}"#;
const MOVABLE: [(&str, &str); 9] = [
    ("GET", "/v1/models"),
    ("GET", "/health"),
    ("GET", "/version"),
    ("POST", EMBEDDINGS),
    ("POST", "/v1/messages/count_tokens"),
    ("POST", "/tokenize"),
    ("POST", "/v2/rerank"),
    ("POST", "/invocations"),
    ("POST", "/unknown"),
];

/// A backend that gives its name to every request that [`served_by`] sends.
pub fn named_backend(name: &'static str) -> RunningBackend {
    let backend = healthy_backend();
    backend.set_canned(Canned::whole("text/plain", name));
    backend
}

/// The name of the backend that answered, or else the status.
pub fn served_by(
    proxy: &Proxy,
    (method, path): (&str, &str),
    headers: &[(&str, &str)],
    body: impl AsRef<[u8]>,
) -> String {
    let body = if method == "POST" { body.as_ref() } else { b"" };
    let reply = proxy.send(method, path, &[headers, &[("x-canned", "1")]].concat(), body);
    if reply.status == 200 { reply.text() } else { reply.status.to_string() }
}

#[test]
fn a_fallback_takes_them_from_a_backend_that_is_down_or_drained_in_every_mode() {
    for mode in ["guard", "observe", "bypass"] {
        let (a, b) = (named_backend("a"), named_backend("b"));
        let proxy = Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'"));
        let assert_served_by = |name: &str| {
            for route in MOVABLE {
                assert_eq!(served_by(&proxy, route, &[], BODY), name, "{mode} {route:?}");
            }
        };
        assert_served_by("a");
        proxy.command(&["drain", "a"]).unwrap();
        assert_served_by("b");
        proxy.command(&["readmit", "a"]).unwrap();
        a.crash();
        proxy.wait_for_states(&["down", "healthy"]);
        assert_served_by("b");
    }
}

#[test]
fn a_refused_connection_moves_them_with_all_of_their_body() {
    let (a, b) = (named_backend("a"), named_backend("b"));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let large = BODY.replace("Hi", &"Hi".repeat(1 << 20));
    for (path, body) in [(EMBEDDINGS, BODY), (EMBEDDINGS, &large), ("/unknown", BODY), (CHAT, "{")]
    {
        proxy.wait_for_states(&["healthy", "healthy"]);
        a.crash();
        assert_eq!(served_by(&proxy, ("POST", path), &[], body), "b", "{path}");
        let seen = b.requests().into_iter().rfind(|seen| seen.headers.contains_key("x-canned"));
        assert!(seen.unwrap().body == body.as_bytes(), "{path}");
        a.come_up();
    }
}

#[test]
fn state_stays_with_its_backend_while_that_is_up_and_controls_always_do() {
    let (a, b) = (named_backend("a"), named_backend("b"));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let routes = [("POST", "/v1/files"), ("POST", "/sleep"), ("DELETE", "/v1/responses/resp_1")];
    proxy.command(&["drain", "a"]).unwrap();
    assert_eq!(routes.map(|route| served_by(&proxy, route, &[], BODY)), ["a", "a", "a"]);
    a.crash();
    assert_eq!(routes.map(|route| served_by(&proxy, route, &[], BODY)), ["b", "502", "502"]);
}

#[test]
fn a_backend_gets_its_own_name_for_the_model_but_not_for_another() {
    let (a, b) = (named_backend("a"), named_backend("b"));
    let proxy = Proxy::with_entries(&[(&a, ""), (&b, "role = 'fallback'\nmodel = 'spare'")], "");
    a.crash();
    for (asked, sent) in [(MODEL, "spare"), ("embedder", "embedder")] {
        let body = BODY.replace(MODEL, asked);
        assert_eq!(served_by(&proxy, ("POST", EMBEDDINGS), &[], body), "b");
        assert_eq!(b.requests_to(EMBEDDINGS).pop().unwrap(), json!({"model": sent, "input": "Hi"}));
    }
}

#[test]
fn a_chunked_body_arrives_whole_whether_or_not_it_could_be_held() {
    let echo = EchoBackend::speaking(Http::One);
    let proxy = echo.proxy("");
    for (size, trailer) in [(10, ""), (10, "x-check: 5\r\n"), (3 << 20, "")] {
        let head = "host: x\r\ntransfer-encoding: chunked\r\ntrailer: x-check";
        let chunk = format!("{size:x}\r\n{}\r\n", "x".repeat(size));
        let request =
            format!("POST {EMBEDDINGS} HTTP/1.1\r\n{head}\r\n\r\n{chunk}{chunk}0\r\n{trailer}\r\n");
        let seen = RawConnection::to(&proxy.url).send(request).reply().json();
        assert_eq!(seen["length"], 2 * size);
        assert_eq!(seen["headers"]["x-check"].is_null(), trailer.is_empty());
    }
}

#[test]
fn a_connection_that_closes_as_it_is_reused_costs_no_request_and_repeats_no_side_effect() {
    thread_local!(static IS_USED: Cell<bool> = const { Cell::new(false) });
    let (port, seen) = (Port::reserve(), Arc::new(Mutex::new(Vec::new())));
    let paths = Arc::clone(&seen);
    // Each connection has a thread, and is closed when a client's request finds it used.
    port.open(move |request, out| {
        paths.lock().unwrap().push(request.path.clone());
        if IS_USED.replace(true) && request.headers.contains_key("x-canned") {
            return Err(io::Error::other("closed"));
        }
        out.reply(200, JSON, b"{}")
    });
    let large = BODY.replace("Hi", &"Hi".repeat(1 << 20));
    for mode in ["guard", "bypass"] {
        let config = format!("mode = '{mode}'\n{NO_ADMISSION}");
        let proxy = Proxy::start(&config, &["--backend", &port.url()]).once_probed();
        for (method, path, body, may_repeat) in [
            ("GET", "/v1/models", "", true),
            ("POST", EMBEDDINGS, BODY, true),
            ("POST", CHAT, "{", true),
            ("POST", "/v1/rerank", &large, false),
            ("POST", "/unknown", BODY, false),
            ("DELETE", "/v1/files/1", "", false),
            ("POST", RESPONSES, "{", false),
            ("POST", MESSAGES, "{", false),
        ] {
            proxy.send("GET", "/leaves-a-connection-open", &[], "");
            let path = format!("{path}?{mode}");
            assert_eq!(served_by(&proxy, (method, &path), &[], body), "{}", "{path}");
            let times = seen.lock().unwrap().iter().filter(|seen| **seen == path).count();
            assert!(times == 1 || may_repeat, "{path}");
        }
    }
}
