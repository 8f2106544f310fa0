//! What the proxy makes of a responses or messages request.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_request_without_a_chat_form_is_regenerated_on_its_own_route() {
    let (a, b) = (scripted_backend(Script::of(STORY)), scripted_backend(Script::of(STORY)));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.cut_after_events(Some(9));
    for route in BLOCK_APIS {
        let answer = proxy.ask(route, json!({"stream": true, "of_our_own": 1}));
        assert_eq!(answer.content(), STORY);
        let sent = b.last_call().request;
        assert_eq!((sent.route(), sent.json()["store"] == false), (route, route == RESPONSES));
    }
    proxy.expect_metric("failovers_total", &["method=regenerate"], 2);
}

#[test]
fn an_agents_history_reaches_the_fallback_as_the_same_chat() {
    let (a, b) = (scripted_backend(Script::of(STORY)), MockBackend::new(Trtllm).start());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.crash();
    let messages = json!({"system": [{"type": "text", "text": "Be brief."}], "messages": [
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Look.", "signature": "x"},
            {"type": "text", "text": "Wait."},
            {"type": "tool_use", "id": "1", "name": "log", "input": {"n": 1}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Done."}]},
    ]});
    let responses = json!({"instructions": "Be brief.", "input": [
        {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "1", "name": "log", "arguments": "{\"n\":1}"},
        {"type": "function_call_output", "call_id": "1", "output": "Done."},
    ]});
    let call = json!({"id": "1", "type": "function", "function": {"name": "log", "arguments": "{\"n\":1}"}});
    let chat = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": "Done.", "tool_call_id": "1"},
    ]);
    for (route, mut changes) in [(MESSAGES, messages), (RESPONSES, responses)] {
        changes["tools"] = tools(route);
        changes["cache_salt"] = json!("mine");
        assert_eq!(proxy.ask(route, changes).content(), STORY);
        let sent = b.last_call().body;
        assert_eq!((&sent["messages"], &sent["tools"]), (&chat, &tools(CHAT)));
        assert_eq!(sent["cache_salt"], "mine");
    }
}

#[test]
fn rules_see_the_facts_of_every_api() {
    let (a, b) = (scripted_backend(Script::of(STORY)), scripted_backend(Script::of(STORY)));
    let rule = "[[rules]]\nname = 'agents'\nwhen = 'tools == 1 && temperature < 0.5 && prompt_bytes > 20'\nbackends = ['b']";
    let proxy = Proxy::in_front_of(&[&a, &b], rule);
    for route in BLOCK_APIS {
        proxy.ask(route, json!({"tools": tools(route), "temperature": 0}));
        proxy.ask(route, json!({"tools": tools(route)}));
    }
    proxy.expect_metric("answers_total", &["backend=a"], 2);
    proxy.expect_metric("answers_total", &["backend=b"], 2);
}

#[test]
fn a_request_of_very_many_values_is_relayed_unguarded() {
    let a = scripted_backend(Script::of(STORY));
    let proxy = Proxy::in_front_of(&[&a], "");
    for route in BLOCK_APIS {
        for metadata in [json!(vec![0; 1 << 19]), json!("0,".repeat(1 << 19))] {
            assert_eq!(proxy.ask(route, json!({"metadata": metadata})).content(), STORY);
        }
    }
    proxy.expect_metric("answers_total", &[], 2);
}
