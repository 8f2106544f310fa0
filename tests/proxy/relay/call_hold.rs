//! A stream's tool calls wait for its finish, so that a bad one can be replaced.

use plumbline_test_support::*;
use serde_json::json;

const CALL: &str = "<tool_call>log={\"keeper\":\"old Tom of the north light\"}</tool_call>";

fn text() -> String {
    format!("{BEFORE_LOOP}{CALL}")
}

#[test]
fn a_held_call_that_is_cut_or_loops_is_replaced() {
    let looping = format!("{BEFORE_LOOP}<tool_call>log={{\"keeper\":\"young Ann,");
    let (a, b) = (healthy_backend(), scripted_backend(Script::of(text())));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let cut = Script::of(format!("{looping} who came later\"}}")).fails_after(30, Fault::Cut);
    for script in [cut, Script::looping(&looping, " and young Ann,")] {
        a.set_script(script);
        for route in [CHAT, RESPONSES, MESSAGES] {
            let answer = proxy.ask(route, json!({"stream": true, "tools": tools(route)}));
            assert_eq!(answer.text_of("log"), "{\"keeper\":\"old Tom of the north light\"}");
            assert_eq!(answer.content(), BEFORE_LOOP);
        }
    }
}

#[test]
fn calls_flow_once_their_time_is_up_or_if_no_second_answer_could_be_had() {
    for (settings, temperature) in
        [("guard.max_call_hold = '50ms'", 1), ("guard.max_call_hold = '1h'", 0)]
    {
        let a = scripted_backend(Script::of(text()).fails_after(30, Fault::Stall));
        let proxy = Proxy::in_front_of(&[&a], settings);
        let mut live =
            proxy.begin(streamed(json!({"tools": tools(CHAT), "temperature": temperature})));
        live.until("tool_calls");
        a.resume();
        assert!(live.finish().body == a.last_call().sent);
    }
}

#[test]
fn a_broken_call_that_has_gone_out_is_only_counted() {
    let a =
        scripted_backend(Script::of(text().replace("log=", "lag=")).fails_after(30, Fault::Stall));
    let b = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.max_call_hold = '50ms'");
    let mut live = proxy.begin(streamed(json!({"tools": tools(CHAT)})));
    live.until("tool_calls");
    a.resume();
    assert!(live.finish().body == a.last_call().sent && b.call_count() == 0);
    proxy.expect_metric("broken_answers_total", &["kind=tool_call"], 1);
}
