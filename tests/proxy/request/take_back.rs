//! What Plumbline has added to a request is taken back if the server refuses it.

use plumbline_test_support::*;
use serde_json::json;

const CALL: &str = "<tool_call>log={}</tool_call>";

#[test]
fn ids_beside_a_chosen_tool_are_taken_back_once_for_that_shape() {
    let a = MockBackend::new(Trtllm).script(Script::of(CALL)).start();
    let proxy =
        Proxy::in_front_of(&[&a], &(Model::chatml().config() + "canonicalize.mode = 'enforce'"));
    let chosen = json!({"tools": tools(CHAT), "tool_choice": {"type": "function", "function": {"name": "log"}}});
    let sent = || a.requests_to(CHAT).iter().filter(|body| body["tool_choice"].is_object()).count();
    for (request, total) in [(whole(chosen.clone()), 2), (streamed(chosen), 3)] {
        assert!(proxy.chat(request.clone()).body == a.last_call().sent);
        assert_eq!((a.last_call().body, sent()), (request, total));
    }
    proxy.chat(whole(json!({"tools": tools(CHAT)}))).whole();
    assert!(a.last_call().is_forced);
    assert_eq!(proxy.metric("prompt_mismatches_total", &[]), 0);
}

#[test]
fn a_request_that_is_refused_as_it_came_too_teaches_nothing() {
    let a = scripted_backend(Script::fails(Fault::Status(400)));
    let proxy =
        Proxy::in_front_of(&[&a], &(Model::chatml().config() + "canonicalize.mode = 'enforce'"));
    assert_eq!((proxy.chat(whole(json!({}))).status, a.call_count()), (400, 2));
    a.set_script(Script::of(STORY));
    proxy.chat(whole(json!({}))).whole();
    assert!(a.last_call().is_forced);
}

#[test]
fn a_stream_of_ours_is_taken_back_too_and_never_leaks_a_stop_string() {
    let a = MockBackend::new(Trtllm).script_by(|call| match call.body["stream"] == true {
        true => Script::fails(Fault::Status(400)),
        false => Script::of(STORY),
    });
    let a = a.start();
    let proxy = Proxy::in_front_of(&[&a], "guard.stream_upstream = true");
    for (fields, total) in [(json!({"stop": "zz"}), 1), (json!({}), 3), (json!({}), 4)] {
        assert_eq!((proxy.chat(whole(fields)).whole().content(), a.call_count()), (STORY, total));
    }
}

#[test]
fn forced_ids_start_trtllm_serves_parser_where_the_prompt_ends() {
    let server = MockBackend::new(Trtllm).with(|it| it.starts_in_reasoning = true);
    let template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
        <|im_start|>assistant\n<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}";
    server.model.write("chat_template.jinja", template);
    let settings =
        server.model.config() + "canonicalize.mode = 'enforce'\nadmission.enabled = false";
    let a = server.script_by(|call| Script::of(call.prefix.clone() + STORY)).start();
    let answer =
        Proxy::in_front_of(&[&a], &settings).chat(whole(json!({"reasoning_effort": "none"})));
    assert!(a.last_call().is_forced && answer.whole().content() == STORY);
}

#[test]
fn a_request_moves_to_trtllm_serve_without_what_it_refuses() {
    let (a, b) = (healthy_backend(), MockBackend::new(Trtllm).start());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.crash();
    let mut offered = tools(CHAT);
    offered[0]["function"]["defer_loading"] = json!(true);
    let messages = json!([{"role": "user", "content": QUESTION}, {"role": "developer", "content": "Be brief."}]);
    let fields = json!({
        "top_k": null, "min_p": null, "n": null, "tool_choice": null, "reasoning_effort": "minimal",
        "stream_options": {"include_obfuscation": false}, "tools": offered, "messages": messages,
    });
    assert_eq!(proxy.chat(streamed(fields)).stream().content(), STORY);
    assert_eq!(
        b.last_call().body["messages"][0],
        json!({"role": "system", "content": "Be brief."})
    );
}

#[test]
fn what_only_one_server_honours_stays_with_it() {
    let gpt_oss = MockBackend::new(Trtllm).with(|it| it.name = "openai/gpt-oss-20b");
    let cases = [
        (Sglang, MockBackend::new(Vllm), json!({"stop_regex": "\\d"})),
        (Sglang, MockBackend::new(Vllm), json!({"extra_key": "tenant"})),
        (Vllm, MockBackend::new(Trtllm), json!({"chat_template": "x"})),
        (Vllm, gpt_oss, json!({"cache_salt": "tenant"})),
    ];
    for (first, second, fields) in cases {
        let (a, b) = (MockBackend::new(first).start(), second.start());
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        a.crash();
        assert_eq!((proxy.chat(whole(fields)).status, b.call_count()), (502, 0));
    }
}
