//! At a limit all is well. Past it, the client is told which, and a counter says so.

use std::io::Write;
use std::time::Duration;

use serde_json::json;

use super::rig::*;
use crate::support::*;

/// A streamed request of exactly this many bytes.
fn sized(bytes: usize) -> String {
    let empty = streamed(json!({"user": ""})).to_string();
    empty.replace(r#""user":"""#, &format!(r#""user":"{}""#, "u".repeat(bytes - empty.len())))
}

#[test]
fn a_body_past_its_size_is_refused_before_it_is_read() {
    let a = StandIn::new(Vllm).start();
    let proxy = Proxy::before(&[&a], "limits.body_size = '1MiB'");
    assert_eq!(proxy.send("POST", CHAT, &[], &sized(1 << 20)).stream().content(), STORY);

    assert_refused(&Raw::promising(&proxy.url, CHAT, (1 << 20) + 1).reply(), 413, "body_size");
    // Python's clients send all of a body before they read.
    let mut eager = Raw::promising(&proxy.url, CHAT, 32 << 20).sent(vec![b' '; 32 << 20]);
    assert_refused(&eager.reply(), 413, "body_size");
    let head =
        format!("POST {CHAT} HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n100001\r\n");
    let mut unending = Raw::to(&proxy.url).sent(head).sent(sized((1 << 20) + 1));
    assert_refused(&unending.reply(), 413, "body_size");
    let mut caller = Caller::plain(&proxy.url, Http::Two);
    assert_refused(&finish(caller.begin(CHAT, &[], &sized(2 << 20)).unwrap()), 413, "body_size");
    assert_eq!(caller.chat(whole(json!({}))).status, 200);
    proxy.expect("refusals_total", &["limit=body_size"], 4);

    // What is only relayed isn't held, so it has no limit.
    let origin = Origin::speaking(Http::One);
    let relay = proxy_to(&origin, "limits.body_size = '1KiB'");
    assert_eq!(relay.send("POST", "/v1/files", &[], &sized(2 << 20)).json()["length"], 2 << 20);
}

#[test]
fn bodies_count_for_as_long_as_they_are_held_and_promises_never_do() {
    let a = StandIn::new(Vllm).says(Script::of(STORY).fails_after(3, Fault::Stall)).start();
    let proxy = Proxy::before(&[&a], "limits.buffered_size = '1MiB'");
    let _liars = [(); 20].map(|()| Raw::promising(&proxy.url, CHAT, 800 << 10).sent("{"));
    let post = |bytes| send("POST", &format!("{}{CHAT}", proxy.url), &[], &sized(bytes));
    // With the liars' twenty bytes, this is all that large bodies may hold.
    let mut held = post((896 << 10) - 20);
    held.until(" climbed");

    let refusal = post(64 << 10).finish();
    assert_refused(&refusal, 503, "buffered_size");
    assert_eq!(refusal.header("retry-after"), Some("1"));
    post(1 << 10).until(" climbed");
    // One that could never fit isn't told to try again.
    assert_refused(&post(1 << 20).finish(), 413, "body_size");
    proxy.expect("refusals_total", &["limit=buffered_size"], 1);

    proxy.reload(&format!("guard.nudge = false\n{}", proxy.config()));
    assert_eq!(post(64 << 10).finish().status, 503);
    a.go_on();
    assert_eq!(held.finish().stream().content(), STORY);
    wait_until("all of it is given back", || post((896 << 10) - 20).finish().status == 200);
}

#[test]
fn a_whole_answer_counts_until_its_client_has_taken_it() {
    let a = StandIn::new(Vllm).start();
    let choices = json!([{"index": 0, "message": {"content": "Hi"}, "finish_reason": "stop"}]);
    let body = format!(r#"{{"choices":{choices},"padding":"{}"}}"#, "p".repeat(2 << 20));
    let content_type = "application/json".into();
    a.can(Canned { status: 200, content_type, body: body.clone().into(), piece: usize::MAX });
    let proxy = Proxy::before(&[&a], "limits.buffered_size = '1MiB'");
    let mut slow = Caller::plain(&proxy.url, Http::Two);
    let unread = slow.begin(CHAT, &[("x-canned", "1")], &whole(json!({})).to_string()).unwrap();
    assert_refused(&proxy.chat(whole(json!({}))), 503, "buffered_size");
    assert!(finish(unread).text() == body);
    wait_until("there is room again", || proxy.chat(whole(json!({}))).status == 200);
}

#[test]
fn an_event_past_its_size_counts_as_a_cut() {
    let origin = Origin::speaking(Http::One);
    for (limit, refusals) in [("33KiB", 0), ("1KiB", 1)] {
        let proxy = proxy_to(&origin, &format!("limits.event_size = '{limit}'"));
        let reply = proxy.chat_with(&[("x-flood", "3")], streamed(json!({})));
        assert_eq!(reply.text().contains("backend_cut"), refusals > 0);
        assert_eq!(proxy.metric("refusals_total", &["limit=event_size"]).min(1), refusals);
    }
}

#[test]
fn json_is_relayed_up_to_its_depth_and_refused_past_it() {
    let origin = Origin::speaking(Http::One);
    let model = Model::chatml();
    let proxy = proxy_to(&origin, &model.config());
    let nested = |depth: usize| {
        let tools = format!("{}{}", "[".repeat(depth - 1), "]".repeat(depth - 1));
        whole(json!({"tools": 0, "user": "[".repeat(999)}))
            .to_string()
            .replace(":0", &format!(":{tools}"))
    };
    assert_eq!(proxy.send("POST", CHAT, &[], &nested(512)).json()["length"], nested(512).len());
    for depth in [513, 1_000_000] {
        assert_refused(&proxy.send("POST", CHAT, &[], &nested(depth)), 400, "json_depth");
    }
    proxy.expect("refusals_total", &["limit=json_depth"], 2);
    // The limit is for the backends' sake. The proxy has no depth of its own.
    proxy.reload(&format!("limits.json_depth = 1000000\n{}", proxy.config()));
    assert_eq!(proxy.send("POST", CHAT, &[], &nested(1_000_000)).status, 200);
}

#[test]
fn a_head_that_trickles_and_a_body_that_stops_get_408() {
    let origin = Origin::speaking(Http::One);
    let proxy = proxy_to(&origin, "limits.header_timeout = '1s'\nlimits.body_timeout = '1s'");
    let stopped = [CHAT, "/v1/files"].map(|path| Raw::promising(&proxy.url, path, 9).sent("{"));
    let mut kept = Raw::to(&proxy.url).sent("GET /echo HTTP/1.1\r\nhost: x\r\n\r\n");
    assert_eq!(kept.reply().status, 200);

    let mut trickling = Raw::to(&proxy.url).sent("GET /echo HTTP/1.1\r\nx-slow: ");
    wait_until("it is given up on", || {
        std::thread::sleep(Duration::from_millis(100));
        let _ = trickling.0.get_mut().write(b"x");
        proxy.metric("refusals_total", &["limit=header_timeout"]) > 0
    });
    assert_refused(&trickling.reply(), 408, "header_timeout");
    // Time between requests isn't time spent on a head.
    let mut kept = kept.sent("GET /echo HTTP/1.1\r\nhost: x\r\n\r\n");
    assert_eq!(kept.reply().status, 200);
    assert_refused(&kept.sent("GET /ec").reply(), 408, "header_timeout");
    for mut socket in stopped {
        assert_refused(&socket.reply(), 408, "body_timeout");
    }
    proxy.expect("refusals_total", &["limit=body_timeout"], 2);
    assert_eq!(proxy.states(), ["healthy"]);
}

#[test]
fn a_head_past_its_size_gets_431() {
    let origin = Origin::speaking(Http::One);
    let proxy = proxy_to(&origin, "");
    for (bytes, status) in [(60 << 10, 200), (1 << 20, 431)] {
        let request = format!("GET /echo HTTP/1.1\r\nx-long: {}\r\n\r\n", "x".repeat(bytes));
        assert_eq!(Raw::to(&proxy.url).sent(request).reply().status, status);
    }
    proxy.expect("refusals_total", &["limit=header_size"], 1);
}

#[test]
fn at_the_most_connections_newcomers_get_503_and_the_admin_listener_still_answers() {
    let origin = Origin::speaking(Http::One);
    let proxy = proxy_to(&origin, "limits.connections = 3");
    let mut seated = Caller::plain(&proxy.url, Http::Two);
    let streams = [(); 2].map(|()| seated.begin("/flood", &[("x-flood", "1000000")], "").unwrap());
    assert_refused(&seated.get("/echo", &[]), 503, "connections");
    for http in Http::BOTH {
        assert_refused(&Caller::plain(&proxy.url, http).chat(whole(json!({}))), 503, "connections");
    }
    assert_eq!(proxy.admin("/readyz").status, 200);
    proxy.expect("refusals_total", &["limit=connections"], 3);
    assert_eq!(streams.each_ref().map(|stream| stream.status()), [200; 2]);

    drop(streams);
    wait_until("seats are free", || proxy.send("GET", "/echo", &[], "").status == 200);
}
