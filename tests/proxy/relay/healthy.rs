//! Healthy traffic goes through as it came.

use std::fs;
use std::path::Path;

use plumbline_test_support::*;
use serde_json::{Map, json};

#[test]
fn a_healthy_answer_arrives_byte_for_byte_from_every_server() {
    for dialect in Dialect::ALL {
        let a = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a], &Model::chatml().config());
        for piece in [1, 7, usize::MAX] {
            a.set_script(Script { piece, ..Script::of(STORY) });
            let reply = proxy.chat(streamed(json!({"stream_options": {"include_usage": true}})));
            assert_eq!(reply.body, a.last_call().sent);
            assert_eq!(reply.stream().content(), STORY);

            let reply = proxy.chat(whole(json!({})));
            assert_eq!(reply.body, a.last_call().sent);
            assert_eq!((reply.whole().content(), reply.whole().rescued), (STORY, None));
            assert_eq!(reply.header("x-served-by"), Some("mock"));
        }
        proxy.expect_metric("answers_total", &["outcome=complete"], 6);
        proxy.expect_metric("prompt_checks_total", &["result=same"], 6);
    }
}

#[test]
fn the_request_arrives_as_it_was_spelt_with_its_credentials() {
    let a = MockBackend::new(Vllm).with(|a| a.key = Some("secret")).start();
    let proxy = Proxy::in_front_of(&[&a], "");
    let body = format!(
        r#"{{ "zeta": 1.50, "model":"{MODEL}", "messages": [{{"content": "{QUESTION}", "role": "user"}}] }}"#
    );
    let headers = [("authorization", "Bearer secret"), ("x-team", "ocr"), ("x-request-id", "r1")];
    let reply = proxy.send("POST", &format!("{CHAT}?api-version=1"), &headers, &body);
    assert_eq!(reply.whole().content(), STORY);

    let seen = a.last_call().request;
    assert_eq!((seen.path, seen.body), (format!("{CHAT}?api-version=1"), body.into_bytes()));
    for (name, value) in headers {
        assert_eq!(seen.headers[name], value);
    }
}

#[test]
fn other_routes_and_unreadable_bodies_go_to_the_serving_backend_once() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let body = b"\xFF\x00 not text".to_vec();
    a.set_canned(Canned::split("audio/wav", &body, 3).status(503));
    let requests = [
        ("GET", "/metrics?x=%20", ""),
        ("PUT", "/v2/unheard-of", "anything"),
        ("POST", CHAT, "{\"messages\": "),
        ("POST", CHAT, "{\"messages\": 3}"),
    ];
    for (method, path, sent) in requests {
        let reply = proxy.send(method, path, &[("x-canned", "1"), ("x-api-key", "k")], sent);
        assert_eq!((reply.status, &reply.body), (503, &body));
        assert_eq!(reply.header("content-type"), Some("audio/wav"));
        let seen = a.requests().into_iter().rfind(|seen| seen.headers.contains_key("x-canned"));
        let seen = seen.unwrap();
        assert_eq!((&*seen.method, &*seen.path, &*seen.body), (method, path, sent.as_bytes()));
        assert_eq!(seen.headers["x-api-key"], "k");
    }
    assert!(b.requests().iter().all(|seen| !seen.headers.contains_key("x-canned")));
}

#[test]
fn streams_in_any_framing_are_left_as_they_are() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "");
    let text = r#"data: {"choices":[{"index":0,"delta":{"content":"Hi"}}]}"#;
    let finish = r#"data:{"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;
    for body in [
        format!(": hello\r\n\r\n{text}\r\n\r\n{finish}\r\n\r\ndata: [DONE]\r\n\r\n"),
        format!("{text}\n\n\n:\n\nevent: ping\ndata: {{}}\n\n{finish}\n\ndata: [DONE]"),
        format!("{text}\n\n{finish}"),
        format!("{text}\n\n{finish}\n\ndata: [DONE]\n\ndata: [DONE]\n\n"),
        "data: {\"error\":{\"code\":400}}\n\n".to_owned(),
    ] {
        for piece in [1, usize::MAX] {
            a.set_canned(Canned::split(EVENT_STREAM, &body, piece));
            assert_eq!(proxy.chat_with(&[("x-canned", "1")], streamed(json!({}))).text(), body);
        }
    }
}

#[test]
fn text_goes_out_at_once_and_a_client_that_leaves_aborts_the_request() {
    let a = scripted_backend(stalling());
    let b = healthy_backend();
    for settings in ["", "guard.stream_upstream = true", "mode = 'observe'", "mode = 'bypass'"] {
        let proxy = Proxy::in_front_of(&[&a, &b], settings);
        proxy.begin(streamed(json!({}))).until(" climbed");
        wait_until("the stream is aborted", || a.last_call().aborted);

        let (asked, body) = (a.calls().len(), whole(json!({})).to_string());
        let socket = RawConnection::promising(&proxy.url, CHAT, body.len()).send(body);
        wait_until("the request arrives", || a.calls().len() > asked);
        drop(socket);
        wait_until("the request is aborted", || a.last_call().aborted);
    }
    assert!(b.calls().is_empty());
}

#[test]
#[ignore = "needs PLUMBLINE_TEST_DATA"]
fn every_captured_response_is_unchanged_however_it_is_split() {
    let data = std::env::var("PLUMBLINE_TEST_DATA").expect("set PLUMBLINE_TEST_DATA");
    for (server, dialect) in [("vllm", Vllm), ("llamacpp", Llamacpp)] {
        let folder = Path::new(&data).join("captures").join(server);
        let read = |name: &str, endings: [&str; 2]| {
            let mut files =
                endings.iter().map(|end| fs::read(folder.join(format!("{name}.{end}"))));
            files.find_map(Result::ok).unwrap_or_default()
        };
        let index: Map<_, _> = serde_json::from_slice(&read("index", ["json"; 2])).unwrap();
        assert!(index.len() > 30);
        let a = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a], "");
        let is_healthy = |name: &str| !name.starts_with("nan-") && !name.ends_with("-loop");
        for (name, entry) in index.iter().filter(|(name, _)| is_healthy(name)) {
            let request = String::from_utf8(read(name, ["request.json", "request.txt"])).unwrap();
            let body = read(name, ["response.json", "response.sse"]);
            let status = entry["status"].as_u64().unwrap() as u16;
            let [method, path, content_type] =
                ["method", "path", "content_type"].map(|key| entry[key].as_str().unwrap_or(""));
            for piece in [1, 3, 61, usize::MAX] {
                a.set_canned(Canned::split(content_type, &body, piece).status(status));
                let reply = proxy.send(method, path, &[("x-canned", "1")], &request);
                assert!(reply.body == body, "{server}/{name} by {piece}: {}", reply.text());
                assert_eq!((reply.status, reply.broke), (status, false), "{server}/{name}");
            }
        }
        assert_eq!(proxy.metric("loops_total", &["level=certain"]), 0);
        assert_eq!(proxy.metric("backend_failures_total", &["cause=cut"]), 0);
    }
}

#[test]
fn what_came_before_a_cut_reaches_the_client_in_the_modes_that_rescue_nothing() {
    for mode in ["observe", "bypass"] {
        let a = scripted_backend(cut_after(3));
        let proxy = Proxy::in_front_of(&[&a], &format!("mode = '{mode}'"));
        for _ in 0..20 {
            let reply = proxy.chat(streamed(json!({})));
            assert!(reply.broke, "{mode}");
            assert_eq!(reply.text(), String::from_utf8_lossy(&a.last_call().sent), "{mode}");
        }
    }
}
