//! The retry budget stops rescues that keep failing, and costs no answer that can be saved.

use std::thread::scope;

use plumbline_test_support::*;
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
