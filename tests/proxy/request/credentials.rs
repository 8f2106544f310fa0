//! Backends still decide who gets in, unless the operator has the proxy decide.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_wrong_key_gets_401_while_the_first_backend_is_down() {
    let locked = |s: &mut MockBackend| (s.key, s.entry) = (Some("right"), "probe_key = 'right'");
    let (a, b) =
        (MockBackend::new(Trtllm).with(locked).down(), MockBackend::new(Vllm).with(locked).start());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for request in [whole(json!({})), streamed(json!({}))] {
        assert_eq!(proxy.chat(request.clone()).status, 401);
        assert_eq!(
            proxy.chat_with(&[("authorization", "Bearer wrong")], request.clone()).status,
            401
        );
        assert_eq!(proxy.chat_with(&[("authorization", "Bearer right")], request).status, 200);
    }
    assert_eq!(b.calls().len(), 2);
}

#[test]
fn a_rescue_carries_the_clients_key_and_never_the_probes() {
    let a = scripted_backend(cut_after(3));
    let b =
        MockBackend::new(Vllm).with(|b| (b.key, b.entry) = (Some("right"), "probe_key = 'right'"));
    let b = b.start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let ask = |key| proxy.chat_with(&[("authorization", key)], streamed(json!({}))).stream();
    assert_eq!(ask("Bearer right").content(), STORY);
    assert!(ask("Bearer wrong").error.is_some());
}

#[test]
fn a_backends_own_key_is_used_only_for_listed_clients() {
    let a =
        MockBackend::new(Vllm).with(|a| (a.key, a.entry) = (Some("key-a"), "api_key = 'key-a'"));
    let b =
        MockBackend::new(Sglang).with(|b| (b.key, b.entry) = (Some("key-b"), "api_key = 'key-b'"));
    let (a, b) = (a.script(cut_after(3)).start(), b.start());
    let proxy = Proxy::in_front_of(&[&a, &b], "client_keys = ['alice']");
    for key in ["", "Bearer", "Bearer alic", "Bearer key-a"] {
        assert_eq!(proxy.chat_with(&[("authorization", key)], whole(json!({}))).status, 401);
        assert_eq!(proxy.send("GET", "/v1/models", &[("authorization", key)], "").status, 401);
    }
    assert!(a.calls().is_empty());
    assert_eq!(proxy.send("GET", "/health", &[], "").status, 200);

    for header in [("authorization", "Bearer alice"), ("x-api-key", "alice")] {
        assert_eq!(proxy.chat_with(&[header], streamed(json!({}))).stream().content(), STORY);
        assert_eq!(proxy.send("GET", "/v1/models", &[header], "").status, 200);
    }
    assert!(!format!("{:?}{:?}", a.requests(), b.requests()).contains("alice"));
    let shown = proxy.log() + &proxy.admin("/status").text();
    assert!(!shown.contains("key-a") && !shown.contains("alice"));
}

#[test]
fn a_backend_with_its_own_key_gets_no_credential_of_the_clients_on_any_path() {
    const CREDENTIALS: [(&str, &str); 4] = [
        ("authorization", "Bearer alice"),
        ("x-api-key", "alice"),
        ("api-key", "alice"),
        ("cookie", "session=alice"),
    ];
    for mode in ["guard", "observe", "bypass"] {
        let keyed = || MockBackend::new(Vllm).with(|it| it.entry = "api_key = 'own'");
        let (a, b) = (keyed().script(cut_after(3)).start(), keyed().start());
        let proxy =
            Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'\nclient_keys = ['alice']"));
        for route in TEXT_APIS {
            // With a limit, a rescue has the backend count the tokens so far.
            let limit = if route == RESPONSES { "max_output_tokens" } else { "max_tokens" };
            let body = request(route, json!({"stream": true, limit: 300})).to_string();
            let mut raw = format!("POST {route} HTTP/1.1\r\nhost: x\r\nconnection: close\r\n");
            raw.extend(CREDENTIALS.map(|(name, value)| format!("{name}: {value}\r\n")));
            raw += &format!("content-length: {}\r\n\r\n{body}", body.len());
            assert!(RawConnection::to(&proxy.url).send(raw).rest().starts_with("HTTP/1.1 200"));
        }
        for route in ["/v1/embeddings", "/v1/messages/count_tokens", "/v1/responses/r/cancel"] {
            proxy.send("POST", route, &CREDENTIALS, "{}");
        }
        proxy.send("GET", "/health", &CREDENTIALS, "");
        let upgrade = [("connection", "upgrade"), ("upgrade", "websocket")];
        let lines =
            CREDENTIALS.iter().chain(&upgrade).map(|(name, value)| format!("{name}: {value}\r\n"));
        let raw =
            format!("GET /v1/realtime HTTP/1.1\r\nhost: x\r\n{}\r\n", String::from_iter(lines));
        RawConnection::to(&proxy.url).send(raw).reply();

        let seen = [a.requests(), b.requests()].concat();
        assert!(seen.iter().any(|request| request.headers.contains_key("upgrade")));
        assert!(mode != "guard" || b.call_count() == TEXT_APIS.len());
        for Request { path, headers, .. } in seen {
            assert_eq!(headers["authorization"], "Bearer own", "{path}");
            assert!(!format!("{headers:?}").contains("alice"), "{path}: {headers:?}");
        }
    }
}
