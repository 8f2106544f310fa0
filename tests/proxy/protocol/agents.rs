//! The requests of coding agents: deferred tools, namespaces, custom tools and inline system messages.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn codex_tools() -> Value {
    let function =
        |name| json!({"type": "function", "name": name, "parameters": {"type": "object"}});
    json!([
        function("exec_command"),
        {"type": "namespace", "name": "goals", "tools": [function("create_goal")]},
        {"type": "custom", "name": "apply_patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
        {"type": "web_search"},
    ])
}

/// The items of the event that ends a response.
fn output_of(reply: &Reply) -> Value {
    let last = reply.text().lines().rfind(|line| line.starts_with("data: ")).unwrap().to_owned();
    serde_json::from_str::<Value>(&last[6..]).unwrap()["response"]["output"].take()
}

#[test]
fn a_continuations_calls_come_back_in_their_namespace_and_kind() {
    let calls = r#"<tool_call>goals__create_goal={"n":1}</tool_call><tool_call>apply_patch={"input":"+a \"b\"\n"}</tool_call>"#;
    let script = Script::of(format!("{STORY}{calls}"));
    let (a, b) = (scripted_backend(script.clone()), scripted_backend(script));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.cut_after_events(Some(9));
    let output = output_of(&proxy.post(RESPONSES, json!({"stream": true, "tools": codex_tools()})));
    assert_eq!(output[0]["content"][0]["text"], STORY);
    let named = ["type", "namespace", "name", "arguments"].map(|field| &output[1][field]);
    assert_eq!(named, ["function_call", "goals", "create_goal", "{\"n\":1}"]);
    let custom = ["type", "name", "input"].map(|field| &output[2][field]);
    assert_eq!(custom, ["custom_tool_call", "apply_patch", "+a \"b\"\n"]);
    proxy.expect_metric("failovers_total", &["method=prefill"], 1);
    assert_eq!(proxy.metric("broken_answers_total", &[]), 0);
}

#[test]
fn a_namespaces_call_that_is_cut_after_it_went_out_is_regenerated() {
    let script = Script::of(r#"<tool_call>goals__create_goal={"keeper":"old Tom"}</tool_call>"#);
    let (a, b) = (scripted_backend(script.clone()), scripted_backend(script));
    let proxy = Proxy::in_front_of(&[&a, &b], CALLS_FLOW);
    a.cut_after_events(Some(8));
    let output = output_of(&proxy.post(RESPONSES, json!({"stream": true, "tools": codex_tools()})));
    assert_eq!(
        [&output[0]["namespace"], &output[0]["arguments"]],
        ["goals", r#"{"keeper":"old Tom"}"#]
    );
}

#[test]
fn deferred_tools_and_inline_system_messages_go_on_as_vllm_has_them() {
    let tool =
        |name| json!({"name": name, "input_schema": {"type": "object"}, "defer_loading": true});
    let found = json!([{"type": "tool_reference", "tool_name": "Read"}]);
    let messages = json!([
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "ToolSearch", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]},
        {"role": "system", "content": "Be brief."},
    ]);
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.cut_after_events(Some(9));
    let fields =
        json!({"stream": true, "messages": messages, "tools": [tool("Read"), tool("Edit")]});
    assert_eq!(proxy.ask(MESSAGES, fields).content(), STORY);
    let Call { body, prefix, .. } = b.last_call();
    assert!(!prefix.is_empty() && body["messages"][3]["role"] == "system");
    assert_eq!(
        [0, 1].map(|at| body["tools"][at]["function"]["defer_loading"] == true),
        [false, true]
    );
}

#[test]
fn an_answer_about_an_image_goes_on_with_the_image() {
    let url = png(56, 56)["image_url"]["url"].take();
    let data = url.as_str().unwrap().split_once(',').unwrap().1;
    let source = json!({"type": "base64", "media_type": "image/png", "data": data});
    let requests = [
        (RESPONSES, "input", json!({"type": "input_image", "image_url": url}), "input_text"),
        (MESSAGES, "messages", json!({"type": "image", "source": source}), "text"),
    ];
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.cut_after_events(Some(9));
    for (route, field, image, text) in requests {
        let turn = json!({"role": "user", "content": [{"type": text, "text": QUESTION}, image]});
        assert_eq!(proxy.ask(route, json!({"stream": true, field: [turn]})).content(), STORY);
        let Call { images, prefix, .. } = b.last_call();
        assert!(images == 1 && !prefix.is_empty(), "{route}");
    }
}

#[test]
fn a_response_that_the_guard_ends_is_never_completed() {
    let a = scripted_backend(looping());
    let text =
        Proxy::in_front_of(&[&a], "").post(RESPONSES, json!({"stream": true})).text().to_owned();
    assert!(
        text.contains("event: response.incomplete") && !text.contains("event: response.completed")
    );
}

#[test]
fn a_request_with_tools_has_its_prompt_checked() {
    let a = MockBackend::new(Vllm).with(|a| a.after_message = "\n").start();
    let proxy = Proxy::in_front_of(&[&a], &Model::chatml().config());
    let of_probes = proxy.metric("prompt_mismatches_total", &[]);
    for route in BLOCK_APIS {
        proxy.ask(route, json!({"tools": tools(route)}));
    }
    proxy.expect_metric("prompt_mismatches_total", &[], of_probes + 2);
}
