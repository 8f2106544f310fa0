//! Whose time is whose. Each wait is made by the test, and only bounds that load can't break are checked.

use std::thread::{scope, sleep};
use std::time::Duration;

use plumbline_test_support::*;
use serde_json::json;

const WAIT: Duration = Duration::from_millis(300);

/// The sum and count of the histogram's series that has this label.
fn seconds(proxy: &Proxy, histogram: &str, label: &str) -> (Duration, u64) {
    let (page, (name, value)) = (proxy.admin("/metrics").text(), label.split_once('=').unwrap());
    let sum = format!("plumbline_{histogram}_seconds_sum{{{name}=\"{value}\"}} ");
    let sum = page.lines().find_map(|line| line.strip_prefix(&sum)).unwrap().parse().unwrap();
    (Duration::from_secs_f64(sum), proxy.metric(&format!("{histogram}_seconds_count"), &[label]))
}

/// Sends a request, and lets `slow` go on a while after it was asked.
fn with_slow(proxy: &Proxy, slow: &RunningBackend, request: serde_json::Value) {
    scope(|threads| {
        threads.spawn(|| {
            wait_until("the backend is asked", || !slow.calls().is_empty());
            sleep(WAIT);
            slow.resume();
        });
        assert_eq!(proxy.chat(request).status, 200);
    });
    proxy.expect_metric("answers_total", &[], 1);
    proxy.expect_metric("answer_duration_seconds_count", &[], 1);
}

#[test]
fn a_slow_backends_time_is_not_plumblines() {
    for mode in ["guard", "observe"] {
        let a = scripted_backend(Script::fails(Fault::Queue));
        let proxy = Proxy::in_front_of(&[&a], &format!("mode = '{mode}'"));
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
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "");
    proxy.chat(whole(json!({}))).whole();
    proxy.expect_metric("answer_duration_seconds_count", &[], 1);
    assert_eq!(proxy.metric("time_to_first_token_seconds_count", &[]), 0);
}

#[test]
fn text_that_is_held_back_counts() {
    // It begins to repeat, and then the backend says nothing more.
    let start = format!("{BEFORE_LOOP} {BEFORE_LOOP}");
    let steps = Model::chatml().encode(&start).len() - 2;
    let script = Script::of(start + " or so he said.").fails_after(steps, Fault::Stall);
    let a = scripted_backend(script);
    let proxy = Proxy::in_front_of(&[&a], "guard.max_hold = '300ms'");
    let mut open = proxy.begin(streamed(json!({})));
    open.read_until("the second copy", |reply| reply.text().matches("steps").count() == 2);
    a.resume();
    open.until("[DONE]");
    proxy.expect_metric("added_delay_seconds_count", &["stage=hold"], 1);
    assert!(seconds(&proxy, "added_delay", "stage=hold").0 >= WAIT);
}

#[test]
fn the_wait_for_a_rescue_counts() {
    for request in [streamed(json!({})), whole(json!({}))] {
        let a = scripted_backend(looping());
        let b = scripted_backend(Script::fails(Fault::Queue));
        let proxy = Proxy::in_front_of(&[&a, &b], "");
        with_slow(&proxy, &b, request);
        let (waited, count) = seconds(&proxy, "added_delay", "stage=rescue");
        assert!(count == 1 && waited >= WAIT, "{count} {waited:?}");
    }
}
