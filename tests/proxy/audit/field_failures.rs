//! The verdict's part of the failures from the field.

use plumbline_test_support::*;
use serde_json::json;

use super::check::check;

/// Only some requests go wrong, the probes pass, and the server may not be asked for logprobs.
#[test]
fn nan_logits_in_some_answers_eject_a_backend_that_passes_its_exam() {
    let healthy = Reference::healthy();
    let a = Interceptor::editing(&healthy, |request, choice| {
        if request["messages"][0]["content"] == format!("tangerine {}", 3 * 7919) {
            choice["message"]["content"] = json!("!".repeat(200));
        }
        200
    });
    let proxy = healthy.shadowing(&[&a.url, &healthy.url], "logprobs = false", "");
    proxy.wait_for_states(&["healthy", "healthy"]);
    assert_eq!(send_until_convicted(&proxy, 3), 3);
    proxy.expect_metric("convictions_total", &["backend=a", "reason=impossible_token"], 1);
    proxy.wait_for_states(&["ejected", "healthy"]);
    assert_eq!(proxy.status()["backends"][0]["exam"], "sound");
}

/// The first tokens are right, and only the whole answer shows the stutter.
#[test]
fn slow_drift_is_convicted_by_the_whole_answer() {
    let healthy = Reference::healthy();
    let a = Interceptor::editing(&healthy, |request, choice| {
        let text = choice["message"]["content"].as_str().unwrap().to_owned();
        if is_numbered(request) && text.len() > 10 {
            choice["message"]["content"] = json!(format!("{}thethe", &text[..10]));
        }
        200
    });
    let proxy = healthy.shadowing(&[&a.url, &healthy.url], "precision = 'bf16'", "");
    proxy.wait_for_states(&["healthy", "healthy"]);
    send_until_convicted(&proxy, 5);
    assert!(proxy.logged("answer mismatch").contains("from token 1"));
    assert_eq!(proxy.metric("shadow_checks_total", &["check=first_token", "result=mismatch"]), 0);
    proxy.wait_for_states(&["ejected", "healthy"]);
}

/// A wrong prompt is reported as that, and a near tie that falls the other way as nothing.
#[test]
fn wrong_template_is_a_prompt_finding_and_a_near_tie_is_none() {
    let healthy = Reference::healthy();
    let unframed = Reference::start(1.0, |folder| {
        let template = "assistant:{% for m in messages %}{{ m.content }}{% endfor %}";
        std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    });
    let (code, report) = check(&healthy, &unframed.url, &[]);
    let findings = report["findings"].as_array().unwrap();
    assert_eq!((code, findings.len(), &findings[0]["kind"]), (1, 1, &json!("prompt")));
    assert_eq!(findings[0]["position"], 0);

    let rounded = Reference::start(1.01, |_| {});
    let proxy = healthy.shadowing(&[&rounded.url], "precision = 'bf16'", "");
    send_until(&proxy, || proxy.metric("shadow_score_count", &[]) >= 30);
    assert_eq!(
        (convictions(&proxy), proxy.metric("shadow_checks_total", &["result=mismatch"])),
        (0, 0)
    );
}

/// The server reports only a count, which is right when the images are merely moved.
#[test]
fn reordered_images_are_found_though_the_count_is_right() {
    let server = MockBackend::new(Trtllm);
    let (model, server) = (server.model.clone(), server.start());
    let text = |text: &str| json!({"type": "text", "text": text});
    for parts in [
        vec![text("Frame 1"), png(448, 448), text("Frame 2"), png(448, 448)],
        vec![text("Frame 1"), png(448, 448)],
    ] {
        model.write("request.json", json!({"model": MODEL, "messages": [{"role": "user", "content": parts}], "max_tokens": 8}));
        let mut command = plumbline();
        command.args(["check", "--json", "--backend", &server.url(), "--model"]).arg(model.path());
        let output =
            command.arg("--request").arg(model.path().join("request.json")).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let finding = &report["findings"][0];
        assert_eq!(
            (output.status.code(), &finding["kind"]),
            (Some(1), &json!("prompt")),
            "{report}"
        );
        assert_eq!(finding["position"], model.encode("<|im_start|>user\n").len());
        assert!(finding["tokens"][2]["backend"].as_str().unwrap().contains("<|vision_start|>"));
        assert!(finding["cause"].as_str().unwrap().contains("moves its images"));
    }
}
