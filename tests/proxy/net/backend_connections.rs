//! Connections to backends: used again, retired in time, and never the cause of a failure.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::sync::atomic::Ordering::SeqCst;

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_connection_is_used_again_after_every_kind_of_response() {
    for back in Http::BOTH {
        let echo = EchoBackend::speaking(back);
        let proxy = echo.proxy("");
        let mut client = Connection::plain(&proxy.url, Http::One);
        let mut used = HashSet::new();
        for _ in 0..20 {
            let stream = client.begin(CHAT, &[("x-flood", "1")], &streamed(json!({})).to_string());
            assert!(Reply::read(stream.unwrap()).text().ends_with("[DONE]\n\n"));
            used.insert(client.chat(whole(json!({}))).json()["connection"].to_string());
            used.insert(client.get("/echo", &[]).json()["connection"].to_string());
        }
        // Health checks take a turn, and a busy machine may let one grow old.
        assert!(used.len() < 8, "{back:?}: {used:?}");
    }
}

#[test]
fn idle_connections_are_closed_by_the_proxy() {
    let echo = EchoBackend::speaking(Http::One);
    let proxy = echo.proxy("");
    let uploads: Vec<RawConnection> =
        (0..8).map(|_| RawConnection::promising(&proxy.url, "/echo", 1)).collect();
    let open = || echo.counts.open_connections.load(SeqCst);
    wait_until("each has a connection", || open() >= 8);
    for upload in uploads {
        assert_eq!(upload.send("x").reply().status, 200);
    }
    wait_until("only the health check's is left", || open() <= 1);
}

#[test]
fn a_connection_that_the_backend_has_closed_costs_no_request() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "mode = 'bypass'");
    for _ in 0..10 {
        a.crash();
        a.come_up();
        assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
    }
}

#[test]
fn streams_past_a_backends_limit_get_another_connection_and_slow_ones_hold_up_nobody() {
    let echo = EchoBackend::speaking(Http::Two);
    let proxy = echo.proxy("");
    let mut client = Connection::plain(&proxy.url, Http::Two);
    let unread: Vec<_> =
        (0..10).map(|_| client.begin("/flood", &[("x-flood", "1000000")], "").unwrap()).collect();
    assert_eq!(echo.counts.open_floods.load(SeqCst), 10);
    assert!(client.get("/flood", &[("x-flood", "100")]).text().ends_with("[DONE]\n\n"));
    drop(unread);
    wait_until("they are aborted", || echo.counts.open_floods.load(SeqCst) == 0);
}

#[test]
fn a_connection_that_llama_server_is_about_to_close_is_not_used_again() {
    const STREAM: &str = "HTTP/1.1 200 OK\r\nKeep-Alive: timeout=5, max=100\r\n\
        Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n\
        e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n";
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            // It closes at the worst moment: when the next request has come.
            std::thread::spawn(move || {
                let mut bytes = [0; 4096];
                let _ = socket.read(&mut bytes);
                let _ = socket.write_all(STREAM.as_bytes());
                let _ = socket.read(&mut bytes);
            });
        }
    });
    let proxy = Proxy::start("mode = 'bypass'", &["--backend", &url]);
    for _ in 0..5 {
        assert_eq!(proxy.send("GET", "/stream", &[], "").text(), "data: [DONE]\n\n");
    }
}
