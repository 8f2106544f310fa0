//! Whose time is whose. Each wait is made by the test, and only bounds that load can't break are checked.

use std::io::{BufRead, BufReader};
use std::thread::{scope, sleep};
use std::time::Duration;

use serde_json::json;

use crate::support::*;

const WAIT: Duration = Duration::from_millis(300);

/// The sum and count of the histogram's series that has this label.
fn seconds(proxy: &Proxy, histogram: &str, label: &str) -> (Duration, u64) {
    let (page, (name, value)) = (proxy.admin("/metrics").text(), label.split_once('=').unwrap());
    let sum = format!("plumbline_{histogram}_seconds_sum{{{name}=\"{value}\"}} ");
    let sum = page.lines().find_map(|line| line.strip_prefix(&sum)).unwrap().parse().unwrap();
    (Duration::from_secs_f64(sum), proxy.metric(&format!("{histogram}_seconds_count"), &[label]))
}

/// Sends a request, and lets `slow` go on a while after it was asked.
fn with_slow(proxy: &Proxy, slow: &Running, request: serde_json::Value) {
    scope(|threads| {
        threads.spawn(|| {
            wait_until("the backend is asked", || !slow.calls().is_empty());
            sleep(WAIT);
            slow.go_on();
        });
        assert_eq!(proxy.chat(request).status, 200);
    });
    proxy.expect("answers_total", &[], 1);
}

#[test]
fn a_slow_backends_time_is_not_plumblines() {
    for mode in ["guard", "observe"] {
        let a = StandIn::new(Vllm).says(Script::fails(Fault::Queue)).start();
        let proxy = Proxy::before(&[&a], &format!("mode = '{mode}'"));
        with_slow(&proxy, &a, streamed(json!({})));

        let (first_token, count) = seconds(&proxy, "time_to_first_token", "backend=a");
        let (whole_answer, _) = seconds(&proxy, "answer_duration", "backend=a");
        let [request, hold, rescue] = ["request", "hold", "rescue"]
            .map(|stage| seconds(&proxy, "added_delay", &format!("stage={stage}")));
        assert_eq!((count, request.1, rescue.1), (1, 1, 0));
        assert!(request.0 + WAIT <= first_token && first_token <= whole_answer);
        assert!(request.0 + hold.0 + WAIT <= whole_answer);
    }
}

#[test]
fn an_answer_that_is_not_streamed_has_no_first_token() {
    let a = StandIn::new(Vllm).start();
    let proxy = Proxy::before(&[&a], "");
    proxy.chat(whole(json!({}))).whole();
    proxy.expect("answer_duration_seconds_count", &[], 1);
    assert_eq!(proxy.metric("time_to_first_token_seconds_count", &[]), 0);
}

#[test]
fn text_that_is_held_back_counts() {
    // It begins to repeat, and then the backend says nothing more.
    let start = format!("{BEFORE_LOOP} {BEFORE_LOOP}");
    let steps = Model::chatml().encode(&start).len() - 2;
    let script = Script::of(start + " or so he said.").fails_after(steps, Fault::Stall);
    let a = StandIn::new(Vllm).says(script).start();
    let proxy = Proxy::before(&[&a], "guard.max_hold = '300ms'");
    let mut body = ureq::Agent::from(ureq::config::Config::builder().proxy(None).build())
        .post(format!("{}{CHAT}", proxy.url))
        .send(streamed(json!({})).to_string())
        .unwrap()
        .into_body();
    let mut lines = BufReader::new(body.as_reader()).lines().map(Result::unwrap);
    lines.by_ref().filter(|line| line.contains("steps")).nth(1).unwrap();
    a.go_on();
    assert!(lines.any(|line| line.contains("[DONE]")));
    proxy.expect("added_delay_seconds_count", &["stage=hold"], 1);
    assert!(seconds(&proxy, "added_delay", "stage=hold").0 >= WAIT);
}

#[test]
fn the_wait_for_a_rescue_counts() {
    for request in [streamed(json!({})), whole(json!({}))] {
        let a = StandIn::new(Vllm).says(looping()).start();
        let b = StandIn::new(Vllm).says(Script::fails(Fault::Queue)).start();
        let proxy = Proxy::before(&[&a, &b], "");
        with_slow(&proxy, &b, request);
        let (waited, count) = seconds(&proxy, "added_delay", "stage=rescue");
        assert!(count == 1 && waited >= WAIT, "{count} {waited:?}");
    }
}
