//! A proxy that runs out of files waits for one, and blames no backend.

use std::thread::scope;

use plumbline_test_support::*;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde_json::json;

/// As many as 1,024 files admit.
const STREAMS: usize = 384;

fn limit_files(proxy: &Proxy, files: u64) {
    let limit = Rlimit { current: Some(files), ..getrlimit(Resource::Nofile) };
    prlimit(Some(Pid::from_child(&proxy.process)), Resource::Nofile, limit).unwrap();
}

#[track_caller]
fn assert_never_down(proxy: &Proxy) {
    assert!(proxy.states().iter().all(|state| state == "healthy"));
    assert!(!proxy.log().contains("backend is down"));
}

fn every_admitted_stream_is_rescued(script: Script) {
    let own = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: own.maximum, ..own }).unwrap();
    let a = scripted_backend(Script { stride: 4, ..script });
    let b = scripted_backend(Script { stride: 4, ..Script::fails(Fault::Queue) });
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    limit_files(&proxy, 1024);
    let ask = || proxy.chat(streamed(json!({"max_tokens": 300}))).stream().content() == STORY;
    let rescued = scope(|threads| {
        let asking: Vec<_> = (0..STREAMS).map(|_| threads.spawn(ask)).collect();
        wait_until("every request is open", || a.call_count() >= STREAMS);
        a.resume();
        wait_until("the rescues have all the files that they can get", || {
            b.call_count() >= STREAMS || proxy.log().contains("has run out of open files")
        });
        b.resume();
        asking.into_iter().map(|thread| usize::from(thread.join().unwrap())).sum::<usize>()
    });
    assert_eq!((rescued, proxy.metric("failed_rescues_total", &[])), (STREAMS, 0));
    assert_eq!(proxy.metric("backend_failures_total", &["backend=b"]), 0);
    assert_never_down(&proxy);
}

#[test]
fn with_1024_files_every_stream_that_is_cut_is_rescued() {
    every_admitted_stream_is_rescued(cut_after(1).once_resumed());
}

#[test]
fn with_1024_files_every_stream_that_loops_is_rescued() {
    every_admitted_stream_is_rescued(looping().fails_after(1, Fault::Stall));
}

#[test]
fn without_any_file_clients_are_told_why_and_no_backend_is_blamed() {
    let closing = || MockBackend::new(Vllm).with(|it| it.keeps_connections = false);
    let (a, b) = (closing().script(cut_after(3).once_resumed()).start(), closing().start());
    // The fallback's name has to be looked up, and the rule's timeout passes during the wait.
    let config = config_for(&[&a, &b], "guard.max_hold = '0s'").replace(
        &format!("{}'", b.url()),
        &format!("{}'", b.url().replace("127.0.0.1", "localhost")),
    ) + "[[rules]]\nwhen = 'temperature == 0.25'\nguard.first_token_timeout = '5s'\n";
    let proxy = Proxy::probed(&config);
    let [mut guarded, mut timed, mut relayed] = [0; 3].map(|_| {
        let mut client = Connection::plain(&proxy.url, Http::One);
        assert_eq!(client.get("/v1/models", &[]).status, 200);
        client
    });
    let mut open = proxy.begin(streamed(json!({})));
    open.until("The");

    limit_files(&proxy, 0);
    a.resume();
    scope(|threads| {
        for asking in [
            threads.spawn(|| guarded.chat(whole(json!({})))),
            threads.spawn(|| timed.chat(streamed(json!({"temperature": 0.25})))),
            threads.spawn(|| relayed.get("/v1/models", &[])),
        ] {
            let reply = asking.join().unwrap();
            assert_eq!((reply.status, reply.header("retry-after")), (503, Some("1")));
            assert!(reply.text().contains("has run out of open files"), "{}", reply.text());
        }
    });
    assert!(open.finish().text().contains("has run out of open files"));

    limit_files(&proxy, 1024);
    assert_never_down(&proxy);
    // The one cut was real.
    assert_eq!(proxy.metric("backend_failures_total", &[]), 1);
    assert_eq!(proxy.metric("failed_rescues_total", &["reason=exhausted"]), 1);
    assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
}
