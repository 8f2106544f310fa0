//! `guard.stream_upstream`: whole answers that are streamed from the backend.

use plumbline_test_support::*;
use serde_json::json;

const SETTING: &str = "guard.stream_upstream = true";

#[test]
fn the_assembled_answer_is_the_one_that_the_server_gives_whole() {
    let calls = "Noted.<tool_call>log={\"a\": 1}</tool_call><tool_call>log={\"b\": 2}</tool_call>";
    for dialect in [Vllm, Trtllm, Sglang, Llamacpp] {
        let a = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a], SETTING);
        // Whether it is streamed: llama-server and SGLang refuse the last two in a stream.
        let mut cases = vec![
            (story_with_reasoning(), json!({"n": 2}), true),
            (THOUGHT.into(), json!({"logprobs": true, "max_tokens": 5}), true),
            (calls.into(), json!({"tools": tools(CHAT)}), true),
            (calls.into(), json!({"tools": tools(CHAT), "logprobs": true}), false),
        ];
        cases.extend(
            (dialect == Sglang).then(|| (STORY.into(), json!({"return_token_ids": true}), false)),
        );
        for (text, fields, is_streamed) in cases {
            a.set_script(Script::of(text));
            let request = whole(fields);
            let answer = proxy.chat(request.clone()).whole();
            assert_eq!(a.last_call().body["stream"] == true, is_streamed);
            let direct = a.chat(&request).whole();
            assert_eq!((answer.choices, answer.usage), (direct.choices, direct.usage));
        }
    }
}

#[test]
fn a_loop_is_stopped_before_the_backend_has_finished() {
    let a = scripted_backend(looping().fails_after(1500, Fault::Stall));
    let b = MockBackend::new(Llamacpp).start();
    let answer = Proxy::in_front_of(&[&a, &b], SETTING).chat(whole(json!({}))).whole();
    assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")));

    let proxy = Proxy::in_front_of(&[&a], &format!("{SETTING}\nguard.on_loop = 'stop'"));
    let answer = proxy.chat(whole(json!({}))).whole();
    assert_eq!((answer.content(), answer.finish()), (BEFORE_LOOP, Some("length")));
    wait_until("the request is aborted", || a.last_call().aborted);
}

#[test]
fn a_break_is_rescued_and_a_4xx_in_the_stream_goes_to_the_client() {
    let a = scripted_backend(Script::of(STORY).fails_after(5, Fault::Error));
    let b = MockBackend::new(Trtllm).start();
    let proxy = Proxy::in_front_of(&[&a, &b], SETTING);
    assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);

    let error = json!({"error": {"message": "the schema is invalid", "code": 400}});
    a.set_canned(Canned::split(EVENT_STREAM, format!("data: {error}\n\n"), 9));
    let reply = proxy.chat_with(&[("x-canned", "1")], whole(json!({})));
    assert_eq!((reply.status, reply.json()), (400, error));
    assert_eq!((reply.header("content-type"), b.calls().len()), (Some("application/json"), 1));
}

#[test]
fn an_answer_that_is_cut_after_its_finish_still_has_its_usage() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], SETTING);
    let healthy = proxy.chat(whole(json!({}))).whole();
    let events = String::from_utf8(a.last_call().sent).unwrap().matches("\n\n").count();
    a.cut_after_events(Some(events - 2));
    let answer = proxy.chat(whole(json!({}))).whole();
    assert_eq!(answer.content(), STORY);
    assert_eq!(answer.usage.map(|(prompt, _)| prompt), healthy.usage.map(|(prompt, _)| prompt));
}

#[test]
fn a_request_that_is_sent_again_as_it_came_skips_the_backend_that_failed_it() {
    let (a, b) = (scripted_backend(Script::fails(Fault::Status(500))), healthy_backend());
    b.set_canned(Canned::stream(EVENT_STREAM, ["data: unheard of\n\ndata: [DONE]\n\n"]));
    let proxy = Proxy::in_front_of(&[&a, &b], SETTING);
    proxy.chat_with(&[("x-canned", "1")], whole(json!({})));
    let asked = b.requests().iter().filter(|seen| seen.headers.contains_key("x-canned")).count();
    assert_eq!((a.call_count(), asked), (1, 2));
    proxy.expect_metric("failovers_total", &[], 1);
}
