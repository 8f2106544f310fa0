//! Only proof changes or ends an answer, and what would have finished is released as it came.

use plumbline_test_support::*;
use serde_json::json;

const COPY: &str = " The lamp burned all night.";

fn copies(count: usize) -> String {
    format!("It was dark.{}", COPY.repeat(count))
}

#[test]
fn repetition_that_ends_reaches_the_client_as_it_came() {
    let call = format!("<tool_call>log={}</tool_call>", json!({"file": checklist(90)}));
    let scripts = [
        Script::of(copies(120)),
        Script::of(format!("{} {STORY}", copies(120))).running_out(),
        Script::of(checklist(200)),
        Script::of(checklist(200)).running_out(),
        Script::of(format!("[\n{}]", "  0x00, 0x00, 0x00, 0x00,\n".repeat(300))),
        Script::of(call),
    ];
    let a = healthy_backend();
    for settings in ["", "guard.on_loop = 'stop'"] {
        let proxy = Proxy::in_front_of(&[&a], settings);
        for script in &scripts {
            a.set_script(script.clone());
            for (route, stream) in [CHAT, RESPONSES, MESSAGES].into_iter().flat_map(both_ways) {
                let change = json!({"stream": stream, "tools": tools(route), "max_tokens": 30_000});
                let reply = proxy.post(route, change);
                assert!(reply.body == a.last_call().sent, "{route} {:.40}", script.texts[0]);
            }
        }
        assert_eq!(proxy.metric("loops_total", &["level=proven"]), 0);
        assert!(proxy.metric("loops_total", &["level=certain"]) > 0);
    }
    assert!(!a.calls().iter().any(Call::is_nudged));
}

fn both_ways(route: &str) -> [(&str, bool); 2] {
    [(route, true), (route, false)]
}

#[test]
fn a_whole_answer_that_finished_stands_however_long_it_repeats() {
    let (a, b) = (scripted_backend(Script::of(copies(400))), healthy_backend());
    for settings in ["", "guard.on_loop = 'stop'"] {
        let proxy = Proxy::in_front_of(&[&a], settings);
        assert_eq!(proxy.chat(whole(json!({}))).body, a.last_call().sent);
    }
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
    a.set_script(Script::of(checklist(200)));
    assert_eq!(proxy.chat(whole(json!({}))).body, a.last_call().sent);
    assert_eq!(b.calls().len(), 1);
}

#[test]
fn a_loop_is_proven_by_its_token_limit_or_its_length() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "guard.on_loop = 'stop'");
    let endless = Script::of(copies(200)).fails_after(3000, Fault::Stall);
    for script in [Script::of(copies(12)).running_out(), endless] {
        a.set_script(script);
        let answer = proxy.chat(streamed(json!({}))).stream();
        assert_eq!(answer.content(), copies(1));
        assert_eq!(answer.choices[0].stop_reason.as_deref(), Some("plumbline:loop"));
    }
    proxy.expect_metric("loops_total", &["level=proven"], 2);
}

#[test]
fn a_series_flows_and_is_ended_only_after_64_kib() {
    let a = scripted_backend(Script::of(checklist(1600)).fails_after(2000, Fault::Stall));
    let proxy = Proxy::in_front_of(&[&a], "guard.nudge = false");
    let mut live = proxy.begin(streamed(json!({})));
    live.read_until("most of what was written", |reply| {
        reply.text().matches("data:").count() > 1980
    });
    a.resume();
    let answer = live.finish().stream();
    assert!((64 << 10..68 << 10).contains(&answer.content().len()), "{}", answer.content().len());
    assert_eq!(answer.choices[0].stop_reason.as_deref(), Some("plumbline:loop"));
}

#[test]
fn the_hold_covers_the_repeat_however_slow_the_backend() {
    let (a, b) = (scripted_backend(looping().fails_after(30, Fault::Stall)), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let mut live = proxy.begin(streamed(json!({})));
    live.until("\",\"");
    std::thread::sleep(std::time::Duration::from_millis(2500));
    a.resume();
    assert_eq!(live.finish().stream().content(), STORY);
    assert_eq!(b.last_call().prefix, BEFORE_LOOP);
}

#[test]
fn text_from_before_the_loop_survives_in_a_large_chunk() {
    let a = scripted_backend(Script { stride: 5000, ..Script::of(copies(40)).running_out() });
    let proxy = Proxy::in_front_of(&[&a], "guard.on_loop = 'stop'");
    for route in TEXT_APIS {
        assert_eq!(proxy.ask(route, json!({"stream": true})).content(), copies(1), "{route}");
    }
}

#[test]
fn an_ended_stream_is_the_start_of_its_text_wherever_its_chunks_end() {
    let text = format!("He is kind to all of them.{}", " She is kind to all of them.".repeat(20));
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "guard.on_loop = 'stop'");
    for stride in 1..12 {
        a.set_script(Script { stride, ..Script::of(&text).running_out() });
        let answer = proxy.chat(streamed(json!({}))).stream();
        let kept = answer.content();
        assert!(text.starts_with(kept) && kept.ends_with('.') && kept.len() < 90, "{kept}");
    }
}

#[test]
fn a_loop_after_a_series_costs_none_of_the_series() {
    let (series, last) = (checklist(80), "- On day 80, trim the wick and polish the lens.\n");
    let a = scripted_backend(Script::of(series.clone() + &last.repeat(12)).running_out());
    let proxy = Proxy::in_front_of(&[&a], "guard.nudge = false");
    for answer in [proxy.chat(streamed(json!({}))).stream(), proxy.chat(whole(json!({}))).whole()] {
        let kept = answer.content();
        assert!(kept.starts_with(series.trim_end()) && kept.len() < series.len() + 120, "{kept}");
    }
}

#[test]
fn a_loop_that_the_server_ended_is_cut_at_its_onset() {
    let a = scripted_backend(Script::of(copies(9)).fails_after(100, Fault::Finish("repetition")));
    let proxy = Proxy::in_front_of(&[&a], "guard.nudge = false");
    assert_eq!(proxy.chat(whole(json!({}))).whole().content(), copies(1));
}
