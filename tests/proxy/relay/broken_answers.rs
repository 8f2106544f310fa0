//! An answer that comes with HTTP 200 and is of no use is asked for again, and never edited.

use plumbline_test_support::*;
use serde_json::{Value, json};

const CALL: &str = "<tool_call>log={\"steps\":214}</tool_call>";
const APIS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];

fn each_way() -> impl Iterator<Item = (&'static str, bool)> {
    APIS.into_iter().flat_map(|route| [(route, true), (route, false)])
}

/// One strict tool, `log`, that takes a number of steps.
fn strict_tools(route: &str) -> Value {
    let schema = json!({"type": "object", "properties": {"steps": {"type": "integer"}}});
    match route {
        RESPONSES => {
            json!([{"type": "function", "name": "log", "parameters": schema, "strict": true}])
        }
        MESSAGES => json!([{"name": "log", "input_schema": schema, "strict": true}]),
        _ => {
            json!([{"type": "function", "function": {"name": "log", "parameters": schema, "strict": true}}])
        }
    }
}

#[test]
fn each_kind_is_moved_on_every_api() {
    let lost = "<function=log>\n<parameter=steps>\n214\n</parameter>\n</function>";
    let cases = [
        ("tool_call", "<tool_call>lag={\"steps\":214}</tool_call>".to_owned(), CALL),
        ("tool_call", "<tool_call>log={\"steps\":\"many\"}</tool_call>".into(), CALL),
        ("lost_call", lost.into(), CALL),
        ("lost_call", "{\"name\": \"log\", \"parameters\": {\"steps\": 214}}".into(), CALL),
        ("repeated_calls", CALL.repeat(4), CALL),
        ("markup", format!("{BEFORE_LOOP}<|eot_id|> and more"), STORY),
        ("empty", " ".into(), STORY),
        ("gibberish", format!("{BEFORE_LOOP} ca\u{fffd}ying o\u{fffd}l and a caf\u{fffd}."), STORY),
    ];
    let (a, b) = (healthy_backend(), healthy_backend());
    for (kind, broken, healthy) in cases {
        a.set_script(Script::of(&broken));
        b.set_script(Script::of(healthy));
        let direct = Proxy::in_front_of(&[&b], "");
        let proxy = Proxy::in_front_of(&[&a, &b], "admission.enabled = false");
        for (route, stream) in each_way() {
            let fields = json!({"stream": stream, "tools": strict_tools(route)});
            let (answer, expected) = (proxy.ask(route, fields.clone()), direct.ask(route, fields));
            assert_eq!(answer.rescued.as_deref(), Some("broken"), "{broken} {route} {stream}");
            assert_eq!(answer.text_of("log"), expected.text_of("log"));
            // A stream keeps the start of a word that went out before it turned out to be damaged.
            assert!(
                answer.content().trim() == expected.content() || (stream && kind == "gibberish")
            );
        }
        proxy.expect_metric("broken_answers_total", &["backend=a", &format!("kind={kind}")], 6);
        proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=broken"], 6);
    }
}

#[test]
fn the_first_stands_exactly_as_it_came_if_the_second_is_broken_too() {
    let a = scripted_backend(Script::of("<tool_call>lag={}</tool_call>"));
    let b = scripted_backend(Script::of("<tool_call>leg={}</tool_call>"));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (route, stream) in each_way() {
        let reply = proxy.post(route, json!({"stream": stream, "tools": tools(route)}));
        assert!(reply.body == a.last_call().sent && reply.header("x-plumbline-rescued").is_none());
    }
    proxy.expect_metric("failed_rescues_total", &["reason=broken_too"], 6);
    assert_eq!((a.call_count(), b.call_count()), (6, 6));
}

#[test]
fn a_lone_backend_is_asked_again_only_if_it_samples() {
    let a = scripted_backend(Script::of(""));
    let proxy = Proxy::in_front_of(&[&a], "");
    let cases = [(json!({}), 2), (json!({"temperature": 0}), 1), (json!({"seed": 7}), 1)];
    for (fields, asked) in cases {
        let before = a.call_count();
        assert_eq!(proxy.chat(whole(fields)).whole().content(), "");
        assert_eq!(a.call_count() - before, asked);
    }
}

#[test]
fn what_a_healthy_answer_can_have_is_left_alone() {
    let result = json!([
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "log", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]);
    let asks = json!([{"role": "user", "content": format!("{QUESTION} What is <|eot_id|>?")}]);
    let four_times = json!([{"role": "user", "content": format!("{QUESTION} Log it four times.")}]);
    let cases = [
        ("Llama ends a turn with `<|eot_id|>`:\n```\n<|eot_id|>\n<function=log>\n```", json!({})),
        ("It is <|eot_id|> that ends a turn.", json!({"messages": asks})),
        ("It was <s>red</s>, as Vec<T> and a <|> b show [SIC].", json!({})),
        ("", json!({"messages": result})),
        ("", json!({"stop": "\n"})),
        ("<tool_call>log={}</tool_call><tool_call>log={}</tool_call>", json!({})),
        (&CALL.repeat(4), json!({"messages": four_times})),
        ("{\"name\": \"Ada\", \"parameters\": 3}", json!({})),
        (
            "<tool_call>log={\"steps\": [1, 2, 3, 4, 5, 6, 7, 8]}</tool_call>",
            json!({"max_tokens": 22}),
        ),
    ];
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (text, fields) in cases {
        a.set_script(Script::of(text));
        let fields = merged(json!({"tools": tools(CHAT)}), fields);
        for request in [streamed(fields.clone()), whole(fields)] {
            assert!(proxy.chat(request).body == a.last_call().sent, "{text}");
        }
        assert_eq!((proxy.metric("broken_answers_total", &[]), b.call_count()), (0, 0), "{text}");
    }
}

#[test]
fn calls_that_the_request_forbids_or_demands_are_broken() {
    let named = json!({"type": "function", "function": {"name": "other"}});
    let two = format!("{CALL}<tool_call>log={{}}</tool_call>");
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "guard.checks.tool_call = 'observe'");
    let cases = [
        (CALL, json!({"tool_choice": named})),
        (STORY, json!({"tool_choice": "required"})),
        (&two, json!({"parallel_tool_calls": false})),
    ];
    for (count, (text, fields)) in (1..).zip(cases) {
        a.set_script(Script::of(text));
        proxy.chat(whole(merged(json!({"tools": tools(CHAT)}), fields))).whole();
        proxy.expect_metric("broken_answers_total", &["kind=tool_call"], count);
    }
    assert_eq!(a.call_count(), 3);
}

#[test]
fn a_schema_break_without_strict_and_polling_are_only_counted() {
    let (a, b) = (scripted_backend(Script::of(CALL)), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let mut lax = tools(CHAT);
    lax[0]["function"]["parameters"]["required"] = json!(["keeper"]);
    proxy.chat(whole(json!({"tools": lax}))).whole();
    proxy.expect_metric("broken_answers_total", &["kind=schema"], 1);

    let function = json!({"name": "log", "arguments": "{\"steps\": 214}"});
    let turn = [
        json!({"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}),
        json!({"role": "tool", "tool_call_id": "1", "content": "not yet"}),
    ];
    let mut messages = vec![json!({"role": "user", "content": QUESTION})];
    messages.extend(turn.iter().cycle().take(10).cloned());
    proxy.chat(whole(json!({"tools": tools(CHAT), "messages": messages}))).whole();
    proxy.expect_metric("broken_answers_total", &["kind=repeated_turns"], 1);
    proxy.expect_metric("first_attempts_total", &["outcome=ok"], 1);
    assert_eq!(b.call_count(), 0);
}

#[test]
fn text_that_is_not_the_json_that_was_asked_for_is_replaced_unless_it_has_gone_out() {
    let schema = json!({"type": "object", "required": ["steps"]});
    let format = json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}});
    let (a, b) = (healthy_backend(), scripted_backend(Script::of("{\"steps\": 214}")));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (text, streams) in [("Sure! {\"steps\": 214}", false), ("{\"stairs\": 214}", true)] {
        a.set_script(Script::of(text));
        assert_eq!(proxy.chat(whole(format.clone())).whole().content(), "{\"steps\": 214}");
        let streamed = proxy.chat(streamed(format.clone())).stream();
        assert_eq!(streamed.content(), if streams { text } else { "{\"steps\": 214}" });
    }
    proxy.expect_metric("broken_answers_total", &["kind=format"], 4);
}

#[test]
fn json_that_loops_is_finished_without_its_grammar_if_the_whole_is_valid() {
    let format = json!({"response_format": {"type": "json_object"}});
    for (ending, is_valid) in [("}", true), (" metres", false)] {
        let a = MockBackend::new(Vllm).script_by(move |call| match call.prefix.is_empty() {
            true => Script::looping("{\"name\": \"oak shelf\", \"width\": 1.2", "0"),
            false => Script::of(call.prefix.clone() + ending),
        });
        let a = a.start();
        let answer = Proxy::in_front_of(&[&a], "").chat(streamed(format.clone())).stream();
        assert!(a.last_call().body.get("response_format").is_none());
        assert_eq!(serde_json::from_str::<Value>(answer.content()).is_ok(), is_valid);
        assert!(answer.error.is_some() != is_valid && !answer.content().contains("metres"));
    }
}

#[test]
fn a_systematic_fault_is_named_and_no_longer_retried() {
    let a = scripted_backend(Script::of("<function=log></function>"));
    let proxy = Proxy::in_front_of(&[&a], "");
    for _ in 0..12 {
        proxy.chat(whole(json!({"tools": tools(CHAT)}))).whole();
    }
    assert!(a.call_count() <= 17, "{}", a.call_count());
    let told = plumbline().args(["status", "--admin", &proxy.admin]).output().unwrap().stdout;
    let expected = "On a, tool calls come as text in 100% of answers: is `--tool-call-parser` set";
    assert!(String::from_utf8(told).unwrap().contains(expected));
}

#[test]
fn a_rule_switches_a_kind_to_observe_or_off() {
    let (a, b) = (scripted_backend(Script::of("")), healthy_backend());
    let rule = |how| {
        format!(
            "[[rules]]\nwhen = 'headers[\"x-how\"] == \"{how}\"'\nguard.checks.empty = '{how}'\n"
        )
    };
    let proxy = Proxy::in_front_of(&[&a, &b], &(rule("observe") + &rule("off")));
    for how in ["off", "observe"] {
        assert!(proxy.chat_with(&[("x-how", how)], whole(json!({}))).body == a.last_call().sent);
    }
    assert_eq!((proxy.metric("broken_answers_total", &[]), b.call_count()), (1, 0));
}

#[test]
fn random_tokens_in_any_passage_are_replaced_from_where_they_began() {
    let soup = " qux尽头(EXIT byte_USARTPixel尥 useEffectities состав.Therm ]));zone 뉴스Widget \
        отдел_grid جديدListener 绿(Border yayın_PATHкласс ทีมAdapter 镜像.sprite בדיוקParser";
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "admission.enabled = false");
    for (open, close) in [("", ""), ("<think>", "</think>Done.")] {
        a.set_script(Script::of(format!("{open}{BEFORE_LOOP}{soup}")).running_out());
        b.set_script(Script::of(format!("{open}{STORY}{close}")));
        let answer = proxy.chat(streamed(json!({}))).stream();
        let text = if open.is_empty() { answer.content() } else { &answer.choices[0].reasoning };
        assert!(text.ends_with(&STORY[BEFORE_LOOP.len()..]) && !text.contains("Widget"), "{text}");
        assert_eq!(answer.rescued.as_deref(), Some("broken"));
    }
}

#[test]
fn the_tag_of_a_thought_is_markup_only_behind_a_reasoning_parser() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "guard.checks.markup = 'observe'");
    for (count, reasoning) in [(0, ""), (1, "Count the steps.")] {
        let message =
            json!({"role": "assistant", "reasoning": reasoning, "content": "So.</think>214"});
        let body = json!({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]});
        a.set_canned(Canned::whole(JSON, body.to_string()));
        proxy.chat_with(&[("x-canned", "1")], whole(json!({})));
        proxy.expect_metric("answers_total", &[], count + 1);
        assert_eq!(proxy.metric("broken_answers_total", &["kind=markup"]), count);
    }
}
