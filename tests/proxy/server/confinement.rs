//! A rule's `backends` holds on every route, in every mode, whatever the body.

use plumbline_test_support::*;
use serde_json::{Value, json};

use crate::relay::passthrough::{named_backend, served_by};

const TENANT: &str = r#"headers["x-tenant"] == "bank""#;
const BANK: &[(&str, &str)] = &[("x-tenant", "bank")];
const MODES: [&str; 3] = ["guard", "observe", "bypass"];

fn rule(when: &str, backend: &str) -> String {
    format!("[[rules]]\nwhen = '{when}'\nbackends = ['{backend}']\n")
}

/// `a` serves, and the requests that meet `when` may only go to `b`.
fn confining(mode: &str, when: &str) -> (Proxy, RunningBackend, RunningBackend) {
    let (a, b) = (named_backend("a"), named_backend("b"));
    (Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'\n{}", rule(when, "b"))), a, b)
}

fn asked(backend: &RunningBackend) -> usize {
    backend.requests().iter().filter(|seen| seen.headers.contains_key("x-tenant")).count()
}

#[test]
fn a_body_that_cannot_be_read_meets_every_rule_that_it_might() {
    let image = json!({"type": "image_url", "image_url": {"url": "data:,"}});
    let content = json!([{"type": "text", "text": "EMOJI"}, image]);
    let messages = json!([{"role": "user", "content": content}]);
    let plain = whole(json!({"messages": messages, "temperature": 0.5})).to_string();
    let bodies: [Vec<u8>; 6] = [
        format!("\u{feff}{plain}").into(),
        plain.replace("0.5", "NaN").into(),
        plain.replace("0.5", "\"0.5\"").into(),
        plain.replace("EMOJI", r"\ud83d").into(),
        plain.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        b"\x1f\x8b\x08\x00compressed".into(),
    ];
    for mode in MODES {
        let when = format!("{TENANT} && images > 0 && temperature < 1");
        let (proxy, a, b) = confining(mode, &when);
        for (body, path) in bodies.iter().flat_map(|body| [(body, CHAT), (body, "/invocations")]) {
            let before = asked(&b);
            proxy.send("POST", path, BANK, body);
            assert!(asked(&a) == 0 && asked(&b) > before, "{mode} {path} {body:?}");
        }
        // A missing header is known to be missing.
        assert_eq!(served_by(&proxy, ("POST", CHAT), &[], &bodies[0]), "a");
    }
}

#[test]
fn a_rule_on_a_header_holds_on_every_route_and_when_its_backend_is_down() {
    let routes = [
        ("POST", "/v1/chat/completions/"),
        ("POST", "/v1/messages/count_tokens"),
        ("POST", "/v1/embeddings"),
        ("POST", "/invocations"),
        ("POST", "/v1/conversations"),
        ("POST", "/unknown"),
        ("GET", "/v1/models"),
        ("GET", "/v1/responses/resp_unknown"),
        ("DELETE", "/v1/responses/resp_unknown"),
    ];
    for mode in MODES {
        let (proxy, a, b) = confining(mode, TENANT);
        for expected in ["b", "502"] {
            for route in routes {
                let body = whole(json!({})).to_string();
                assert_eq!(served_by(&proxy, route, BANK, body), expected, "{mode} {route:?}");
            }
            proxy.chat_with(BANK, whole(json!({})));
            b.crash();
        }
        assert_eq!(asked(&a), 0);
    }
}

#[test]
fn a_rule_on_the_route_knows_every_spelling_of_it() {
    let (proxy, ..) = &confining("guard", &format!(r#"route == "{CHAT}""#));
    for path in ["/v1/chat/completions/", "//v1//chat/completions", "/v1/chat%2F%63ompletions"] {
        assert_eq!(served_by(proxy, ("POST", path), &[], whole(json!({})).to_string()), "b");
    }
}

#[test]
fn a_relayed_body_is_read_for_a_rule_so_that_other_traffic_is_left_alone() {
    let when = r#"model == "secret" || prompt_bytes > 1000 || images > 0"#;
    for mode in MODES {
        let (proxy, ..) = &confining(mode, when);
        let to = |path, body: Value| served_by(proxy, ("POST", path), &[], body.to_string());
        for (model, expected) in [("secret", "b"), (MODEL, "a")] {
            for path in ["/v1/messages/count_tokens", "/invocations", "/v1/chat/completions/"] {
                assert_eq!(to(path, whole(json!({"model": model}))), expected, "{mode} {path}");
            }
            assert_eq!(to("/v1/embeddings", json!({"model": model, "input": ["Hi"]})), expected);
        }
        assert_eq!(to("/v1/embeddings", json!({"input": ["Hi".repeat(1 << 20)]})), "b");
        let pictures = json!({"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]});
        assert_eq!(to("/v1/rerank", json!({"query": "Hi", "documents": pictures})), "b");
        assert_eq!(to("/unknown", json!({"model": MODEL})), "b");
        assert_eq!(served_by(proxy, ("GET", "/v1/models"), &[], ""), "a");
    }
}

#[test]
fn a_websocket_counts_as_a_body_that_cannot_be_read() {
    let (proxy, ..) = &confining("guard", r#"model == "secret""#);
    let head = "host: x\r\nx-canned: 1\r\nconnection: upgrade\r\nupgrade: websocket";
    let request = format!("GET /v1/realtime HTTP/1.1\r\n{head}\r\n\r\n");
    assert_eq!(RawConnection::to(&proxy.url).send(request).reply().text(), "b");
}

#[test]
fn stored_state_is_sought_only_where_the_rules_allow() {
    let (proxy, a, b) = confining("guard", TENANT);
    let post =
        |changes| proxy.send("POST", RESPONSES, BANK, request(RESPONSES, changes).to_string());
    for changes in [
        json!({"conversation": "conv_1"}),
        json!({"prompt": {"id": "pmpt_1"}}),
        json!({"previous_response_id": "resp_unknown"}),
    ] {
        let before = asked(&b);
        post(changes);
        assert_eq!(asked(&b), before + 1);
    }

    let id = proxy.ask(RESPONSES, json!({})).json["id"].take();
    let path = format!("{RESPONSES}/{}", id.as_str().unwrap());
    let others = ["GET", "DELETE"].map(|method| proxy.send(method, &path, BANK, ""));
    for reply in others.into_iter().chain([post(json!({"previous_response_id": id}))]) {
        assert!(reply.status == 403 && reply.text().contains("stored response"));
    }
    assert_eq!(asked(&a), 0);
}

#[test]
fn a_response_can_be_read_back_although_a_rule_confines_requests_without_a_model() {
    let (proxy, ..) = &confining("guard", &format!(r#"model != "{MODEL}""#));
    let id = proxy.ask(RESPONSES, json!({})).json["id"].take();
    let path = format!("{RESPONSES}/{}", id.as_str().unwrap());
    assert_eq!(proxy.send("GET", &path, &[], "").json()["id"], id);
}

#[test]
fn a_request_that_is_left_no_backend_is_refused_by_cause() {
    for mode in MODES {
        let (a, b) = (healthy_backend(), healthy_backend());
        let rules = rule(r#"model == "x""#, "a") + &rule(r#"model == "y""#, "b");
        let proxy = Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'\n{rules}"));
        let partly_read = whole(json!({"user": "EMOJI"})).to_string().replace("EMOJI", r"\ud83d");
        for (path, body) in [(CHAT, "{"), (CHAT, &partly_read), ("/unknown", "{}")] {
            let reply = proxy.send("POST", path, BANK, body);
            assert!(reply.status == 403 && reply.text().contains("can't be read"), "{mode} {path}");
            assert_eq!(reply.json()["error"]["code"], "no_allowed_backend");
        }
        assert_eq!(asked(&a) + asked(&b), 0);
    }
}

#[test]
fn the_token_counts_for_an_ended_answer_go_only_where_it_could() {
    let (proxy, a, b) = confining("guard", TENANT);
    b.set_script(looping());
    for route in TEXT_APIS {
        for stream in [true, false] {
            proxy.send("POST", route, BANK, request(route, json!({"stream": stream})).to_string());
        }
    }
    assert!(asked(&a) == 0 && asked(&b) > 8);
}
