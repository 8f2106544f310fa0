//! What a client gets when its answer outlasts `shutdown.timeout`.

use std::thread::scope;

use plumbline_test_support::*;
use serde_json::json;

const SHUTDOWN: &str = "shutdown = { delay = '0s', timeout = '200ms' }";

#[test]
fn a_stream_ends_in_its_apis_own_error_event() {
    let a = scripted_backend(stalling());
    let mut proxy = Proxy::in_front_of(&[&a], SHUTDOWN);
    let mut streams = TEXT_APIS.map(|route| proxy.open(route, json!({"stream": true})));
    streams.iter_mut().for_each(|stream| drop(stream.until(" climbed")));

    assert!(proxy.stop().contains("shutdown.timeout has passed"));
    for (route, stream) in TEXT_APIS.into_iter().zip(streams) {
        let answer = stream.finish().answer(route);
        assert_eq!(
            (answer.content(), answer.error.is_some()),
            ("The keeper climbed", true),
            "{route}"
        );
        assert_eq!(answer.rescued, None);
    }
}

#[test]
fn a_request_that_is_not_streamed_gets_a_503() {
    for settings in ["", "guard.stream_upstream = true"] {
        let a = scripted_backend(stalling());
        let mut proxy = Proxy::in_front_of(&[&a], &format!("{SHUTDOWN}\n{settings}"));
        scope(|threads| {
            let proxy = &proxy;
            let asking = TEXT_APIS.map(|route| threads.spawn(move || proxy.post(route, json!({}))));
            wait_until("every request is open", || a.call_count() == TEXT_APIS.len());
            proxy.signal(rustix::process::Signal::TERM);
            for (route, thread) in TEXT_APIS.into_iter().zip(asking) {
                let reply = thread.join().unwrap();
                assert_eq!((reply.status, reply.broke), (503, false), "{route}");
                assert!(reply.json()["error"]["message"].is_string(), "{}", reply.text());
                assert_eq!(reply.json()["type"] == "error", route == MESSAGES, "{}", reply.text());
            }
        });
        proxy.process.assert_exits_with_0();
    }
}

#[test]
fn a_stream_that_waits_for_its_rescue_ends_in_an_error_event_too() {
    let (a, b) = (scripted_backend(cut_after(3)), scripted_backend(Script::fails(Fault::Queue)));
    let mut proxy = Proxy::in_front_of(&[&a, &b], SHUTDOWN);
    let streams = TEXT_APIS.map(|route| proxy.open(route, json!({"stream": true})));
    wait_until("every rescue is open", || b.call_count() == TEXT_APIS.len());

    proxy.stop();
    for (route, stream) in TEXT_APIS.into_iter().zip(streams) {
        assert!(stream.finish().answer(route).error.is_some(), "{route}");
    }
}
