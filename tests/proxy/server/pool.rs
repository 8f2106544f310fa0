//! Sidecars behind one Service: whose word is trusted, and that no request goes round.

use plumbline_test_support::*;
use serde_json::json;

use crate::relay::passthrough::{named_backend, served_by};

const MARKER: &str = "x-plumbline-rescue";
const TOKEN: &str = "pool_token = 'tangerine'\n";
const POOL: &str = "role = 'fallback'\npool = true";
const EMBED: (&str, &str) = ("POST", "/v1/embeddings");
const INPUT: &str = r#"{"input": "Hi"}"#;

/// Gives `pod` a pool that always leads to `member`.
fn join(pod: &Proxy, member: &Proxy) {
    let entry = format!("[[backends]]\nname = 'pool'\nurl = '{}'\n{POOL}\n", member.url);
    pod.reload(&(pod.config() + &entry));
    wait_until("the pool is up", || pod.states().iter().all(|state| state == "healthy"));
}

/// Two pods, each of which has the other as its pool.
fn pods(engines: [&RunningBackend; 2], settings: &str) -> [Proxy; 2] {
    let pods = engines.map(|engine| Proxy::in_front_of(&[engine], settings));
    join(&pods[0], &pods[1]);
    join(&pods[1], &pods[0]);
    pods
}

fn has_seen_a_marker(backend: &RunningBackend) -> bool {
    backend.requests().iter().any(|seen| seen.headers.contains_key(MARKER))
}

#[test]
fn a_marker_without_the_token_skips_no_rule_limit_or_guard() {
    for token in [TOKEN, ""] {
        let (a, b, pool) = (scripted_backend(looping()), healthy_backend(), healthy_backend());
        let rule = "[[rules]]\nwhen = '\"x-tenant\" in headers'\nbackends = ['c']";
        let settings = format!("{token}limits.body_size = '4KiB'\n{rule}");
        let proxy = Proxy::with_entries(&[(&a, ""), (&pool, POOL), (&b, FALLBACK)], &settings);
        for value in ["1", "probe", "1 ", "1 tangerin", "probe wrong", "tangerine"] {
            let (marker, before) = ((MARKER, value), a.call_count());
            proxy.chat_with(&[marker, ("x-tenant", "bank")], whole(json!({})));
            assert_eq!(a.call_count(), before);
            let large = whole(json!({"user": "u".repeat(5000)}));
            proxy.chat_with(&[marker], large).assert_refused(413, "body_size");
            assert_eq!(proxy.chat_with(&[marker], whole(json!({}))).whole().content(), STORY);
        }
        assert!(pool.calls().is_empty() && !has_seen_a_marker(&a) && !has_seen_a_marker(&b));
    }
}

#[test]
fn a_peers_rescue_is_only_relayed_and_its_token_goes_no_further() {
    let (a, b) = (scripted_backend(looping()), healthy_backend());
    let [one, two] = pods([&a, &b], TOKEN);
    let reply = one.chat(whole(json!({})));
    assert_eq!(reply.whole().content(), STORY);
    assert_eq!(two.metric("requests_total", &[]), 0);
    assert!(!has_seen_a_marker(&a) && !has_seen_a_marker(&b));
    let shown = [one.log(), two.log(), one.status().to_string(), format!("{:?}", reply.headers)];
    assert!(!shown.concat().contains("tangerine"));
}

#[test]
fn without_a_token_a_rescue_is_guarded_as_a_clients_and_goes_no_further() {
    let (a, b) = (scripted_backend(looping()), healthy_backend());
    let [one, two] = pods([&a, &b], "guard.nudge = false");
    let of_probes = two.metric("answers_total", &[]);
    assert_eq!(one.chat(whole(json!({}))).whole().content(), STORY);
    wait_until("the second pod counts it", || two.metric("answers_total", &[]) > of_probes);
    b.set_script(looping());
    one.chat(whole(json!({})));
    assert_eq!((a.call_count(), b.call_count()), (2, 2));
}

#[test]
fn a_peers_request_is_held_to_the_rules_of_the_pod_that_takes_it() {
    let (a, b, pool) = (named_backend("a"), named_backend("b"), named_backend("pool"));
    let rules = "[[rules]]\nwhen = 'model == \"secret\"'\nbackends = ['b', 'c']\n\
        [[rules]]\nwhen = 'model == \"remote\"'\nbackends = ['c']";
    let proxy =
        Proxy::with_entries(&[(&a, ""), (&b, ""), (&pool, POOL)], &format!("{TOKEN}{rules}"));
    for (model, expected) in [("secret", "b"), ("secret", "b"), ("remote", "403")] {
        let body = whole(json!({"model": model})).to_string();
        assert_eq!(served_by(&proxy, ("POST", CHAT), &[(MARKER, "1 tangerine")], body), expected);
    }
}

#[test]
fn a_drained_pod_whose_pool_leads_back_to_it_uses_its_own_engine() {
    for settings in [TOKEN, "", "mode = 'observe'\n"] {
        let a = named_backend("a");
        let pod = Proxy::in_front_of(&[&a], &format!("{settings}limits.connections = 256"));
        join(&pod, &pod);
        pod.command(&["drain", "a"]).unwrap();
        let large = INPUT.replace("Hi", &"Hi".repeat(1 << 20));
        for (route, body) in [
            (EMBED, INPUT),
            (EMBED, &large),
            (("POST", "/unknown"), INPUT),
            (("GET", "/v1/models"), ""),
        ] {
            assert_eq!(served_by(&pod, route, &[], body), "a", "{route:?}");
        }
        if !settings.contains("observe") {
            pod.assert_serves(1);
        }
        assert_eq!(pod.metric("refusals_total", &[]), 0);
    }
}

#[test]
fn a_drained_pod_uses_another_pod_until_that_is_drained_too() {
    for token in [TOKEN, ""] {
        let (a, b) = (named_backend("a"), named_backend("b"));
        let pods = pods([&a, &b], token);
        for (pod, expected) in pods.iter().zip(["b", "a"]) {
            pod.command(&["drain", "a"]).unwrap();
            assert_eq!(served_by(&pods[0], EMBED, &[], INPUT), expected);
        }
    }
}

#[test]
fn another_pod_never_answers_for_a_pods_health() {
    let (a, b) = (named_backend("a"), named_backend("b"));
    let [one, two] = pods([&a, &b], TOKEN);
    a.crash();
    assert_eq!(served_by(&one, ("GET", "/v1/models"), &[], ""), "b");
    assert_eq!(served_by(&one, ("GET", "/health"), &[], ""), "502");
    two.wait_for_states(&["healthy", "down"]);
}
