//! trtllm-serve joins text parts with newlines and moves images to the front, and the answer loops.

use plumbline_test_support::*;
use serde_json::{Value, json};

const HEALTHY: &str = "灰衣男子坐在桌前，身体前倾，桌上堆满杂物。";
const SYSTEM: &str = "You describe camera frames.";

fn label(frame: usize) -> String {
    format!("Frame {frame}: index={}, t={frame}.5s", frame * 30)
}

fn request(frames: usize, labelled: bool) -> Value {
    let mut parts = vec![json!({"type": "text", "text": QUESTION})];
    for frame in 0..frames {
        parts.extend(labelled.then(|| json!({"type": "text", "text": label(frame)})));
        parts.push(png(392, 392));
    }
    streamed(json!({
        "messages": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": parts}],
        "temperature": 0, "max_tokens": 1200, "chat_template_kwargs": {"enable_thinking": false},
        "stream_options": {"include_usage": true},
    }))
}

/// It loops when the images have lost their places.
fn server(dialect: Dialect, model: &Model) -> RunningBackend {
    let script_for = |call: &Call| match call.prompt.contains(&format!("user\n{IMAGE}")) {
        true => Script::looping("灰衣男子坐在桌前，", "身体前倾，"),
        false => Script::of(HEALTHY),
    };
    MockBackend::new(dialect).with(|s| s.model = model.clone()).script_by(script_for).start()
}

fn default_settings_keep_the_fault_from_arising(model: &Model) {
    let (a, faithful) = (server(Trtllm, model), server(Vllm, model));
    let proxy = Proxy::in_front_of(&[&a], &model.config());
    for (request, keeps_count) in [(request(4, true), false), (request(1, false), true)] {
        assert_ne!(a.chat(&request).stream().content(), HEALTHY);
        assert_eq!(faithful.chat(&request).stream().content(), HEALTHY);
        let (flattened, canonical) = (a.last_call().ids, faithful.last_call().ids);
        assert!(flattened != canonical && (flattened.len() == canonical.len()) == keeps_count);

        let answer = proxy.chat(request).stream();
        assert_eq!((answer.content(), &answer.rescued), (HEALTHY, &None));
        assert_eq!(a.last_call().ids, canonical);
    }
    proxy.expect_metric("prompts_enforced_total", &["reason=moved_images"], 2);
    proxy.expect_metric("prompt_checks_total", &["result=same"], 2);
}

#[test]
fn the_canonical_ids_are_sent() {
    default_settings_keep_the_fault_from_arising(&Model::chatml());
}

#[test]
#[ignore = "needs PLUMBLINE_QWEN_TOKENIZER"]
fn the_canonical_ids_are_sent_in_qwens_vocabulary() {
    default_settings_keep_the_fault_from_arising(&Model::chatml_with(&qwen_tokenizer()));
}

#[test]
fn verify_names_the_fault_and_takes_no_equal_count_for_proof() {
    let model = Model::chatml();
    let a = server(Trtllm, &model);
    let proxy = Proxy::in_front_of(&[&a], &(model.config() + "canonicalize.mode = 'verify'"));
    for mut request in [request(4, true), request(1, false)] {
        request["max_tokens"] = json!(3);
        proxy.chat(request).stream();
    }
    proxy.expect_metric("prompt_mismatches_total", &["kind=moved_images"], 1);
    proxy.expect_metric("prompts_skipped_total", &["reason=count_only"], 1);
    assert_eq!(proxy.metric("prompt_checks_total", &["result=same"]), 0);
}

#[test]
fn with_canonicalizing_off_the_client_gets_exactly_the_fallbacks_answer() {
    let model = Model::chatml();
    let (a, b) = (server(Trtllm, &model), server(Vllm, &model));
    let proxy = Proxy::in_front_of(&[&a, &b], &(model.config() + "canonicalize.mode = 'off'"));
    let answer = proxy.chat(request(4, true)).stream();
    assert_eq!((answer.content(), answer.rescued.as_deref()), (HEALTHY, Some("loop")));
    assert_eq!(b.last_call().images, 4);
}
