//! A backend that fails under all of its streams at once loses none of them to the retry budget.

use std::thread::scope;

use serde_json::json;

use super::{proxy_for, saying};
use crate::support::{Fault, Proxy, Running, STORY, Script, StandIn, Vllm, streamed, wait_until};

const STREAMS: usize = 6;

/// The fallback holds every rescue open, so that none is refunded before the last has begun.
fn all_are_rescued(proxy: &Proxy, fallback: &Running, fail: impl FnOnce()) {
    scope(|threads| {
        let ask = || proxy.chat(streamed(json!({}))).stream();
        let asking: Vec<_> = (0..STREAMS).map(|_| threads.spawn(ask)).collect();
        fail();
        wait_until("every stream is decided", || {
            fallback.calls().len() + proxy.metric("failed_rescues_total", &[]) as usize >= STREAMS
        });
        fallback.go_on();
        asking.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap().content(), STORY));
    });
}

fn stalling() -> Script {
    Script::of(STORY).fails_after(3, Fault::Stall)
}

#[test]
fn a_hung_backends_streams_all_move() {
    let a = StandIn::new(Vllm).says(stalling()).start();
    // Before its first token, where the stall timeout doesn't apply.
    let b = StandIn::new(Vllm).says(Script::fails(Fault::Queue)).start();
    let proxy = Proxy::before(&[&a, &b], "guard.retry_burst = 2\nguard.stall_timeout = '2s'");
    all_are_rescued(&proxy, &b, || {});
}

#[test]
fn a_dead_engines_streams_all_move() {
    let (a, b) = (saying(stalling()), StandIn::new(Vllm).says(stalling()).start());
    let proxy = proxy_for(&[a.url(), b.url()], 1, "guard.retry_burst = 2");
    all_are_rescued(&proxy, &b, || {
        wait_until("every stream is open", || a.chat.calls().len() == STREAMS);
        a.state().is_dead = true;
        a.chat.go_on();
    });
    proxy.expect("failovers_total", &["cause=error"], STREAMS as u64);
}
