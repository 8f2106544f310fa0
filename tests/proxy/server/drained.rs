//! `GET /drained`, the hook that keeps an engine from being stopped under its streams.

use std::thread;
use std::time::Duration;

use plumbline_test_support::*;
use rustix::process::Signal;
use serde_json::json;

/// Longer than the route waits for a signal.
const HELD: Duration = Duration::from_secs(6);

/// What the hook says, having been kept waiting by an open stream.
fn after_a_stream(signal: Option<Signal>) -> String {
    let a = MockBackend::new(Vllm)
        .script(Script::of("One two three four").fails_after(2, Fault::Stall));
    let a = a.start();
    let proxy = Proxy::in_front_of(&[&a], "shutdown = { delay = '0s', timeout = '10m' }");
    let mut stream = proxy.begin(streamed(json!({})));
    stream.until("data:");
    let url = format!("{}/drained", proxy.admin);
    let hook = thread::spawn(move || send("GET", &url, &[], "").finish());
    signal.into_iter().for_each(|signal| proxy.signal(signal));

    thread::sleep(HELD);
    assert!(!hook.is_finished());
    a.resume();

    assert_eq!(stream.finish().stream().content(), "One two three four");
    let reply = hook.join().unwrap();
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
