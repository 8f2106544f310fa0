//! The retry budget stops rescues that keep failing, and costs no answer that can be saved.

use std::thread::scope;

use plumbline_test_support::*;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

const STREAMS: usize = 6;

/// The fallback holds every rescue open, so that none is refunded before the last has begun.
fn all_are_rescued(proxy: &Proxy, fallback: &RunningBackend, fail: impl FnOnce()) {
    scope(|threads| {
        let ask = || proxy.chat(streamed(json!({}))).stream();
        let asking: Vec<_> = (0..STREAMS).map(|_| threads.spawn(ask)).collect();
        fail();
        wait_until("every stream is decided", || {
            fallback.calls().len() + proxy.metric("failed_rescues_total", &[]) as usize >= STREAMS
        });
        fallback.resume();
        asking.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap().content(), STORY));
    });
}

#[test]
fn a_hung_backends_streams_all_move() {
    let a = scripted_backend(stalling());
    // Before its first token, where the stall timeout doesn't apply.
    let b = scripted_backend(Script::fails(Fault::Queue));
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.retry_burst = 2\nguard.stall_timeout = '2s'");
    all_are_rescued(&proxy, &b, || {});
}

#[test]
fn a_dead_engines_streams_all_move() {
    let a = scripted_backend(Script::of(STORY).fails_after(3, Fault::Error).once_resumed());
    let b = scripted_backend(stalling());
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.retry_burst = 2");
    all_are_rescued(&proxy, &b, || {
        wait_until("every stream is open", || a.calls().len() == STREAMS);
        a.set_health(Health::Fails);
        a.resume();
    });
    proxy.expect_metric("failovers_total", &["cause=error"], STREAMS as u64);
}

#[test]
fn rescues_that_fail_use_up_the_budget_and_a_refused_connection_does_not() {
    let a = scripted_backend(cut_after(3));
    let b = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.retry_burst = 2\nguard.retry_budget = 0.1");
    let ask = || proxy.chat(streamed(json!({}))).stream();
    // A rescue that works moves load and doubles none.
    (0..5).for_each(|_| assert_eq!(ask().content(), STORY));

    b.set_script(cut_after(0));
    (0..15).for_each(|_| assert!(ask().error.is_some()));
    // Two that were saved up, and one that ten requests earned.
    assert_eq!(b.calls().len(), 5 + 3);
    proxy.expect_metric("failed_rescues_total", &["reason=budget"], 12);

    b.set_script(Script::of(STORY));
    a.crash();
    wait_until("the crash is noticed", || proxy.chat(whole(json!({}))).status == 200);
    let refusals = proxy.metric("failed_rescues_total", &["reason=budget"]);
    (0..5).for_each(|_| assert_eq!(ask().content(), STORY));
    assert_eq!(proxy.metric("failed_rescues_total", &["reason=budget"]), refusals);
}

/// Far more than `guard.retry_burst`.
const MANY: usize = 200;

/// They are of every text API, streamed and whole, and all fail at once while `/health` passes.
fn many_answers_are_all_rescued(script: Script, cause: &str) {
    // Each holds a socket to the proxy and one to each backend.
    let limit = getrlimit(Resource::Nofile);
    let current = limit.current.map(|files| files.max(limit.maximum.unwrap_or(u64::MAX).min(4096)));
    setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();

    // Long steps and a limit keep the mocks' work small.
    let a = scripted_backend(Script { stride: 4, ..script });
    let b = scripted_backend(Script { stride: 4, ..Script::fails(Fault::Queue) });
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let ask = |number: usize| {
        let route = TEXT_APIS[number / 2 % TEXT_APIS.len()];
        let limit = if route == RESPONSES { "max_output_tokens" } else { "max_tokens" };
        let reply = proxy.post(route, json!({"stream": number.is_multiple_of(2), limit: 300}));
        reply.status == 200 && {
            let answer = reply.answer(route);
            (answer.content(), answer.rescued.as_deref()) == (STORY, Some(cause))
        }
    };
    let rescued = scope(|threads| {
        let asking: Vec<_> = (0..MANY).map(|number| threads.spawn(move || ask(number))).collect();
        wait_until("every request is open", || a.call_count() >= MANY);
        a.resume();
        // The fallback holds each rescue open, so that none has succeeded before the last begins.
        wait_until("every answer is decided", || {
            b.call_count() + asking.iter().filter(|thread| thread.is_finished()).count() >= MANY
        });
        b.resume();
        asking.into_iter().map(|thread| usize::from(thread.join().unwrap())).sum::<usize>()
    });
    assert_eq!((rescued, proxy.metric("failed_rescues_total", &[])), (MANY, 0));
}

#[test]
fn many_answers_that_are_cut_together_are_all_rescued() {
    many_answers_are_all_rescued(cut_after(1).once_resumed(), "cut");
}

#[test]
fn many_answers_that_get_a_500_together_are_all_rescued() {
    many_answers_are_all_rescued(Script::fails(Fault::Status(500)).once_resumed(), "error");
}

#[test]
fn many_answers_that_loop_together_are_all_rescued() {
    many_answers_are_all_rescued(looping().fails_after(1, Fault::Stall), "loop");
}

#[test]
fn by_default_rescues_that_keep_failing_are_stopped_and_come_back_once_they_work() {
    const BURST: usize = 32;
    const REQUESTS: usize = 100;
    for fault in [Fault::Status(500), Fault::Cut] {
        let [a, b] = [(); 2].map(|()| scripted_backend(Script::fails(fault)));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        let status = || proxy.chat(whole(json!({}))).status;
        (0..REQUESTS).for_each(|_| assert!(status() >= 500));
        // What was saved up, and a tenth of the requests.
        let tried = b.call_count();
        assert!((BURST..=BURST + REQUESTS / 10).contains(&tried), "{tried}");
        proxy.expect_metric("failed_rescues_total", &["reason=budget"], (REQUESTS - tried) as u64);

        // Ten requests earn one attempt, and attempts that work cost nothing.
        b.set_script(Script::of(STORY));
        assert!((0..=10).any(|_| status() == 200));
        proxy.assert_serves(20);
    }
}
