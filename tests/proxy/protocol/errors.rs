//! What a client gets while a rescue waits, when none works, and when a backend talks nonsense.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn failures_are_told_in_each_apis_own_form() {
    let a = scripted_backend(Script::of(STORY));
    let proxy = Proxy::in_front_of(&[&a], "");
    for count in [0, 7] {
        a.cut_after_events(Some(count));
        for route in [COMPLETIONS, RESPONSES, MESSAGES] {
            assert!(proxy.ask(route, json!({"stream": true})).error.unwrap().contains("broke off"));
        }
    }
    a.crash();
    let reply = proxy.post(MESSAGES, json!({}));
    assert_eq!((reply.status, &reply.json()["type"]), (502, &json!("error")));
    assert_eq!(reply.json()["error"]["type"], "api_error");
    assert_eq!(proxy.post(RESPONSES, json!({})).json()["error"]["type"], "server_error");

    let locked = Proxy::in_front_of(&[&a], "client_keys = ['key']");
    assert_eq!(locked.post(MESSAGES, json!({})).json()["error"]["type"], "authentication_error");
}

#[test]
fn a_waiting_rescue_keeps_the_connection_alive_in_each_apis_own_form() {
    let a = scripted_backend(Script::of(STORY));
    a.cut_after_events(Some(7));
    for (route, sign) in [(MESSAGES, "event: ping\n"), (RESPONSES, "\n: plumbline")] {
        let b = scripted_backend(Script::fails(Fault::Queue));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        let mut live = proxy.open(route, json!({"stream": true}));
        live.until(sign);
        b.resume();
        assert_eq!(live.finish().answer(route).content(), STORY);
    }
}

#[test]
fn a_fallback_that_wont_serve_the_client_is_asked_once() {
    let a = scripted_backend(Script::of(STORY));
    a.cut_after_events(Some(7));
    // A 400 may be for the method, so each is tried: an open message, ids, and the request itself.
    for (status, attempts) in [(401, 1), (429, 1), (400, 3)] {
        let b = scripted_backend(Script::fails(Fault::Status(status)));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        assert!(proxy.ask(MESSAGES, json!({"stream": true})).error.is_some());
        assert_eq!(b.calls().len(), attempts, "{status}");
    }
}

#[test]
fn no_event_however_malformed_costs_more_than_its_own_answer() {
    let source =
        scripted_backend(Script::of("<think>\nHm.\n</think>\n\nYes.".to_owned() + TOOL_CALLS));
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "guard.retry_burst = 10000");
    let odd = ["null", "7", "\"x\"", "[]", "{}", "18446744073709551615"];
    let mut random = fastrand::Rng::with_seed(10);
    for route in [COMPLETIONS, RESPONSES, MESSAGES] {
        let body = request(route, json!({"stream": true, "tools": tools(route), "logprobs": 1}))
            .to_string();
        let healthy = send("POST", &format!("{}{route}", source.url()), &[], &body).finish().text();
        for _ in 0..100 {
            let mut events: Vec<&str> = healthy.split_inclusive("\n\n").collect();
            events.truncate(random.usize(1..=events.len()));
            let (at, other) = (random.usize(..events.len()), random.usize(..events.len()));
            // A field's value is replaced, and its old one stays under an unknown name.
            let places: Vec<usize> =
                events[at].match_indices("\":").map(|(at, _)| at + 2).collect();
            let (before, after) = events[at].split_at(random.choice(places).unwrap_or(0));
            let spoilt = format!("{before}{},\"was\":{after}", odd[random.usize(..odd.len())]);
            events[at] = &spoilt;
            if random.bool() {
                events.swap(at, other);
            }
            a.set_canned(Canned::stream(EVENT_STREAM, [events.concat()]));
            let reply = proxy.send("POST", route, &[("x-canned", "yes")], &body);
            assert_eq!((reply.status, reply.broke), (200, false), "{}", events.concat());
        }
    }
}
