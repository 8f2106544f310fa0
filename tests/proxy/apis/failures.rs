//! What a client gets while a rescue waits, when none works, and when a backend talks nonsense.

use serde_json::json;

use super::{
    CALLS, COMPLETIONS, MESSAGES, RESPONSES, ask, post, proxy_for, request, saying, tools,
};
use crate::support::{Canned, Fault, Proxy, STORY, Script, StandIn, Vllm};

#[test]
fn failures_are_told_in_each_apis_own_form() {
    let a = saying(Script::of(STORY));
    let proxy = proxy_for(&[a.url()], 1, "");
    for count in [0, 7] {
        a.state().cut_after = Some(count);
        for route in [COMPLETIONS, RESPONSES, MESSAGES] {
            assert!(
                ask(&proxy, route, json!({"stream": true})).error.unwrap().contains("broke off")
            );
        }
    }
    a.crash();
    let reply = post(&proxy, MESSAGES, json!({}));
    assert_eq!((reply.status, &reply.json()["type"]), (502, &json!("error")));
    assert_eq!(reply.json()["error"]["type"], "api_error");
    assert_eq!(post(&proxy, RESPONSES, json!({})).json()["error"]["type"], "server_error");

    let locked = proxy_for(&[a.url()], 1, "client_keys = ['key']");
    assert_eq!(post(&locked, MESSAGES, json!({})).json()["error"]["type"], "authentication_error");
}

#[test]
fn a_waiting_rescue_keeps_the_connection_alive_in_each_apis_own_form() {
    let a = saying(Script::of(STORY));
    a.state().cut_after = Some(7);
    for (route, sign) in [(MESSAGES, "event: ping\n"), (RESPONSES, "\n: plumbline")] {
        let b = StandIn::new(Vllm).says(Script::fails(Fault::Queue)).start();
        let proxy = proxy_for(&[a.url(), b.url()], 1, "");
        let body = request(route, json!({"stream": true})).to_string();
        let mut live = crate::support::send("POST", &format!("{}{route}", proxy.url), &[], &body);
        live.until(sign);
        b.go_on();
        assert_eq!(super::judge::read(route, &live.finish()).content(), STORY);
    }
}

#[test]
fn a_fallback_that_wont_serve_the_client_is_asked_once() {
    let a = saying(Script::of(STORY));
    a.state().cut_after = Some(7);
    for (status, attempts) in [(401, 1), (429, 1), (400, 2)] {
        let b = StandIn::new(Vllm).says(Script::fails(Fault::Status(status))).start();
        let proxy = proxy_for(&[a.url(), b.url()], 1, "");
        assert!(ask(&proxy, MESSAGES, json!({"stream": true})).error.is_some());
        assert_eq!(b.calls().len(), attempts, "{status}");
    }
}

#[test]
fn no_event_however_malformed_costs_more_than_its_own_answer() {
    let source = saying(Script::of("<think>\nHm.\n</think>\n\nYes.".to_owned() + CALLS));
    let (a, b) = (StandIn::new(Vllm).start(), StandIn::new(Vllm).start());
    let proxy = Proxy::before(&[&a, &b], "guard.retry_burst = 10000");
    let odd = ["null", "7", "\"x\"", "[]", "{}", "18446744073709551615"];
    let mut random = fastrand::Rng::with_seed(10);
    for route in [COMPLETIONS, RESPONSES, MESSAGES] {
        let body = request(route, json!({"stream": true, "tools": tools(route), "logprobs": 1}))
            .to_string();
        let healthy = crate::support::send("POST", &format!("{}{route}", source.url()), &[], &body)
            .finish()
            .text();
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
            let content_type = "text/event-stream".into();
            a.can(Canned {
                status: 200,
                content_type,
                body: events.concat().into(),
                piece: usize::MAX,
            });
            let reply = proxy.send("POST", route, &[("x-canned", "yes")], &body);
            assert_eq!((reply.status, reply.broke), (200, false), "{}", events.concat());
        }
    }
}
