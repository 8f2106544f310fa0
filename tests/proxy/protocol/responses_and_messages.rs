//! Responses and messages are guarded and rescued as chat is.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn a_healthy_answer_is_relayed_byte_for_byte_and_counted_under_its_route() {
    let a = scripted_backend(Script::of(story_with_reasoning() + TOOL_CALLS));
    for mode in ["guard", "observe"] {
        let proxy = Proxy::in_front_of(&[&a], &format!("mode = '{mode}'"));
        for route in [COMPLETIONS, RESPONSES, MESSAGES] {
            for stream in [true, false] {
                let changes = json!({"stream": stream, "tools": tools(route), "new": [1.0]});
                assert_eq!(proxy.post(route, changes.clone()).body, a.last_call().sent);
                let seen = a.last_call().request;
                assert_eq!((seen.route(), seen.json()), (route, request(route, changes)));
            }
            proxy.expect_metric("requests_total", &[&route.replace("/v1/", "route=")], 2);
        }
        proxy.expect_metric("answers_total", &["outcome=complete"], 6);
        proxy.expect_metric("first_attempts_total", &["outcome=ok"], 6);
    }
}

#[test]
fn a_stream_that_is_cut_after_any_event_ends_as_if_it_had_not_been() {
    let model = Model::chatml();
    let brief = "<think>\nA short tale.\n</think>\n\nHe kept the lamp.";
    for (text, settings) in [
        (brief.to_owned(), model.config()),
        (brief.to_owned() + TOOL_CALLS, String::new()),
        (brief.to_owned() + TOOL_CALLS, CALLS_FLOW.into()),
    ] {
        let (a, b) = (
            scripted_backend(Script::of(&*text)),
            MockBackend::new(Vllm)
                .with(|b| b.serves_only_chat = true)
                .script(Script::of(&*text))
                .start(),
        );
        let proxy = Proxy::in_front_of(&[&a, &b], &settings);
        for route in BLOCK_APIS {
            let mut changes = json!({"stream": true});
            if text.contains(TOOL_CALLS) {
                changes["tools"] = tools(route);
            }
            a.cut_after_events(None);
            let whole = proxy.ask(route, changes.clone());
            let events = String::from_utf8(a.last_call().sent).unwrap().matches("\n\n").count();
            for count in 0..events {
                a.cut_after_events(Some(count));
                let answer = proxy.ask(route, changes.clone());
                for kind in ["reasoning", "content", "log"] {
                    assert_eq!(
                        answer.text_of(kind).trim(),
                        whole.text_of(kind).trim(),
                        "{route} {count}"
                    );
                }
                assert_eq!(
                    (&answer.finish, answer.usage.0),
                    (&whole.finish, whole.usage.0),
                    "{route} {count}"
                );
                assert!(
                    answer.usage.1.abs_diff(whole.usage.1) <= 3,
                    "{route} {count} {answer:?} {whole:?}"
                );
                let lacks_only_its_stop = route == MESSAGES && count + 1 == events;
                assert_eq!(answer.rescued.is_none(), lacks_only_its_stop, "{route} {count}");
            }
        }
        let method = match &*settings {
            "" => "method=prefill",
            CALLS_FLOW => "method=regenerate",
            _ => "method=ids",
        };
        assert!(proxy.metric("failovers_total", &[method]) > 0);
    }
}

#[test]
fn a_loop_moves_to_a_fallback_whether_or_not_that_has_the_route() {
    let a = scripted_backend(looping());
    let (with, without) = (
        scripted_backend(Script::of(STORY)),
        [Trtllm, Llamacpp].map(|kind| MockBackend::new(kind).start()),
    );
    for fallback in [&with, &without[0], &without[1]] {
        for upstream in [false, true] {
            let proxy =
                Proxy::in_front_of(&[&a, fallback], &format!("guard.stream_upstream = {upstream}"));
            for (route, stream) in
                BLOCK_APIS.into_iter().flat_map(|route| [(route, true), (route, false)])
            {
                let answer = proxy.ask(route, json!({"stream": stream}));
                assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")));
                assert!(
                    answer.ran_to_its_end() && answer.usage.0 > 0 && answer.usage.1 > 0,
                    "{answer:?}"
                );
            }
            proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=loop"], 4);
        }
    }
}

#[test]
fn a_fallback_without_the_route_takes_over_from_a_backend_that_is_down() {
    let a = scripted_backend(Script::of(STORY));
    let b =
        MockBackend::new(Trtllm).script(Script::of(story_with_reasoning() + TOOL_CALLS)).start();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    a.crash();
    for (route, stream) in BLOCK_APIS.into_iter().flat_map(|route| [(route, true), (route, false)])
    {
        let answer = proxy.ask(route, json!({"stream": stream, "tools": tools(route)}));
        let texts: Vec<&str> = answer.blocks.iter().map(|(_, text)| text.trim()).collect();
        assert_eq!(texts, [THOUGHT, STORY, "{\"keeper\":\"上海\"}", "{\"steps\":214}"]);
        assert_eq!(answer.usage.0, b.last_call().ids.len() as u64);
        assert_eq!(answer.finish, if route == MESSAGES { "tool_use" } else { "completed" });
    }
}

#[test]
fn a_lone_backend_is_nudged_and_a_loop_that_stays_is_ended() {
    let a = loops_unless_nudged(Vllm);
    for settings in
        ["", "guard.nudge = false", "guard.on_loop = 'stop'\nguard.stream_upstream = true"]
    {
        let proxy = Proxy::in_front_of(&[&a], settings);
        for (route, stream) in
            BLOCK_APIS.into_iter().flat_map(|route| [(route, true), (route, false)])
        {
            let answer = proxy.ask(route, json!({"stream": stream}));
            let content = answer.content();
            assert!(
                content.starts_with(BEFORE_LOOP) && content.len() < 2000 && answer.usage.0 > 0,
                "{answer:?}"
            );
            if settings.is_empty() {
                assert!(
                    content.ends_with("his lamp burned.") && answer.ran_to_its_end(),
                    "{answer:?}"
                );
            } else {
                assert!(
                    answer.was_cut_short() && answer.json["plumbline"]["ended"] == "loop",
                    "{answer:?}"
                );
                assert!(stream || content == BEFORE_LOOP, "{content}");
            }
        }
    }
}

#[test]
fn tokens_without_text_are_caught_though_they_have_no_events() {
    let (a, b) = (
        scripted_backend(Script::of("<|startoftext|>".repeat(200))),
        scripted_backend(Script::of(STORY)),
    );
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for (route, stream) in BLOCK_APIS.into_iter().flat_map(|route| [(route, true), (route, false)])
    {
        assert_eq!(proxy.ask(route, json!({"stream": stream})).content(), STORY);
    }
    proxy.expect_metric("loops_total", &["kind=empty", "level=suspect"], 4);
}

#[test]
fn tokens_that_the_client_is_not_shown_are_no_loop() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "");
    let usage = json!({"input_tokens": 9, "output_tokens": 500, "output_tokens_details": {"reasoning_tokens": 500}});
    let choices =
        json!([{"message": {"role": "assistant", "content": null}, "finish_reason": "length"}]);
    for (route, body) in [
        (RESPONSES, json!({"id": "1", "status": "incomplete", "output": [], "usage": usage})),
        (
            MESSAGES,
            json!({"content": [{"type": "redacted_thinking"}], "stop_reason": "max_tokens", "usage": usage}),
        ),
        (CHAT, json!({"choices": choices, "usage": {"completion_tokens": 500}})),
    ] {
        let body = body.to_string();
        a.set_canned(Canned::stream(JSON, [body.clone()]));
        let asked = match route {
            CHAT => whole(json!({"include_reasoning": false})),
            _ => request(route, json!({})),
        };
        assert_eq!(
            proxy.send("POST", route, &[("x-canned", "yes")], asked.to_string()).text(),
            body
        );
    }
    assert_eq!(proxy.metric("loops_total", &[]), 0);
}

#[test]
fn limits_and_stop_strings_cover_the_whole_answer() {
    let (a, b) = (scripted_backend(Script::of(STORY)), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], &Model::chatml().config());
    for (route, limit) in [(RESPONSES, "max_output_tokens"), (MESSAGES, "max_tokens")] {
        a.cut_after_events(None);
        let whole = proxy.ask(route, json!({"stream": true, limit: 12}));
        a.cut_after_events(Some(8));
        let answer = proxy.ask(route, json!({"stream": true, limit: 12}));
        assert_eq!((answer.content(), answer.usage), (whole.content(), whole.usage));
        assert!(answer.was_cut_short());
    }
    let answer = proxy.ask(MESSAGES, json!({"stream": true, "stop_sequences": ["Ships"]}));
    assert_eq!(answer.content(), STORY.split("Ships").next().unwrap());
}

#[test]
fn a_message_that_its_server_gave_up_on_is_finished_elsewhere() {
    let a = scripted_backend(Script::of(STORY).fails_after(5, Fault::Finish("abort")));
    let b = scripted_backend(Script::of(STORY));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    for stream in [true, false] {
        let answer = proxy.ask(MESSAGES, json!({"stream": stream}));
        assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("error")));
    }
}
