//! W3C trace context reaches every backend that works on an answer, and the log names the trace.

use plumbline_test_support::*;
use serde_json::json;

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CONTEXT: [(&str, &str); 3] = [
    ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
    ("tracestate", "a=1,b=2"),
    ("baggage", "team=ocr;x=1"),
];

#[test]
fn first_attempts_restarts_continuations_and_nudges_all_carry_it() {
    let (model, a, b) = (Model::chatml(), fails_on_request().start(), healthy_backend());
    for settings in ["".into(), model.config(), "mode = 'observe'".into(), "mode = 'bypass'".into()]
    {
        for backends in [&[&a, &b][..], &[&a]] {
            let proxy = Proxy::in_front_of(backends, &settings);
            let trouble = if settings.starts_with("mode =") { "error" } else { "cut" };
            for fault in ["fine", "500", trouble, "loop"] {
                proxy.chat_with(&CONTEXT, whole(json!({"user": fault})));
                proxy.chat_with(&CONTEXT, streamed(json!({"user": fault})));
            }
        }
    }
    let (first, second) = (a.calls(), b.calls());
    assert!(first.iter().any(Call::is_nudged));
    assert!(second.iter().any(|call| call.prefix.is_empty()));
    for by_ids in [false, true] {
        assert!(second.iter().any(|call| !call.prefix.is_empty() && call.is_forced == by_ids));
    }
    for call in first.iter().chain(&second) {
        let sent = CONTEXT.map(|(name, _)| (name, call.request.headers[name].as_str()));
        assert_eq!(sent, CONTEXT);
    }
}

#[test]
fn every_line_about_a_request_names_its_trace() {
    let (model, a, b) =
        (Model::chatml(), fails_on_request().start(), MockBackend::new(Llamacpp).start());
    let config = config_for(&[&a, &b], &(model.config() + "guard.retry_burst = 1000"));
    let launch = Launch { log_filter: "plumbline=debug", ..Launch::default() };
    let mut proxy = Proxy::launch(&config, launch).once_probed();
    for request in failing_requests("x") {
        proxy.chat_with(&[CONTEXT[0], ("x-request-id", "traced")], request);
    }
    let malformed = [("traceparent", "00-not a trace id-01"), ("x-request-id", "untraced")];
    proxy.chat_with(&malformed, streamed(json!({"user": "cut"})));
    assert_eq!(b.last_call().request.headers["traceparent"], malformed[0].1);
    wait_until("a prompt has differed", || {
        let page = proxy.admin("/metrics").text();
        page.lines().any(|line| line.contains("result=\"different\"") && !line.ends_with(" 0"))
    });

    let log = proxy.stop();
    for (id, trace) in [("traced", Some(TRACE)), ("untraced", None)] {
        let about = format!("request_id=\"{id}\"");
        assert!(log.contains(&about));
        for line in log.lines().filter(|line| line.contains(&about)) {
            let named = line.split_once("trace_id=\"").and_then(|(_, rest)| rest.split('"').next());
            assert_eq!(named, trace, "{line}");
        }
    }
}
