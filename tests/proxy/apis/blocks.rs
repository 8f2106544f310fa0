//! Responses and messages are guarded and rescued as chat is.

use serde_json::json;

use super::front::Front;
use super::{
    BOTH, CALLS, COMPLETIONS, MESSAGES, RESPONSES, ask, post, proxy_for, request, saying, tools,
};
use crate::support::{
    BEFORE_LOOP, CHAT, Canned, Fault, Llamacpp, Model, Proxy, STORY, Script, StandIn, THOUGHT,
    Trtllm, Vllm, looping, thoughtful, whole,
};

/// It loops unless it is nudged.
fn stubborn() -> Front {
    Front::of(
        StandIn::new(Vllm)
            .decides(|call| if call.is_nudged() { Script::of(STORY) } else { looping() }),
    )
}

#[test]
fn a_healthy_answer_is_relayed_byte_for_byte_and_counted_under_its_route() {
    let a = saying(Script::of(thoughtful() + CALLS));
    for mode in ["guard", "observe"] {
        let proxy = proxy_for(&[a.url()], 1, &format!("mode = '{mode}'"));
        for route in [COMPLETIONS, RESPONSES, MESSAGES] {
            for stream in [true, false] {
                let changes = json!({"stream": stream, "tools": tools(route), "new": [1.0]});
                assert_eq!(post(&proxy, route, changes.clone()).text(), a.state().sent);
                assert_eq!(
                    a.state().requests.last(),
                    Some(&(route.into(), request(route, changes)))
                );
            }
            proxy.expect("requests_total", &[&route.replace("/v1/", "route=")], 2);
        }
        proxy.expect("answers_total", &["outcome=complete"], 6);
        proxy.expect("first_attempts_total", &["outcome=ok"], 6);
    }
}

#[test]
fn a_stream_that_is_cut_after_any_event_ends_as_if_it_had_not_been() {
    let model = Model::chatml();
    let brief = "<think>\nA short tale.\n</think>\n\nHe kept the lamp.";
    for (text, settings) in
        [(brief.to_owned(), model.config()), (brief.to_owned() + CALLS, String::new())]
    {
        let (a, b) =
            (saying(Script::of(&*text)), StandIn::new(Vllm).says(Script::of(&*text)).start());
        let proxy = proxy_for(&[a.url(), b.url()], 1, &settings);
        for route in BOTH {
            let mut changes = json!({"stream": true});
            if text.contains(CALLS) {
                changes["tools"] = tools(route);
            }
            a.state().cut_after = None;
            let whole = ask(&proxy, route, changes.clone());
            let events = a.state().sent.matches("\n\n").count();
            for count in 0..events {
                a.state().cut_after = Some(count);
                let answer = ask(&proxy, route, changes.clone());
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
        let method = if settings.is_empty() { "method=regenerate" } else { "method=ids" };
        assert!(proxy.metric("failovers_total", &[method]) > 0);
    }
}

#[test]
fn a_loop_moves_to_a_fallback_whether_or_not_that_has_the_route() {
    let a = saying(looping());
    let (with, without) =
        (saying(Script::of(STORY)), [Trtllm, Llamacpp].map(|kind| StandIn::new(kind).start()));
    for fallback in [with.url(), without[0].url(), without[1].url()] {
        for upstream in [false, true] {
            let proxy = proxy_for(
                &[a.url(), fallback.clone()],
                1,
                &format!("guard.stream_upstream = {upstream}"),
            );
            for (route, stream) in
                BOTH.into_iter().flat_map(|route| [(route, true), (route, false)])
            {
                let answer = ask(&proxy, route, json!({"stream": stream}));
                assert_eq!((&*answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")));
                assert!(
                    answer.ran_to_its_end() && answer.usage.0 > 0 && answer.usage.1 > 0,
                    "{answer:?}"
                );
            }
            proxy.expect("first_attempts_total", &["backend=a", "outcome=loop"], 4);
        }
    }
}

#[test]
fn a_fallback_without_the_route_stands_in_for_a_backend_that_is_down() {
    let a = saying(Script::of(STORY));
    let b = StandIn::new(Trtllm).says(Script::of(thoughtful() + CALLS)).start();
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
    a.crash();
    for (route, stream) in BOTH.into_iter().flat_map(|route| [(route, true), (route, false)]) {
        let answer = ask(&proxy, route, json!({"stream": stream, "tools": tools(route)}));
        let texts: Vec<&str> = answer.blocks.iter().map(|(_, text)| text.trim()).collect();
        assert_eq!(texts, [THOUGHT, STORY, "{\"keeper\":\"上海\"}", "{\"steps\":214}"]);
        assert_eq!(answer.usage.0, b.last_call().ids.len() as u64);
        assert_eq!(answer.finish, if route == MESSAGES { "tool_use" } else { "completed" });
    }
}

#[test]
fn a_lone_backend_is_nudged_and_a_loop_that_stays_is_ended() {
    let a = stubborn();
    for settings in
        ["", "guard.nudge = false", "guard.on_loop = 'stop'\nguard.stream_upstream = true"]
    {
        let proxy = proxy_for(&[a.url()], 1, settings);
        for (route, stream) in BOTH.into_iter().flat_map(|route| [(route, true), (route, false)]) {
            let answer = ask(&proxy, route, json!({"stream": stream}));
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
    let (a, b) = (saying(Script::of("<|startoftext|>".repeat(200))), saying(Script::of(STORY)));
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
    for (route, stream) in BOTH.into_iter().flat_map(|route| [(route, true), (route, false)]) {
        assert_eq!(ask(&proxy, route, json!({"stream": stream})).content(), STORY);
    }
    proxy.expect("loops_total", &["kind=empty", "level=suspect"], 4);
}

#[test]
fn tokens_that_the_client_is_not_shown_are_no_loop() {
    let a = StandIn::new(Vllm).start();
    let proxy = Proxy::before(&[&a], "");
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
        let (content_type, body) = ("application/json".into(), body.to_string());
        a.can(Canned { status: 200, content_type, body: body.clone().into(), piece: usize::MAX });
        let asked = match route {
            CHAT => whole(json!({"include_reasoning": false})),
            _ => request(route, json!({})),
        };
        assert_eq!(
            proxy.send("POST", route, &[("x-canned", "yes")], &asked.to_string()).text(),
            body
        );
    }
    assert_eq!(proxy.metric("loops_total", &[]), 0);
}

#[test]
fn limits_and_stop_strings_cover_the_whole_answer() {
    let (a, b) = (saying(Script::of(STORY)), StandIn::new(Vllm).start());
    let proxy = proxy_for(&[a.url(), b.url()], 1, &Model::chatml().config());
    for (route, limit) in [(RESPONSES, "max_output_tokens"), (MESSAGES, "max_tokens")] {
        a.state().cut_after = None;
        let whole = ask(&proxy, route, json!({"stream": true, limit: 12}));
        a.state().cut_after = Some(8);
        let answer = ask(&proxy, route, json!({"stream": true, limit: 12}));
        assert_eq!((answer.content(), answer.usage), (whole.content(), whole.usage));
        assert!(answer.was_cut_short());
    }
    let answer = ask(&proxy, MESSAGES, json!({"stream": true, "stop_sequences": ["Ships"]}));
    assert_eq!(answer.content(), STORY.split("Ships").next().unwrap());
}

#[test]
fn a_message_that_its_server_gave_up_on_is_finished_elsewhere() {
    let a = saying(Script::of(STORY).fails_after(5, Fault::Finish("abort")));
    let b = saying(Script::of(STORY));
    let proxy = proxy_for(&[a.url(), b.url()], 1, "");
    for stream in [true, false] {
        let answer = ask(&proxy, MESSAGES, json!({"stream": stream}));
        assert_eq!((&*answer.content(), answer.rescued.as_deref()), (STORY, Some("error")));
    }
}
