//! Where one backend's text meets the next one's.

use plumbline_test_support::*;
use serde_json::{Value, json};

const CALLS: &str = "Noting it.<tool_call>log={\"keeper\": \"climbed\", \"steps\": 214}</tool_call>\
                     <tool_call>log={\"lamp\": \"burned\"}</tool_call>";
const OBJECT: &str = "{\"keeper\": \"climbed\", \"steps\": 214}";

/// A backend to be cut, its fallback, and the proxy.
struct Pair {
    a: RunningBackend,
    b: RunningBackend,
    proxy: Proxy,
}

impl Pair {
    fn new(a: Dialect, b: MockBackend, has_model: bool) -> Self {
        let model = if has_model { b.model.config() } else { String::new() } + CALLS_FLOW;
        let (a, b) = (MockBackend::new(a).start(), b.start());
        let proxy = Proxy::in_front_of(&[&a, &b], &(model + "guard.retry_burst = 1000"));
        Self { a, b, proxy }
    }

    #[track_caller]
    fn cut(&self, text: &str, after: usize, fields: Value) -> ChatAnswer {
        self.a.set_script(Script::of(text).fails_after(after, Fault::Cut));
        self.b.set_script(Script::of(text));
        self.proxy.chat(streamed(fields)).stream()
    }

    /// Cuts `text` after each of `steps`. The client must get what it gets without a cut.
    #[track_caller]
    fn cut_each(&self, text: &str, steps: impl IntoIterator<Item = usize>, fields: Value) {
        let ChatAnswer { choices: expected, .. } = self.cut(text, usize::MAX, fields.clone());
        for after in steps {
            let mut got = self.cut(text, after, fields.clone()).choices;
            for (got, expected) in got.iter_mut().zip(&expected) {
                // Until the client has seen reasoning, either name will do.
                got.reasoning_field = expected.reasoning_field;
            }
            assert_eq!(
                got,
                expected,
                "after {after}: {:?}",
                self.b.calls().pop().map(|call| call.body)
            );
        }
    }
}

/// Where the cuts fall that matter in [`story_with_reasoning`]: around its tags, spaces and characters.
fn cuts() -> impl Iterator<Item = usize> {
    [0..5, 15..28, 33..52].into_iter().flatten()
}

#[test]
fn with_a_model_an_answer_goes_on_by_ids_wherever_the_server_takes_them() {
    for (a, b) in [(Trtllm, Vllm), (Llamacpp, Trtllm), (Vllm, Sglang)] {
        let pair = Pair::new(a, MockBackend::new(b), true);
        pair.cut_each(&story_with_reasoning(), cuts(), json!({}));
        assert!(pair.b.last_call().is_forced);
        assert_eq!(pair.proxy.metric("failovers_total", &["method=prefill"]), 0);
        assert_eq!(pair.proxy.metric("failovers_total", &["method=regenerate"]), 0);
    }
}

#[test]
fn without_a_model_it_goes_on_as_an_open_message() {
    for (a, b) in [(Sglang, Vllm), (Edgellm, Trtllm), (Trtllm, Sglang), (Vllm, Llamacpp)] {
        let pair = Pair::new(a, MockBackend::new(b), false);
        pair.cut_each(&story_with_reasoning(), cuts(), json!({}));
        assert!(!pair.b.last_call().prefix.is_empty());
        // trtllm-serve can't show that an open thought would have the right prompt.
        assert_eq!(pair.proxy.metric("failovers_total", &["method=regenerate"]) > 0, b == Trtllm);
    }
}

#[test]
fn a_release_that_ignores_ids_is_found_out_by_the_probe() {
    let pair = Pair::new(Vllm, MockBackend::new(Vllm).with(|b| b.ignores_ids = true), true);
    assert_eq!(pair.cut(STORY, 3, json!({})).content(), STORY);
    pair.proxy.expect_metric("failovers_total", &["method=prefill"], 1);
}

#[test]
fn an_unknown_server_is_handed_an_open_message_only_if_the_probe_saw_it_continue_one() {
    for (dialect, method) in [(Vllm, "method=prefill"), (Edgellm, "method=regenerate")] {
        let pair = Pair::new(Vllm, MockBackend::new(dialect).with(|b| b.owner = "acme"), false);
        assert_eq!(pair.cut(STORY, 3, json!({})).content(), STORY);
        pair.proxy.expect_metric("failovers_total", &[method], 1);
    }
}

#[test]
fn a_server_that_cannot_continue_regenerates_and_must_say_the_same() {
    let pair = Pair::new(Vllm, MockBackend::new(Edgellm), true);
    pair.cut_each(&story_with_reasoning(), cuts(), json!({}));

    pair.a.set_script(cut_after(3));
    pair.b.set_script(Script::of("The keeper slept."));
    let answer = pair.proxy.chat(streamed(json!({}))).stream();
    assert_eq!((answer.content(), answer.error.is_some()), ("The keeper climbed", true));
    pair.proxy.expect_metric("failed_rescues_total", &["reason=diverged"], 1);
}

#[test]
fn a_server_that_refuses_the_open_message_regenerates() {
    let a = scripted_backend(cut_after(3));
    let b = MockBackend::new(Llamacpp).script_by(|call| match call.prefix.as_str() {
        "" => Script::of(STORY),
        _ => Script::fails(Fault::Status(400)),
    });
    let b = b.start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    proxy.expect_metric("failovers_total", &["method=regenerate"], 1);
}

#[test]
fn reasoning_keeps_the_name_that_the_client_first_saw() {
    for (a, b, field) in [(Vllm, Trtllm, "reasoning"), (Trtllm, Vllm, "reasoning_content")] {
        let answer =
            Pair::new(a, MockBackend::new(b), false).cut(&story_with_reasoning(), 5, json!({}));
        let choice = &answer.choices[0];
        assert_eq!((choice.reasoning.trim(), choice.reasoning_field), (THOUGHT, Some(field)));
    }
}

#[test]
fn a_parser_that_always_starts_inside_reasoning_is_corrected() {
    let pair =
        Pair::new(Vllm, MockBackend::new(Trtllm).with(|b| b.starts_in_reasoning = true), true);
    pair.cut_each(&story_with_reasoning(), cuts(), json!({}));
    // It would pass a tool call on as text, since its tool parser reads content only.
    let text = format!("<think>\n{THOUGHT}\n</think>\n\n{CALLS}");
    pair.cut_each(&text, 18..26, json!({"tools": tools(CHAT)}));
}

#[test]
fn tags_stay_in_the_text_of_a_client_whose_server_has_no_parser() {
    let a = MockBackend::new(Vllm).with(|a| a.parses_reasoning = false);
    let a = a.script(Script::of(story_with_reasoning()).fails_after(5, Fault::Cut)).start();
    let b = scripted_backend(Script::of(story_with_reasoning()));
    let answer = Proxy::in_front_of(&[&a, &b], "").chat(streamed(json!({}))).stream();
    assert_eq!(answer.content(), story_with_reasoning());
}

#[test]
fn text_that_lags_for_a_stop_string_is_taken_up_at_a_token_boundary() {
    for has_model in [true, false] {
        let pair = Pair::new(Vllm, MockBackend::new(Sglang), has_model);
        pair.cut_each(STORY, 0..30, json!({"stop": ["quietly below", "never"]}));
        pair.cut_each(STORY, 0..4, json!({"stop": "zzz"}));
        pair.cut_each(&story_with_reasoning(), 15..28, json!({"stop": "zzz"}));
    }
}

#[test]
fn a_stop_string_that_spans_the_seam_ends_the_answer() {
    let pair = Pair::new(Llamacpp, MockBackend::new(Vllm), false);
    // This server sends the first half of the stop string, as one that matches by tokens does.
    let event = json!({"id": "1", "object": "chat.completion.chunk", "model": MODEL,
        "choices": [{"index": 0, "delta": {"role": "assistant", "content": "The keeper climbed 214"}}]});
    pair.a.set_canned(Canned::split(EVENT_STREAM, format!("data: {event}\n\n"), 9));
    let answer = pair.proxy.chat_with(&[("x-canned", "1")], streamed(json!({"stop": "4 steps"})));
    let answer = answer.stream();
    assert_eq!((answer.content(), answer.finish()), ("The keeper climbed 214", Some("stop")));
}

#[test]
fn a_tool_call_is_regenerated_and_keeps_its_id() {
    let pair = Pair::new(Vllm, MockBackend::new(Trtllm), true);
    let fields = json!({"tools": tools(CHAT)});
    pair.cut_each(CALLS, (0..60).step_by(2), fields.clone());

    pair.a.set_script(Script::of(CALLS).fails_after(25, Fault::Cut));
    pair.b.set_script(Script::of(CALLS.replace("keeper", "warden")));
    let answer = pair.proxy.chat(streamed(fields)).stream();
    assert!(answer.error.is_some() && OBJECT.starts_with(&answer.choices[0].calls[0].1));
}

#[test]
fn constrained_json_is_regenerated_under_its_grammar() {
    let pair = Pair::new(Sglang, MockBackend::new(Vllm), true);
    let fields = json!({"response_format": {"type": "json_object"}});
    pair.cut_each(OBJECT, 0..16, fields.clone());
    assert_eq!(pair.b.last_call().body["response_format"], fields["response_format"]);
    pair.cut_each(&format!("<think>\n{THOUGHT}\n</think>\n\n{OBJECT}"), 14..26, fields);
}

#[test]
fn each_token_has_its_logprob_once() {
    for (b, has_model) in [(Vllm, true), (Vllm, false), (Trtllm, false)] {
        let pair = Pair::new(Vllm, MockBackend::new(b), has_model);
        for after in (0..40).step_by(if has_model { 2 } else { 1 }) {
            let answer = pair.cut(STORY, after, json!({"logprobs": true}));
            let spelt = answer.choices[0].logprobs.concat();
            assert_eq!(String::from_utf8_lossy(&spelt), STORY, "after {after}");
        }
    }
}

#[test]
fn usage_and_max_tokens_cover_the_whole_answer() {
    for (b, has_model) in [(Vllm, true), (Llamacpp, false), (Trtllm, false), (Edgellm, false)] {
        let pair = Pair::new(Vllm, MockBackend::new(b), has_model);
        let reasoned = story_with_reasoning();
        // With no tokenizer anywhere, chunks are counted, and a tag that a parser took has none.
        let cases = [(STORY, 1000), (STORY, 10), (&reasoned, 30)];
        for (text, most) in cases.into_iter().take(if b == Trtllm { 2 } else { 3 }) {
            let fields = json!({"max_tokens": most, "stream_options": {"include_usage": true}});
            let uncut = pair.cut(text, usize::MAX, fields.clone());
            for after in [0, 3, 8] {
                let answer = pair.cut(text, after, fields.clone());
                assert_eq!(answer.usage, uncut.usage, "{b:?} after {after} of {most}");
                assert_eq!((answer.content(), answer.finish()), (uncut.content(), uncut.finish()));
            }
        }
        assert_eq!(pair.cut(STORY, 4, json!({})).usage, None);
    }
}

#[test]
fn every_choice_of_a_cut_stream_is_finished_with_a_seed_of_its_own() {
    let pair = Pair::new(Vllm, MockBackend::new(Edgellm), false);
    let fields = json!({"n": 3, "seed": 7, "stream_options": {"include_usage": true}});
    let (uncut, answer) =
        (pair.cut(STORY, usize::MAX, fields.clone()), pair.cut(STORY, 10, fields));
    assert_eq!((answer.choices, answer.usage), (uncut.choices, uncut.usage));
    let seeds: Value = pair.b.calls().iter().map(|call| call.body["seed"].clone()).collect();
    assert_eq!(seeds, json!([7, 8, 9]));
}

#[test]
fn the_clients_own_prefill_is_kept() {
    for has_model in [true, false] {
        let messages = json!([
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": "The keeper"},
        ]);
        let fields = json!({"messages": messages, "continue_final_message": true, "add_generation_prompt": false});
        let answer = Pair::new(Vllm, MockBackend::new(Sglang), has_model).cut(STORY, 5, fields);
        assert_eq!(Some(answer.content()), STORY.strip_prefix("The keeper"));
    }
}
