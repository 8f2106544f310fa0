//! A slow client slows its backend, grows no buffer, and can't hold on for ever.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::json;

use super::rig::*;
use crate::support::*;

/// The kernel's buffers on four sockets, at their largest, and some to spare.
const IN_FLIGHT: usize = 32 << 20;

#[test]
fn a_client_that_never_reads_stops_its_backend_and_is_then_cut() {
    for back in Http::BOTH {
        let origin = Origin::speaking(back);
        let proxy = proxy_to(&origin, "limits.send_timeout = '1s'");
        let ways = Http::BOTH.into_iter().flat_map(|front| [(front, CHAT), (front, "/flood")]);
        for ((front, path), cut) in ways.zip(1..) {
            origin.counts.flooded.store(0, SeqCst);
            let mut caller = Caller::plain(&proxy.url, front);
            let endless = [("x-flood", "1000000")];
            let unread = caller.begin(path, &endless, &streamed(json!({})).to_string()).unwrap();
            proxy.expect("refusals_total", &["limit=send_timeout"], cut);
            wait_until("the backend is let go", || origin.counts.open_floods.load(SeqCst) == 0);
            let flooded = origin.counts.flooded.load(SeqCst) * FLOOD_EVENT_BYTES;
            assert!(flooded < IN_FLIGHT, "{front:?} to {back:?} on {path}: {flooded}");
            assert!(finish(unread).broke);
            if front == Http::Two {
                assert_eq!(caller.get("/echo", &[]).status, 200);
            }
        }
        assert_eq!(proxy.metric("backend_failures_total", &[]), 0);
    }
}

#[test]
fn clients_that_pause_cost_no_memory_and_lose_nothing() {
    let origin = Origin::speaking(Http::One);
    let proxy = proxy_to(&origin, "");
    let (events, request) = (IN_FLIGHT / FLOOD_EVENT_BYTES, streamed(json!({})).to_string());
    for front in Http::BOTH {
        let before = resident_mib(&proxy);
        let mut callers = [(); 4].map(|()| Caller::plain(&proxy.url, front));
        let [first, _others @ ..] = (callers.each_mut()).map(|caller| {
            caller.begin(CHAT, &[("x-flood", &events.to_string())], &request).unwrap()
        });
        wait_until("the backend stands still", || {
            let flooded = origin.counts.flooded.load(SeqCst);
            std::thread::sleep(Duration::from_millis(300));
            flooded == origin.counts.flooded.load(SeqCst)
        });
        let grown = resident_mib(&proxy) - before;
        assert!(grown < 8.0, "{front:?}: {grown} MiB");
        let reply = finish(first);
        assert_eq!((reply.broke, reply.text().matches("padding").count()), (false, events));
    }
}

#[test]
fn a_silent_backend_is_no_fault_of_the_client() {
    let a = StandIn::new(Vllm).says(Script::of(STORY).fails_after(3, Fault::Stall)).start();
    let settings = "[limits]\nsend_timeout = '1s'\nidle_timeout = '1s'\nheader_timeout = '1s'";
    let proxy = Proxy::before(&[&a], settings);
    let waiting = Http::BOTH.map(|http| {
        let mut caller = Caller::plain(&proxy.url, http);
        (caller.begin(CHAT, &[], &streamed(json!({})).to_string()).unwrap(), caller)
    });
    std::thread::sleep(Duration::from_secs(3));
    a.go_on();
    for (response, caller) in waiting {
        assert_eq!(finish(response).stream().content(), STORY);
        wait_until("its idle connection is closed", || caller.is_closed());
    }
    assert_eq!(Raw::to(&proxy.url).rest(), "");
    assert_eq!(proxy.metric("refusals_total", &[]), 0);
}
