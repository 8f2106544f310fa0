//! At a limit all is well. Past it, the client is told which, and a counter says so.

use std::io::Write;

use plumbline_test_support::*;
use serde_json::json;

/// A streamed request of exactly this many bytes.
fn sized(bytes: usize) -> String {
    let empty = streamed(json!({"user": ""})).to_string();
    empty.replace(r#""user":"""#, &format!(r#""user":"{}""#, "u".repeat(bytes - empty.len())))
}

#[test]
fn a_body_past_its_size_is_refused_before_it_is_read() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "limits.body_size = '1MiB'");
    assert_eq!(proxy.send("POST", CHAT, &[], sized(1 << 20)).stream().content(), STORY);

    RawConnection::promising(&proxy.url, CHAT, (1 << 20) + 1)
        .reply()
        .assert_refused(413, "body_size");
    // Python's clients send all of a body before they read.
    let mut eager = RawConnection::promising(&proxy.url, CHAT, 32 << 20).send(vec![b' '; 32 << 20]);
    eager.reply().assert_refused(413, "body_size");
    let head =
        format!("POST {CHAT} HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n100001\r\n");
    let mut unending = RawConnection::to(&proxy.url).send(head).send(sized((1 << 20) + 1));
    unending.reply().assert_refused(413, "body_size");
    let mut client = Connection::plain(&proxy.url, Http::Two);
    Reply::read(client.begin(CHAT, &[], &sized(2 << 20)).unwrap()).assert_refused(413, "body_size");
    assert_eq!(client.chat(whole(json!({}))).status, 200);
    proxy.expect_metric("refusals_total", &["limit=body_size"], 4);

    // What is only relayed isn't held, so it has no limit.
    let echo = EchoBackend::speaking(Http::One);
    let relay = echo.proxy("limits.body_size = '1KiB'");
    assert_eq!(relay.send("POST", "/v1/files", &[], sized(2 << 20)).json()["length"], 2 << 20);
}

#[test]
fn bodies_count_for_as_long_as_they_are_held_and_promises_never_do() {
    let a = scripted_backend(stalling());
    let proxy = Proxy::in_front_of(&[&a], "limits.buffered_size = '1MiB'");
    // Each is let in before the next request, which leaves no room for such a promise.
    let _liars = [(); 20].map(|()| RawConnection::awaited(&proxy.url, CHAT, 800 << 10).send("{"));
    let post = |bytes| send("POST", &format!("{}{CHAT}", proxy.url), &[], sized(bytes));
    // With the liars' twenty bytes, this is all that large bodies may hold.
    let mut held = post((896 << 10) - 20);
    held.until(" climbed");

    let refusal = post(64 << 10).finish();
    refusal.assert_refused(503, "buffered_size");
    assert_eq!(refusal.header("retry-after"), Some("1"));
    post(1 << 10).until(" climbed");
    // One that could never fit isn't told to try again.
    post(1 << 20).finish().assert_refused(413, "body_size");
    proxy.expect_metric("refusals_total", &["limit=buffered_size"], 1);

    proxy.reload(&format!("guard.nudge = false\n{}", proxy.config()));
    assert_eq!(post(64 << 10).finish().status, 503);
    a.resume();
    assert_eq!(held.finish().stream().content(), STORY);
    wait_until("all of it is given back", || post((896 << 10) - 20).finish().status == 200);
}

#[test]
fn a_whole_answer_counts_until_its_client_has_taken_it() {
    let a = healthy_backend();
    let choices = json!([{"index": 0, "message": {"content": "Hi"}, "finish_reason": "stop"}]);
    let body = format!(r#"{{"choices":{choices},"padding":"{}"}}"#, "p".repeat(2 << 20));
    a.set_canned(Canned::stream(JSON, [body.clone()]));
    let proxy = Proxy::in_front_of(&[&a], "limits.buffered_size = '1MiB'");
    let mut slow = Connection::plain(&proxy.url, Http::Two);
    let unread = slow.begin(CHAT, &[("x-canned", "1")], &whole(json!({})).to_string()).unwrap();
    proxy.chat(whole(json!({}))).assert_refused(503, "buffered_size");
    assert!(Reply::read(unread).text() == body);
    wait_until("there is room again", || proxy.chat(whole(json!({}))).status == 200);
}

#[test]
fn an_event_past_its_size_counts_as_a_cut() {
    let echo = EchoBackend::speaking(Http::One);
    for (limit, refusals) in [("33KiB", 0), ("1KiB", 1)] {
        let proxy = echo.proxy(&format!("limits.event_size = '{limit}'"));
        let reply = proxy.chat_with(&[("x-flood", "3")], streamed(json!({})));
        assert_eq!(reply.text().contains("backend_cut"), refusals > 0);
        assert_eq!(proxy.metric("refusals_total", &["limit=event_size"]).min(1), refusals);
    }
}

#[test]
fn json_is_relayed_up_to_its_depth_and_refused_past_it() {
    let echo = EchoBackend::speaking(Http::One);
    let model = Model::chatml();
    let proxy = echo.proxy(&model.config());
    let nested = |depth: usize| {
        let tools = format!("{}{}", "[".repeat(depth - 1), "]".repeat(depth - 1));
        whole(json!({"tools": 0, "user": "[".repeat(999)}))
            .to_string()
            .replace(":0", &format!(":{tools}"))
    };
    assert_eq!(proxy.send("POST", CHAT, &[], nested(512)).json()["length"], nested(512).len());
    for depth in [513, 1_000_000] {
        proxy.send("POST", CHAT, &[], nested(depth)).assert_refused(400, "json_depth");
    }
    proxy.expect_metric("refusals_total", &["limit=json_depth"], 2);
    // The limit is for the backends' sake. The proxy has no depth of its own.
    proxy.reload(&format!("limits.json_depth = 1000000\n{}", proxy.config()));
    assert_eq!(proxy.send("POST", CHAT, &[], nested(1_000_000)).status, 200);
}

#[test]
fn a_head_that_trickles_and_a_body_that_stops_get_408() {
    let echo = EchoBackend::speaking(Http::One);
    let proxy = echo.proxy("limits.header_timeout = '1s'\nlimits.body_timeout = '1s'");
    let stopped =
        [CHAT, "/v1/files"].map(|path| RawConnection::promising(&proxy.url, path, 9).send("{"));
    let mut kept = RawConnection::to(&proxy.url).send("GET /echo HTTP/1.1\r\nhost: x\r\n\r\n");
    assert_eq!(kept.reply().status, 200);

    let mut trickling = RawConnection::to(&proxy.url).send("GET /echo HTTP/1.1\r\nx-slow: ");
    wait_until("it is given up on", || {
        let _ = trickling.0.get_mut().write(b"x");
        proxy.metric("refusals_total", &["limit=header_timeout"]) > 0
    });
    trickling.reply().assert_refused(408, "header_timeout");
    // Time between requests isn't time spent on a head.
    let mut kept = kept.send("GET /echo HTTP/1.1\r\nhost: x\r\n\r\n");
    assert_eq!(kept.reply().status, 200);
    kept.send("GET /ec").reply().assert_refused(408, "header_timeout");
    for mut socket in stopped {
        socket.reply().assert_refused(408, "body_timeout");
    }
    proxy.expect_metric("refusals_total", &["limit=body_timeout"], 2);
    assert_eq!(proxy.states(), ["healthy"]);
}

#[test]
fn a_head_past_its_size_gets_431() {
    let echo = EchoBackend::speaking(Http::One);
    let proxy = echo.proxy("");
    for (bytes, status) in [(60 << 10, 200), (1 << 20, 431)] {
        let request = format!("GET /echo HTTP/1.1\r\nx-long: {}\r\n\r\n", "x".repeat(bytes));
        assert_eq!(RawConnection::to(&proxy.url).send(request).reply().status, status);
    }
    proxy.expect_metric("refusals_total", &["limit=header_size"], 1);
}

#[test]
fn at_the_most_connections_newcomers_get_503_and_the_admin_listener_still_answers() {
    let echo = EchoBackend::speaking(Http::One);
    let proxy = echo.proxy("limits.connections = 3");
    let mut admitted = Connection::plain(&proxy.url, Http::Two);
    let streams =
        [(); 2].map(|()| admitted.begin("/flood", &[("x-flood", "1000000")], "").unwrap());
    admitted.get("/echo", &[]).assert_refused(503, "connections");
    for http in Http::BOTH {
        Connection::plain(&proxy.url, http)
            .chat(whole(json!({})))
            .assert_refused(503, "connections");
    }
    assert_eq!(proxy.admin("/readyz").status, 200);
    proxy.expect_metric("refusals_total", &["limit=connections"], 3);
    assert_eq!(streams.each_ref().map(|stream| stream.status()), [200; 2]);

    drop(streams);
    wait_until("there is room again", || proxy.send("GET", "/echo", &[], "").status == 200);
}
