//! A backend that is marked down while its requests are silent. No timeout is set here.

use std::thread::scope;

use plumbline_test_support::*;
use serde_json::json;

/// Each is a script that falls silent, and whether the request is streamed.
fn silences() -> [(Script, bool); 3] {
    [(stalling(), true), (Script::fails(Fault::Queue), true), (stalling(), false)]
}

/// Asks every text API at once, and runs `meanwhile` once `backend` has all the requests.
fn ask_all(
    proxy: &Proxy,
    stream: bool,
    backend: &RunningBackend,
    meanwhile: impl FnOnce(),
) -> [Answer; 4] {
    scope(|threads| {
        let asking = TEXT_APIS
            .map(|route| threads.spawn(move || proxy.ask(route, json!({"stream": stream}))));
        wait_until("every request is open", || backend.call_count() >= TEXT_APIS.len());
        meanwhile();
        asking.map(|thread| thread.join().unwrap())
    })
}

/// Side by side, since each spends seconds waiting for health checks.
fn for_each_silence(check: impl Fn(RunningBackend, bool) + Sync) {
    scope(|threads| {
        for (script, stream) in silences() {
            let check = &check;
            threads.spawn(move || check(scripted_backend(script), stream));
        }
    });
}

#[track_caller]
fn assert_all_tell_the_story(answers: [Answer; 4], are_rescued: bool) {
    for answer in answers {
        let seen = (answer.content(), answer.ran_to_its_end(), answer.rescued.is_some());
        assert_eq!(seen, (STORY, true, are_rescued), "{answer:?}");
    }
}

fn silent_requests_move_when_health(health: Health) {
    for_each_silence(|a, stream| {
        let b = healthy_backend();
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        assert_all_tell_the_story(ask_all(&proxy, stream, &a, || a.set_health(health)), true);
        wait_until("the first requests are aborted", || a.calls().iter().all(|call| call.aborted));
        proxy.expect_metric("answers_total", &["outcome=rescued"], 4);
    });
}

#[test]
fn silent_requests_move_once_their_backends_health_check_fails() {
    silent_requests_move_when_health(Health::Fails);
}

#[test]
fn silent_requests_move_once_their_backends_health_check_hangs_too() {
    silent_requests_move_when_health(Health::Hangs);
}

#[test]
fn a_backend_that_only_looked_down_keeps_its_answers_if_it_goes_on_first() {
    for_each_silence(|a, stream| {
        let b = scripted_backend(Script::fails(Fault::Queue));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        let answers = ask_all(&proxy, stream, &a, || {
            a.set_health(Health::Fails);
            wait_until("the fallback is asked", || b.call_count() >= TEXT_APIS.len());
            a.resume();
        });
        assert_all_tell_the_story(answers, false);
        wait_until("the second requests are aborted", || b.calls().iter().all(|call| call.aborted));
        proxy.expect_metric("answers_total", &["backend=a", "outcome=complete"], 4);
    });
}

#[test]
fn a_lone_backend_that_looks_down_keeps_its_requests() {
    for_each_silence(|a, stream| {
        let proxy = Proxy::in_front_of(&[&a], "");
        let answers = ask_all(&proxy, stream, &a, || {
            a.set_health(Health::Fails);
            proxy.wait_for_states(&["down"]);
            // By the proxy's own clock, this is several times what a move would have waited.
            let enough = a.requests_to("/health").len() + 12;
            wait_until("it has been down a while", || a.requests_to("/health").len() >= enough);
            a.resume();
        });
        assert_all_tell_the_story(answers, false);
        assert_eq!(a.call_count(), TEXT_APIS.len());
    });
}

#[test]
fn a_loop_is_not_sent_to_a_frozen_fallback_that_is_down() {
    let (a, b) = (loops_unless_nudged(Vllm), scripted_backend(Script::fails(Fault::Queue)));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    b.set_health(Health::Fails);
    proxy.wait_for_states(&["healthy", "down"]);
    for stream in [true, false] {
        let answer = proxy.ask(CHAT, json!({"stream": stream}));
        assert_eq!((answer.content(), answer.rescued.as_deref()), (STORY, Some("loop")));
        assert_eq!(b.call_count(), 0);
    }
}

#[test]
fn a_loops_rescue_leaves_a_frozen_fallback_once_that_is_down() {
    for stream in [false, true] {
        let (a, b) = (loops_unless_nudged(Vllm), scripted_backend(Script::fails(Fault::Queue)));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        assert_all_tell_the_story(
            ask_all(&proxy, stream, &b, || b.set_health(Health::Fails)),
            true,
        );
        wait_until("the fallback's requests are aborted", || {
            b.calls().iter().all(|call| call.aborted)
        });
    }
}

#[test]
fn a_fallback_that_froze_too_is_asked_again_once_it_is_back() {
    for_each_silence(|a, stream| {
        let b = scripted_backend(Script::fails(Fault::Queue));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        let answers = ask_all(&proxy, stream, &a, || {
            a.set_health(Health::Fails);
            wait_until("the fallback is asked", || b.call_count() >= TEXT_APIS.len());
            b.set_health(Health::Fails);
            wait_until("it is given up", || b.calls().iter().all(|call| call.aborted));
            b.set_script(Script::of(STORY));
            b.set_health(Health::Passes);
        });
        assert_all_tell_the_story(answers, true);
    });
}

#[test]
fn a_request_goes_back_to_a_backend_that_has_recovered_if_its_fallback_freezes() {
    for_each_silence(|b, stream| {
        let a = healthy_backend();
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        a.crash();
        let answers = ask_all(&proxy, stream, &b, || {
            a.come_up();
            b.set_health(Health::Fails);
        });
        for answer in answers {
            assert_eq!((answer.content(), answer.ran_to_its_end()), (STORY, true));
        }
    });
}

#[test]
fn an_answer_whose_backend_freezes_after_its_finish_is_closed() {
    let choice = json!({"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"});
    let event = format!("data: {}\n\n", json!({"id": "c", "choices": [choice]}));
    for stream in [true, false] {
        let a = healthy_backend();
        a.set_canned_at(CHAT, Canned::stream(EVENT_STREAM, [event.clone()]).then(Then::Hangs));
        let proxy = Proxy::in_front_of(&[&a], "guard.stream_upstream = true");
        let reply = scope(|threads| {
            let ask = || proxy.chat_with(&[("x-canned", "1")], whole(json!({"stream": stream})));
            let asking = threads.spawn(ask);
            wait_until("the request is open", || {
                a.requests().iter().any(|seen| seen.headers.contains_key("x-canned"))
            });
            a.set_health(Health::Fails);
            asking.join().unwrap()
        });
        match stream {
            true => assert_eq!(
                reply.without_keep_alives(),
                [&event, "data: [DONE]\n\n"].concat().as_bytes()
            ),
            false => assert_eq!(reply.json()["choices"][0]["message"]["content"], "Hi"),
        }
    }
}

#[test]
fn every_choice_moves_past_a_second_frozen_backend_to_a_third() {
    for_each_silence(|a, stream| {
        let (b, c) = (scripted_backend(Script::fails(Fault::Queue)), healthy_backend());
        let proxy = Proxy::in_front_of(&[&a, &b, &c], "");
        let reply = scope(|threads| {
            let asking = threads.spawn(|| proxy.post(CHAT, json!({"stream": stream, "n": 2})));
            wait_until("the request is open", || a.call_count() > 0);
            a.set_health(Health::Fails);
            wait_until("the fallback is asked", || b.call_count() > 0);
            b.set_health(Health::Fails);
            asking.join().unwrap()
        });
        let answer = if stream { reply.stream() } else { reply.whole() };
        let texts: Vec<_> = answer.choices.iter().map(|choice| &*choice.content).collect();
        assert_eq!((texts, answer.rescued.as_deref()), (vec![STORY; 2], Some("down")));
    });
}

#[test]
fn a_500_does_not_wait_for_ever_on_a_frozen_fallback_that_is_down() {
    let a = scripted_backend(Script::fails(Fault::Status(500)));
    let b = scripted_backend(Script::fails(Fault::Queue));
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    b.set_health(Health::Fails);
    proxy.wait_for_states(&["healthy", "down"]);
    let reply = proxy.chat(whole(json!({})));
    assert_eq!((reply.status, reply.body), (500, a.last_call().sent));
}
