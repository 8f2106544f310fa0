//! Models whose prompts their makers define in code. The mock servers all use the checkpoint's
//! template, or one of their operator's.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn of_type(model_type: &str) -> Model {
    let model = Model::chatml();
    model.write("config.json", json!({"model_type": model_type}));
    model
}

fn prompt_check(proxy: &Proxy) -> Value {
    let all = proxy.status()["backends"][0]["protections"].take();
    all.as_array().unwrap().iter().find(|it| it["name"] == "prompt_check").unwrap().clone()
}

#[test]
fn a_server_that_uses_the_checkpoints_template_is_left_alone() {
    let model = of_type("deepseek_v32");
    for dialect in [Vllm, Trtllm, Sglang] {
        let a = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a], &model.config());
        proxy.chat(whole(json!({}))).whole();
        assert_eq!(a.last_call().body, whole(json!({})));
        proxy.expect_metric("prompt_checks_total", &["result=same"], 1);
        assert_eq!(proxy.metric("prompt_mismatches_total", &[]), 0);
    }
}

#[test]
fn any_other_prompt_is_a_mismatch_on_vllm_alone() {
    let model = of_type("deepseek_v32");
    for dialect in [Vllm, Trtllm, Sglang] {
        let a = MockBackend::new(dialect).with(|a| a.after_message = "##").start();
        let proxy = Proxy::in_front_of(&[&a], &model.config());
        proxy.chat(whole(json!({}))).whole();
        if dialect == Vllm {
            // The first is the probe's.
            proxy.expect_metric("prompt_mismatches_total", &["kind=text"], 2);
        } else {
            proxy.expect_metric("prompts_skipped_total", &["reason=unknown_format"], 1);
            assert_eq!(proxy.metric("prompt_mismatches_total", &[]), 0);
        }
        assert_eq!(prompt_check(&proxy)["on"], dialect == Vllm);
    }
}

#[test]
fn enforce_sends_the_makers_format() {
    let (model, a) = (of_type("deepseek_v32"), MockBackend::new(Trtllm).start());
    let proxy = Proxy::in_front_of(&[&a], &(model.config() + "canonicalize.mode = 'enforce'"));
    proxy.chat(whole(json!({}))).whole();
    let prompt = format!("<｜begin▁of▁sentence｜><｜User｜>{QUESTION}<｜Assistant｜></think>");
    assert_eq!(a.last_call().prompt, prompt);
}

#[test]
fn an_unknown_format_is_neither_compared_nor_enforced() {
    let model = of_type("kimi_k3");
    let a = MockBackend::new(Vllm).with(|a| a.after_message = "##").start();
    let proxy = Proxy::in_front_of(&[&a], &(model.config() + "canonicalize.mode = 'enforce'"));
    proxy.chat(whole(json!({}))).whole();
    assert_eq!(a.last_call().body, whole(json!({})));
    proxy.expect_metric("prompts_skipped_total", &["reason=unknown_format"], 1);
    assert_eq!(proxy.metric("prompt_mismatches_total", &[]), 0);
    assert!(proxy.logged("neither compared nor enforced").contains("kimi_k3"));
    assert!(prompt_check(&proxy)["why"].as_str().unwrap().contains("is not known"));
}
