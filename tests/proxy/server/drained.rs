//! `GET /drained`, the hook that keeps an engine from being stopped under its streams.

use plumbline_test_support::*;
use rustix::process::Signal;
use serde_json::json;

/// What the hook says, having been kept waiting by an open stream.
fn after_a_stream(signal: Option<Signal>) -> String {
    let a = MockBackend::new(Vllm)
        .script(Script::of("One two three four").fails_after(2, Fault::Stall));
    let a = a.start();
    let proxy = Proxy::in_front_of(&[&a], "shutdown = { delay = '0s', timeout = '10m' }");
    let mut stream = proxy.begin(streamed(json!({})));
    stream.until("data:");
    let mut hook =
        RawConnection::to(&proxy.admin).send("GET /drained HTTP/1.1\r\nhost: localhost\r\n\r\n");
    signal.into_iter().for_each(|signal| proxy.signal(signal));

    // The route first waits a while for a signal. That has passed once a later hook is answered.
    assert_eq!(Proxy::in_front_of(&[&a], "").admin("/drained").text(), "idle\n");
    assert!(hook.is_silent());
    a.resume();

    assert_eq!(stream.finish().stream().content(), "One two three four");
    let reply = hook.reply();
    assert_eq!(reply.status, 200);
    assert!(signal.is_some() || proxy.admin("/readyz").status == 200);
    reply.text()
}

#[test]
fn it_is_answered_when_a_shutdown_has_finished_the_last_stream() {
    assert_eq!(after_a_stream(Some(Signal::TERM)), "drained\n");
}

#[test]
fn without_a_shutdown_it_waits_for_the_stream_and_changes_nothing() {
    assert_eq!(after_a_stream(None), "idle\n");
}
