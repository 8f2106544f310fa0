//! A slow client slows its backend, grows no buffer, and can't hold on for ever.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use plumbline_test_support::*;
use serde_json::json;

/// The kernel's buffers on four sockets, at their largest, and some to spare.
const IN_FLIGHT: usize = 32 << 20;

#[test]
fn a_client_that_never_reads_stops_its_backend_and_is_then_cut() {
    for back in Http::BOTH {
        let echo = EchoBackend::speaking(back);
        let proxy = echo.proxy("limits.send_timeout = '1s'");
        let ways = Http::BOTH.into_iter().flat_map(|front| [(front, CHAT), (front, "/flood")]);
        for ((front, path), cut) in ways.zip(1..) {
            echo.counts.flooded.store(0, SeqCst);
            let mut client = Connection::plain(&proxy.url, front);
            let endless = [("x-flood", "1000000")];
            let unread = client.begin(path, &endless, &streamed(json!({})).to_string()).unwrap();
            proxy.expect_metric("refusals_total", &["limit=send_timeout"], cut);
            wait_until("the backend is let go", || echo.counts.open_floods.load(SeqCst) == 0);
            let flooded = echo.counts.flooded.load(SeqCst) * FLOOD_EVENT_BYTES;
            assert!(flooded < IN_FLIGHT, "{front:?} to {back:?} on {path}: {flooded}");
            assert!(Reply::read(unread).broke);
            if front == Http::Two {
                assert_eq!(client.get("/echo", &[]).status, 200);
            }
        }
        assert_eq!(proxy.metric("backend_failures_total", &[]), 0);
    }
}

#[test]
fn clients_that_pause_cost_no_memory_and_lose_nothing() {
    let echo = EchoBackend::speaking(Http::One);
    let proxy = echo.proxy("");
    let (events, request) = (IN_FLIGHT / FLOOD_EVENT_BYTES, streamed(json!({})).to_string());
    for front in Http::BOTH {
        let before = proxy.process.resident_mib();
        let mut clients = [(); 4].map(|()| Connection::plain(&proxy.url, front));
        let [first, _others @ ..] = (clients.each_mut()).map(|client| {
            client.begin(CHAT, &[("x-flood", &events.to_string())], &request).unwrap()
        });
        // A pause that is mistaken for the standstill only has memory measured early.
        wait_until("the backend stands still", || {
            let flooded = echo.counts.flooded.load(SeqCst);
            std::thread::sleep(Duration::from_millis(300));
            flooded == echo.counts.flooded.load(SeqCst)
        });
        let grown = proxy.process.resident_mib() - before;
        assert!(grown < 8.0, "{front:?}: {grown} MiB");
        let reply = Reply::read(first);
        assert_eq!((reply.broke, reply.text().matches("padding").count()), (false, events));
    }
}

#[test]
fn a_silent_backend_is_no_fault_of_the_client() {
    let a = scripted_backend(stalling());
    let settings = "[limits]\nsend_timeout = '1s'\nidle_timeout = '1s'\nheader_timeout = '1s'";
    let proxy = Proxy::in_front_of(&[&a], settings);
    let waiting = Http::BOTH.map(|http| {
        wait_for("a request is sent before its connection counts as idle", || {
            let mut client = Connection::plain(&proxy.url, http);
            Some((client.begin(CHAT, &[], &streamed(json!({})).to_string()).ok()?, client))
        })
    });
    // Three timeouts pass by the proxy's own clock, each of which closes a silent connection.
    for _ in 0..3 {
        assert_eq!(RawConnection::to(&proxy.url).rest(), "");
    }
    a.resume();
    for (response, client) in waiting {
        assert_eq!(Reply::read(response).stream().content(), STORY);
        wait_until("its idle connection is closed", || client.is_closed());
    }
    assert_eq!(proxy.metric("refusals_total", &[]), 0);
}
