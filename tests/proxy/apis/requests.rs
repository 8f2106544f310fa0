//! What the proxy makes of a responses or messages request.

use serde_json::json;

use super::{BOTH, MESSAGES, RESPONSES, ask, proxy_for, saying, tools};
use crate::support::{QUESTION, STORY, Script, StandIn, Trtllm};

#[test]
fn a_request_without_a_chat_form_is_regenerated_on_its_own_route() {
    let (a, b) = (saying(Script::of(STORY)), saying(Script::of(STORY)));
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
    a.state().cut_after = Some(9);
    for route in BOTH {
        let answer = ask(
            &proxy,
            route,
            json!({"stream": true, "tools": [{"type": "web_search", "name": "web"}]}),
        );
        assert_eq!(answer.content(), STORY);
        let (path, sent) = b.state().requests.last().cloned().unwrap();
        assert_eq!((&*path, sent["store"] == false), (route, route == RESPONSES));
    }
    proxy.expect("failovers_total", &["method=regenerate"], 2);
}

#[test]
fn an_agents_history_reaches_the_fallback_as_the_same_chat() {
    let (a, b) = (saying(Script::of(STORY)), StandIn::new(Trtllm).start());
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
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
        assert_eq!(ask(&proxy, route, changes).content(), STORY);
        let sent = b.last_call().body;
        assert_eq!((&sent["messages"], &sent["tools"]), (&chat, &crate::support::tools()));
        assert_eq!(sent["cache_salt"], "mine");
    }
}

#[test]
fn rules_see_the_facts_of_every_api() {
    let (a, b) = (saying(Script::of(STORY)), saying(Script::of(STORY)));
    let rule = "[[rules]]\nname = 'agents'\nwhen = 'tools == 1 && temperature < 0.5 && prompt_bytes > 20'\nbackends = ['b']";
    let proxy = proxy_for(&[a.url(), b.url()], 1, rule);
    for route in BOTH {
        ask(&proxy, route, json!({"tools": tools(route), "temperature": 0}));
        ask(&proxy, route, json!({"tools": tools(route)}));
    }
    proxy.expect("answers_total", &["backend=a"], 2);
    proxy.expect("answers_total", &["backend=b"], 2);
}

#[test]
fn a_request_of_very_many_values_is_relayed_unguarded() {
    let a = saying(Script::of(STORY));
    let proxy = proxy_for(&[a.url()], 1, "");
    for route in BOTH {
        for metadata in [json!(vec![0; 1 << 19]), json!("0,".repeat(1 << 19))] {
            assert_eq!(ask(&proxy, route, json!({"metadata": metadata})).content(), STORY);
        }
    }
    proxy.expect("answers_total", &[], 2);
}
