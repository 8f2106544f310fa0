//! What a loop leads to: a move, a nudge, an end, or only a count.

use plumbline_test_support::*;
use serde_json::json;

#[track_caller]
fn assert_ended_as_a_loop(answer: &ChatAnswer) {
    assert_eq!(answer.content(), BEFORE_LOOP);
    assert_eq!(answer.finish(), Some("length"));
    assert_eq!(answer.choices[0].stop_reason.as_deref(), Some("plumbline:loop"));
}

#[test]
fn failover_moves_the_answer_and_bills_only_what_was_delivered() {
    let a = MockBackend::new(Trtllm).script(looping().fails_after(400, Fault::Stall)).start();
    let b = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let request = streamed(json!({"stream_options": {"include_usage": true}}));
    let answer = proxy.chat(request.clone()).stream();
    assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")));
    assert_eq!((b.last_call().prefix.as_str(), b.last_call().is_nudged()), (BEFORE_LOOP, false));
    assert_eq!(answer.usage, b.chat(&request).stream().usage);
    wait_until("the looping request is aborted", || a.last_call().aborted);
    wait_until("its tokens are counted", || {
        proxy.metric("discarded_tokens_total", &["backend=a"]) > 0
    });

    a.set_script(looping());
    let answer = proxy.chat(whole(json!({}))).whole();
    assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")));
    proxy.expect_metric("loops_total", &["backend=a", "level=suspect"], 2);
    assert_eq!(proxy.metric("loops_total", &["backend=b"]), 0);
}

#[test]
fn a_false_alarm_costs_no_text() {
    let chorus =
        format!("{BEFORE_LOOP}{} carrying oil. {THOUGHT}", format!(" {BEFORE_LOOP}").repeat(4));
    for script in
        [Script::of(&chorus), Script::fails(Fault::Status(500)), Script::fails(Fault::Cut)]
    {
        let a = scripted_backend(Script::of(&chorus).fails_after(55, Fault::Stall));
        let b = healthy_backend();
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        b.set_script(script);
        let live = proxy.begin(streamed(json!({})));
        proxy.expect_metric("failed_rescues_total", &[], 1);
        a.resume();
        assert_eq!((live.finish().body, b.calls().len()), (a.last_call().sent, 1));
        // It was handed the first copy.
        assert_eq!(proxy.metric("loops_total", &["backend=b"]), 0);
    }
}

#[test]
fn a_slow_fallback_that_repeats_too_does_not_get_the_answer() {
    let a = scripted_backend(looping());
    let b = MockBackend::new(Vllm).script_by(|call| {
        let ends_clause = call.prefix.ends_with(',');
        looping().fails_after(if ends_clause { 5 } else { 0 }, Fault::Stall)
    });
    let b = b.start();
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.nudge = false");
    let live = proxy.begin(streamed(json!({})));
    wait_until("the fallback has begun to repeat", || {
        b.calls().iter().any(|it| !it.sent.is_empty())
    });
    b.resume();
    assert_eq!(live.finish().stream().finish(), Some("length"));
    assert_eq!(proxy.metric("failovers_total", &[]), 0);
}

#[test]
fn repetition_that_the_prompt_asks_for_is_no_loop() {
    let a = scripted_backend(Script::of("I will not forget the lamp.\n".repeat(40)));
    let b = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let prompt = format!("{QUESTION} Repeat \"I will not forget the lamp.\" 40 times.");
    let reply = proxy.chat(streamed(json!({"messages": [{"role": "user", "content": prompt}]})));
    assert_eq!((reply.body, b.calls().len()), (a.last_call().sent, 0));
}

#[test]
fn a_later_turn_of_a_long_conversation_may_ask_for_repetition_too() {
    let a = scripted_backend(Script::of("I will not forget the lamp.\n".repeat(40)));
    for mode in ["guard", "observe"] {
        let proxy = Proxy::in_front_of(&[&a], &format!("mode = '{mode}'"));
        for (ask, loops) in [("Repeat \"I will not forget the lamp.\" 40 times.", 0), ("Go on.", 1)]
        {
            let turns = [("user", QUESTION), ("assistant", PROSE), ("user", ask)];
            let messages = turns.map(|(role, text)| json!({"role": role, "content": text}));
            let reply = proxy.chat(streamed(json!({"messages": messages})));
            assert_eq!(reply.stream().content().matches("lamp").count(), 40);
            assert_eq!(proxy.metric("loops_total", &["level=suspect"]).min(1), loops);
        }
    }
}

#[test]
fn held_text_goes_out_after_max_hold() {
    let a = scripted_backend(Script::of("** Keeper **").fails_after(2, Fault::Stall));
    let proxy = Proxy::in_front_of(&[&a], "guard.max_hold = '50ms'");
    let mut live = proxy.begin(streamed(json!({})));
    live.until("\"*\"");
    a.resume();
    assert_eq!(live.finish().body, a.last_call().sent);
}

#[test]
fn a_lone_backend_is_nudged_once_under_another_request_id() {
    for dialect in [Vllm, Trtllm, Sglang, Llamacpp] {
        let a = loops_unless_nudged(dialect);
        let proxy = Proxy::in_front_of(&[&a], "");
        let answer = proxy.chat_with(&[("x-request-id", "r1")], streamed(json!({}))).stream();
        assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")));
        assert_eq!(a.calls()[1].prefix, BEFORE_LOOP);
        // The server may not have seen the first request end, and may refuse an id that is in use.
        assert_ne!(a.last_call().request.headers.get("x-request-id").unwrap(), "r1");
        assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
        proxy.expect_metric("failovers_total", &["from=a", "to=a", "method=nudge"], 2);

        a.set_script(looping());
        assert_ended_as_a_loop(&proxy.chat(streamed(json!({}))).stream());
        assert_ended_as_a_loop(&proxy.chat(whole(json!({}))).whole());
        assert_eq!(a.calls().len(), 12);
    }
}

#[test]
fn the_models_own_loop_is_moved_and_then_nudged() {
    let (a, b) = (loops_unless_nudged(Vllm), loops_unless_nudged(Llamacpp));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    // Its repeat of the opening might have been a fresh start, so it was asked to regenerate too.
    assert_eq!(Vec::from_iter(b.calls().iter().map(Call::is_nudged)), [false, false, true, false]);
}

#[test]
fn stop_and_a_failover_without_a_nudge_end_the_answer() {
    let (a, b) = (loops_unless_nudged(Vllm), healthy_backend());
    let model = Model::chatml();
    for proxy in [
        Proxy::in_front_of(&[&a, &b], "guard.on_loop = 'stop'"),
        Proxy::in_front_of(&[&a], "guard.nudge = false"),
    ] {
        let usage = json!({"stream_options": {"include_usage": true}});
        for answer in [proxy.chat(streamed(usage)).stream(), proxy.chat(whole(json!({}))).whole()] {
            assert_ended_as_a_loop(&answer);
            let billed = [a.last_call().ids.len(), model.encode(BEFORE_LOOP).len()];
            assert_eq!(answer.usage, Some(billed.map(|count| count as u64).into()));
        }
        proxy.expect_metric("answers_total", &["outcome=ended"], 2);
    }
    assert_eq!((a.calls().len(), b.calls().len()), (4, 0));
}

#[test]
fn observing_and_off_never_hold_or_alter_a_byte() {
    let cases = [
        ("guard.on_loop = 'observe'", 2),
        ("mode = 'observe'", 2),
        ("guard.on_loop = 'off'", 0),
        ("mode = 'bypass'", 0),
    ];
    for (settings, counted) in cases {
        let script = Script::looping("!!!!#", "!").fails_after(5, Fault::Stall);
        let (a, b) = (scripted_backend(script), healthy_backend());
        let proxy =
            Proxy::in_front_of(&[&a, &b], &format!("{settings}\nguard.stream_upstream = true"));
        let mut live = proxy.begin(streamed(json!({"max_tokens": 600})));
        live.until("\"#\"");
        a.resume();
        assert_eq!(live.finish().body, a.last_call().sent);
        assert_eq!(proxy.chat(whole(json!({}))).body, a.last_call().sent);
        proxy.expect_metric("loops_total", &["level=certain"], counted);
        assert!(b.calls().is_empty());
    }
}

#[test]
fn the_modes_observe_and_bypass_retry_nothing() {
    let (a, b) = (healthy_backend(), healthy_backend());
    for (mode, counted) in [("observe", 2), ("bypass", 0)] {
        let proxy = Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'"));
        a.set_script(Script::fails(Fault::Status(500)));
        assert_eq!(proxy.chat(whole(json!({}))).status, 500);
        a.set_script(Script::of(STORY).fails_after(3, Fault::EndEarly));
        assert_eq!(proxy.chat(streamed(json!({}))).body, a.last_call().sent);
        proxy.expect_metric("backend_failures_total", &["backend=a"], counted);
    }
    assert!(b.calls().is_empty());
}

#[test]
fn a_rule_turns_the_guard_off_for_the_requests_that_it_names() {
    let (a, b) = (scripted_backend(looping()), healthy_backend());
    let rule = "[[rules]]\nwhen = 'headers[\"x-team\"] == \"load\"'\nguard.on_loop = 'off'";
    let proxy = Proxy::in_front_of(&[&a, &b], rule);
    assert_eq!(proxy.chat_with(&[("x-team", "load")], whole(json!({}))).body, a.last_call().sent);
    assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
}

#[test]
fn vllms_own_detector_leads_to_the_same_failover() {
    let a = scripted_backend(looping().fails_after(16, Fault::Finish("repetition")));
    let b = MockBackend::new(Sglang).start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    assert_eq!(
        proxy.chat(whole(json!({"max_tokens": 16}))).whole().rescued.as_deref(),
        Some("loop")
    );
}

#[test]
fn only_the_choice_that_loops_is_moved_or_ended() {
    let texts = vec![THOUGHT.to_owned(), looping().texts.remove(0), THOUGHT.to_owned()];
    let a = scripted_backend(Script { texts, ..looping() });
    let b = MockBackend::new(Llamacpp).start();
    for (settings, second) in [("", STORY), ("guard.on_loop = 'stop'", BEFORE_LOOP)] {
        let answer =
            Proxy::in_front_of(&[&a, &b], settings).chat(streamed(json!({"n": 3}))).stream();
        let contents: Vec<&str> = answer.choices.iter().map(|choice| &*choice.content).collect();
        assert_eq!(contents, [THOUGHT, second, THOUGHT]);
    }
    assert_eq!(b.calls().len(), 1);
}

#[test]
fn a_loop_in_a_tool_call_or_in_json_is_regenerated_on_certainty_and_never_nudged() {
    let json = format!("{{\"tale\": \"Once, {BEFORE_LOOP} carrying oil\"}}");
    let cases = [
        (format!("<tool_call>log={json}</tool_call>"), json!({"tools": tools(CHAT)})),
        (json, json!({"response_format": {"type": "json_object"}})),
    ];
    let (a, b) = (healthy_backend(), MockBackend::new(Sglang).start());
    let settings = format!("{CALLS_FLOW}guard.checks.format = 'observe'");
    let proxy = Proxy::in_front_of(&[&a, &b], &settings);
    for (text, fields) in cases {
        let script =
            Script::looping(text.split_once(" carrying").unwrap().0, &format!(" {BEFORE_LOOP}"));
        a.set_script(script.clone());
        b.set_script(Script::of(&text));
        let request = streamed(fields);
        assert_eq!(proxy.chat(request.clone()).stream().choices, b.chat(&request).stream().choices);

        b.set_script(script);
        assert_eq!(proxy.chat(request).stream().error.unwrap()["code"], "loop");
    }
    assert!(!a.calls().iter().chain(&b.calls()).any(Call::is_nudged));
}

#[test]
fn a_backend_that_is_broken_from_its_first_token_shows_the_client_nothing() {
    let (a, b) = (MockBackend::new(Llamacpp).start(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (start, unit) in [("", "."), ("\n\n", "\u{FFFD}"), ("?! -", "\n"), ("*", " ,")] {
        a.set_script(Script::looping(start, unit));
        assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    }
    proxy.expect_metric("failovers_total", &["method=restart"], 4);
}

#[test]
fn tokens_without_text_are_a_loop_unless_a_parser_is_holding_them() {
    let mute = Script::looping("The keeper", "<|startoftext|>");
    let (a, b) = (scripted_backend(mute.clone()), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    proxy.expect_metric("loops_total", &["kind=empty", "level=suspect"], 1);

    // The parser sends nothing until it has the function's whole name.
    let long_name =
        format!("<tool_call>{}={{}}</tool_call>", format!("{STORY}{THOUGHT}").to_uppercase());
    let cases = [
        (long_name.as_str(), json!({"tools": tools(CHAT)})),
        (&long_name, json!({"tools": tools(CHAT), "return_token_ids": true})),
        (&STORY.to_uppercase(), json!({"stop": "x".repeat(140)})),
        (&mute.texts[0], json!({"ignore_eos": true})),
    ];
    for dialect in [Vllm, Trtllm] {
        let a = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a, &b], "guard.checks.tool_call = 'off'");
        for (text, fields) in &cases {
            a.set_script(Script::of(*text));
            let reply = proxy.chat(streamed(fields.clone()));
            assert!(reply.status == 400 || reply.body == a.last_call().sent, "{fields}");
        }
        assert_eq!(proxy.metric("loops_total", &[]), 0);
    }
}
