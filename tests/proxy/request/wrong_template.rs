//! HunyuanImage-3.0 got no role framing, a misplaced trigger, and one pass of the tokenizer where
//! its own code makes several. It missed a stop token too, and its answers counted without end.

use plumbline_test_support::*;
use serde_json::json;

fn the_profile_builds_the_prompt_segment_by_segment(model: Model) {
    model.write("config.json", json!({"model_type": "hunyuan_image_3_moe"}));
    model.write("preprocessor_config.json", json!({}));
    model.write("tokenizer_config.json", json!({}));
    let a = MockBackend::new(Vllm).with(|a| a.model = model.clone()).start();
    let proxy = Proxy::in_front_of(&[&a], &model.config());
    let said = format!("{QUESTION}把背景换成雪山。");
    let messages = json!([{"role": "user", "content": said}]);
    proxy.chat(whole(json!({"messages": messages, "bot_task": "think"}))).whole();

    let segments = ["<|startoftext|>", "User: ", &said, "\n\nAssistant: ", "<think>"];
    let call = a.last_call();
    assert_eq!(call.ids, segments.map(|segment| model.encode(segment)).concat());
    assert_ne!(call.ids, model.encode(&segments.concat()));
    let stop_id = json!(model.encode("<answer>")[0]);
    assert!(call.body["stop_token_ids"].as_array().unwrap().contains(&stop_id));
    proxy.expect_metric("prompts_enforced_total", &["reason=profile"], 1);
}

#[test]
fn the_prompt_keeps_its_segment_boundary() {
    the_profile_builds_the_prompt_segment_by_segment(Model::chatml());
}

#[test]
#[ignore = "needs PLUMBLINE_QWEN_TOKENIZER"]
fn the_prompt_keeps_its_segment_boundary_in_qwens_vocabulary() {
    // Hunyuan's markers take the places of four that go unused.
    let tokenizer = qwen_tokenizer()
        .replace("<|quad_start|>", "<|startoftext|>")
        .replace("<|fim_prefix|>", "<img>")
        .replace("<|fim_middle|>", "<answer>")
        .replace("<|fim_suffix|>", "<recaption>");
    the_profile_builds_the_prompt_segment_by_segment(Model::chatml_with(&tokenizer));
}

#[test]
fn a_counting_loop_is_rescued() {
    let counting: String = (1..400).map(|number| format!("image_{number} 完整保留，")).collect();
    let a = MockBackend::new(Vllm)
        .script(Script { stride: 4, ..Script::of(format!("<think>\n{counting}")).running_out() });
    let (a, b) = (a.start(), scripted_backend(Script::of(story_with_reasoning())));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let answer = proxy.chat(streamed(json!({}))).stream();
    assert_eq!((answer.content().trim(), answer.rescued.as_deref()), (STORY, Some("loop")));
    assert!(!answer.choices[0].reasoning.contains("image_20"), "{answer:?}");
    proxy.expect_metric("loops_total", &["kind=counting", "level=suspect"], 1);
}
