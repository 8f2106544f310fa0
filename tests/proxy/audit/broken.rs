//! Broken answers in an exam, and in a check without a model.

use plumbline_test_support::*;
use serde_json::Value;

/// A server that writes `text` whenever it is offered tools.
fn answering_tools_with(text: &'static str) -> RunningBackend {
    let server = MockBackend::new(Vllm).with(|server| server.scripts_all_prompts = true);
    let script = move |call: &Call| match call.body.get("tools") {
        Some(_) => Script::of(text),
        None if call.body.get("response_format").is_some() => Script::of("{\"capital\": \"Lima\"}"),
        None => Script::of(STORY),
    };
    server.script_by(script).start()
}

const LOST: &str = "<function=get_weather>{\"city\": \"Oslo\"}</function>";
const PARSED: &str = "<tool_call>get_weather={\"city\":\"Oslo\"}</tool_call>";

#[test]
fn an_exam_fails_a_backend_only_if_a_peer_gets_its_broken_answers_right() {
    for (peers, grade) in [(PARSED, "broken"), (LOST, "plausible")] {
        let (a, b) = (answering_tools_with(LOST), answering_tools_with(peers));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        let status = &proxy.status()["backends"][0];
        assert_eq!(status["exam"], grade);
        assert_eq!(status["ejected_for"] == "broken", grade == "broken");
    }
}

#[test]
fn a_check_needs_no_model_to_find_lost_calls() {
    for (text, code) in [(PARSED, 0), (LOST, 1)] {
        let server = answering_tools_with(text);
        let output =
            plumbline().args(["check", "--json", "--backend", &server.url()]).output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(code), "{report}");
        let cause = report["findings"][0]["cause"].as_str().unwrap_or_default();
        assert_eq!(cause.contains("--tool-call-parser"), code == 1);
    }
}
