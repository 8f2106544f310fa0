//! Answers that spell a control token, letter by letter, before they are cut.

use plumbline_test_support::*;
use serde_json::{Value, json};

const SPELT: &str = "The keeper wrote <|im_end|> and";

/// Cuts a stream after `delta`, and gives the request that the fallback got, and its method.
fn rescue(
    b: MockBackend,
    has_model: bool,
    route: &str,
    fields: Value,
    delta: Value,
) -> (Call, String) {
    let settings = if has_model { b.model.config() } else { String::new() };
    let (a, b) = (healthy_backend(), b.start());
    let proxy = Proxy::in_front_of(&[&a, &b], &(settings + "guard.checks.markup = 'observe'"));
    let choice = json!({"index": 0, "text": delta["content"], "delta": delta});
    a.set_canned(Canned::stream(
        EVENT_STREAM,
        [format!("data: {}\n\n", json!({"choices": [choice]}))],
    ));
    let body = request(route, merged(fields, json!({"stream": true})));
    proxy.send("POST", route, &[("x-canned", "1")], body.to_string());
    let call = b.calls().remove(0);
    let method = match (call.prefix.is_empty(), call.is_forced) {
        (true, _) => "regenerate",
        (false, true) if route == CHAT => "ids",
        (false, _) if call.request.json()["prompt"].is_array() => "ids",
        (false, _) => "prefill",
    };
    (call, method.to_owned())
}

fn method(dialect: Dialect, has_model: bool, fields: Value, text: &str) -> String {
    rescue(MockBackend::new(dialect), has_model, CHAT, fields, json!({"content": text})).1
}

fn count(model: &Model, ids: &[u32], token: &str) -> usize {
    let token = model.encode(token);
    ids.iter().filter(|&&id| [id] == token[..]).count()
}

#[test]
fn by_ids_it_stays_text_and_the_reasoning_tags_stay_tokens() {
    let plain = std::fs::read_to_string(Model::chatml().path().join("tokenizer.json")).unwrap();
    let mut all_special: Value = plain.parse().unwrap();
    for token in all_special["added_tokens"].as_array_mut().unwrap() {
        token["special"] = true.into();
    }
    for tokenizer in [plain, all_special.to_string()] {
        let model = Model::chatml_with(&tokenizer);
        let b = MockBackend::new(Vllm).with(|b| b.model = model.clone());
        let delta = json!({"reasoning": "Say <|im_start|> first", "content": SPELT});
        let (call, method) = rescue(b, true, CHAT, json!({}), delta);
        assert!(method == "ids" && model.decode(&call.ids).ends_with(SPELT), "{call:?}");
        let counts = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"];
        assert_eq!(counts.map(|token| count(&model, &call.ids, token)), [2, 1, 1, 1]);
    }
}

#[test]
fn a_completion_by_ids_keeps_it_as_text_and_any_other_is_regenerated() {
    let (model, prompt) = (Model::chatml(), format!("{QUESTION}{ANSWER_LABEL}"));
    let rescue = |has_model, prompt: Value, text: &str| {
        let (fields, delta) = (json!({"prompt": prompt}), json!({"content": text}));
        rescue(MockBackend::new(Vllm), has_model, COMPLETIONS, fields, delta).0.request.json()["prompt"].take()
    };
    let ids = json!(model.encode(&prompt));
    let sent: Vec<u32> = serde_json::from_value(rescue(true, ids.clone(), SPELT)).unwrap();
    assert!(model.decode(&sent).ends_with(SPELT) && count(&model, &sent, "<|im_end|>") == 0);
    assert_eq!(rescue(false, ids.clone(), SPELT), ids);
    for has_model in [true, false] {
        assert_eq!(rescue(has_model, json!(prompt), SPELT), prompt);
        let begun = json!(format!("{prompt}<|im_"));
        assert_eq!(rescue(has_model, begun.clone(), "end|> and"), begun);
    }
}

#[test]
fn it_is_never_handed_over_as_an_open_message() {
    // By the model's tokenizer, by the backend's, and by its shape alone.
    for (dialect, has_model) in [(Llamacpp, true), (Vllm, false), (Trtllm, false)] {
        assert_eq!(method(dialect, has_model, json!({}), SPELT), "regenerate", "{dialect:?}");
        let markup = "The keeper wrote <div>, Vec<String> and [OK]";
        assert_eq!(method(dialect, has_model, json!({}), markup), "prefill", "{dialect:?}");
    }
    // Only the backend knows that one of these is a token of its model, and the other isn't.
    assert_eq!(method(Vllm, false, json!({}), "The keeper wrote <recaption>"), "regenerate");
    assert_eq!(method(Vllm, false, json!({}), "The keeper wrote [INST]"), "prefill");
}

#[test]
fn where_it_may_have_been_the_token_the_answer_is_regenerated() {
    let fields = json!({"skip_special_tokens": false});
    assert_eq!(method(Vllm, true, fields.clone(), SPELT), "regenerate");
    assert_eq!(method(Vllm, true, fields, "The keeper"), "ids");
}
