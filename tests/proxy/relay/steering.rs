//! A proven loop is steered from its onset for a few tokens, and only a sound result is delivered.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_penalty_covers_only_the_bridge() {
    let a = loops_unless_nudged(Vllm);
    let proxy = Proxy::in_front_of(&[&a], "");
    let direct = healthy_backend().chat(&whole(json!({}))).whole().usage;
    for (route, stream) in TEXT_APIS.into_iter().flat_map(|route| [(route, true), (route, false)]) {
        let before = a.call_count();
        let usage = (stream && route == CHAT).then(|| json!({"include_usage": true}));
        let answer = proxy.ask(route, json!({"stream": stream, "stream_options": usage}));
        assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")), "{route}");
        assert!(answer.ran_to_its_end() && answer.json["plumbline"]["ended"].is_null());
        assert!(route != CHAT || answer.usage.1.abs_diff(direct.unwrap().1) <= 1);

        let calls = a.calls();
        let [_, bridge, rest] = &calls[before..] else {
            panic!("{route}: {}", calls.len() - before)
        };
        assert_eq!((&*bridge.prefix, bridge.is_nudged()), (BEFORE_LOOP, true));
        assert!(bridge.body["max_tokens"].as_u64().unwrap() <= 16);
        assert!(rest.prefix.len() > BEFORE_LOOP.len() && !rest.is_nudged());
    }
}

#[test]
fn a_whole_answer_is_steered_out_of_its_reasoning_and_into_a_call() {
    let healthy = format!("<think>\n{STORY}\n</think>\n\n{TOOL_CALLS}");
    let looping = Script::looping(&format!("<think>\n{BEFORE_LOOP}"), &format!(" {BEFORE_LOOP}"));
    let a = MockBackend::new(Vllm).script_by(move |call| {
        let is_led = call.is_nudged() || !looping.texts[0].starts_with(&call.prefix);
        if is_led { Script::of(&healthy) } else { looping.clone() }
    });
    let a = a.start();
    let proxy = Proxy::in_front_of(&[&a], "");
    for route in [CHAT, RESPONSES, MESSAGES] {
        let answer = proxy.ask(route, json!({"tools": tools(route)}));
        let texts = answer.blocks.iter().map(|(_, text)| text.trim()).filter(|it| !it.is_empty());
        let expected = [STORY, "{\"keeper\":\"上海\"}", "{\"steps\":214}"];
        assert_eq!(texts.collect::<Vec<_>>(), expected, "{route}");
        assert!(answer.ran_to_its_end(), "{answer:?}");
    }
}

#[test]
fn a_continuation_that_loops_again_is_dropped_whole() {
    let again =
        Script::looping(&format!("{BEFORE_LOOP} carrying oil and a lamp."), " He sat down.");
    let a = MockBackend::new(Vllm)
        .script_by(move |call| if call.prefix.is_empty() { looping() } else { again.clone() });
    let a = a.start();
    let proxy = Proxy::in_front_of(&[&a], "");
    for answer in [proxy.chat(streamed(json!({}))).stream(), proxy.chat(whole(json!({}))).whole()] {
        assert_eq!((answer.content(), answer.rescued.as_deref()), (BEFORE_LOOP, None));
    }
    proxy.expect_metric("answers_total", &["outcome=ended"], 2);
}

#[test]
fn the_loop_is_aborted_before_its_backend_is_asked_again() {
    let a = MockBackend::new(Vllm).script_by(|call| match call.prefix.is_empty() {
        true => Script::looping(BEFORE_LOOP, "!").fails_after(400, Fault::Stall),
        false => Script::fails(Fault::Queue),
    });
    let a = a.start();
    let proxy = Proxy::in_front_of(&[&a], "");
    let _live = proxy.begin(streamed(json!({})));
    wait_until(
        "the second request waits, and the first is gone",
        || matches!(&a.calls()[..], [first, _] if first.aborted),
    );
}

#[test]
fn copies_that_the_client_has_are_not_handed_on() {
    let a = loops_unless_nudged(Vllm);
    let proxy = Proxy::in_front_of(&[&a], "guard.max_hold = '0s'");
    let answer = proxy.chat(streamed(json!({}))).stream();
    assert!(answer.content().len() > 4096);
    assert!(a.calls()[1].prefix.len() < BEFORE_LOOP.len() * 3, "{}", a.calls()[1].prefix);
}

#[test]
fn an_answer_that_still_loops_at_its_end_is_not_marked_rescued() {
    let series = Script::of(format!("{STORY}\n{}", checklist(80))).running_out();
    // The series comes only once the fallback has taken over.
    let (a, b) =
        (scripted_backend(looping()), scripted_backend(series.fails_after(100, Fault::Stall)));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let live = proxy.begin(streamed(json!({})));
    proxy.expect_metric("failovers_total", &[], 1);
    b.resume();
    assert_eq!(live.finish().stream().rescued, None);
    proxy.expect_metric("answers_total", &["outcome=complete"], 1);
}
