//! What is said and done about a backend of which nothing is declared.

use plumbline_test_support::*;
use serde_json::{Value, json};

#[track_caller]
fn await_verdict(proxy: &Proxy, verdict: &str, reason: &str) -> Value {
    let first = || proxy.status()["backends"][0].clone();
    wait_until(&format!("it is {verdict}"), || {
        first()["verdict"] == verdict && first()["reason"] == reason
    });
    first()
}

fn garbling(server: &Reference) -> Interceptor {
    Interceptor::editing(server, |request, choice| {
        if is_numbered(request) {
            choice["message"]["content"] = json!("something else entirely");
        }
        200
    })
}

#[test]
fn beside_a_sound_peer_it_is_ejected_and_every_view_says_why() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    let proxy = healthy.shadowing(&[&divergent.url, &healthy.url], "", "");
    proxy.wait_for_states(&["ejected", "healthy"]);
    let since = await_verdict(&proxy, "wrong", "divergence")["since"].as_str().unwrap().to_owned();
    let labels = ["backend=a", "verdict=wrong", "reason=divergence"];
    assert!(proxy.metric("backend_verdict_since_timestamp_seconds", &labels) > 1_700_000_000);

    let output = plumbline().args(["status", "--admin", &proxy.admin]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains(&format!("a is wrong since {since}: its logits differ")), "{text}");
    assert!(text.contains("b is sound since"), "{text}");
}

#[test]
fn alone_it_is_suspect_until_a_reload_declares_its_precision() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    let proxy = healthy.shadowing(&[&divergent.url], "", "");
    assert_eq!(await_verdict(&proxy, "suspect", "no_sound_peer")["state"], "healthy");

    let undeclared = proxy.config();
    proxy.reload(&undeclared.replace("name = 'a'", "name = 'a'\nprecision = 'bf16'"));
    proxy.wait_for_states(&["ejected"]);
    proxy.reload(&undeclared.replace("name = 'a'", "name = 'a'\ntolerance = 1000"));
    proxy.wait_for_states(&["healthy"]);
    await_verdict(&proxy, "sound", "passed_exam");
}

#[test]
fn a_peer_that_comes_later_counts_and_so_does_a_pool() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    for entry in ["", "pool = true"] {
        let proxy = healthy.shadowing(&[&divergent.url], "", "");
        await_verdict(&proxy, "suspect", "no_sound_peer");
        let peer = format!(
            "[[backends]]\nname = 'b'\nrole = 'fallback'\nurl = '{}'\n{entry}",
            healthy.url
        );
        proxy.reload(&format!("{}\n{peer}", proxy.config()));
        proxy.wait_for_states(&["ejected", "healthy"]);
    }
}

#[test]
fn a_pool_that_is_as_wrong_ejects_nobody() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    let proxy = healthy.shadowing(&[&divergent.url], "", "");
    let pool = format!(
        "[[backends]]\nname = 'b'\nrole = 'fallback'\npool = true\nurl = '{}'",
        divergent.url
    );
    proxy.reload(&format!("{}\n{pool}", proxy.config()));
    proxy.expect_metric("exams_total", &["backend=b", "grade=diverges"], 1);
    assert_eq!(await_verdict(&proxy, "suspect", "no_sound_peer")["state"], "healthy");
}

#[test]
fn a_conviction_on_samples_shows_until_a_pool_confirms_it() {
    let healthy = Reference::healthy();
    let a = garbling(&healthy);
    let proxy = healthy.shadowing(&[&a.url], "", "");
    send_until_convicted(&proxy, 8);
    proxy.logged("the conviction is not confirmed");
    assert_eq!(await_verdict(&proxy, "suspect", "unconfirmed")["exam"], "sound");

    let pool = format!(
        "[[backends]]\nname = 'b'\nrole = 'fallback'\npool = true\nurl = '{}'",
        healthy.url
    );
    proxy.reload(&format!("{}\n{pool}", proxy.config()));
    proxy.wait_for_states(&["ejected", "healthy"]);
}

#[test]
fn one_bad_sample_has_the_next_ten_scored_where_rules_allow() {
    let healthy = Reference::healthy();
    let a = garbling(&healthy);
    let rules = "[[rules]]\nwhen = 'temperature == 0.001'\nshadow.sample = 0.000001\n\
                 [[rules]]\nwhen = 'temperature == 0.002'\nshadow.sample = 0";
    let (sampled, rare, private) = (0.0, 0.001, 0.002);
    let proxy = healthy.shadowing(&[&a.url, &healthy.url], "", rules);
    proxy.wait_for_states(&["healthy", "healthy"]);
    let scored = |trigger| proxy.metric("shadow_checks_total", &["check=answer", trigger]);
    let send = |number, rule: f64| {
        assert_eq!(proxy.chat(numbered_request(number, json!({"temperature": rule}))).status, 200)
    };

    send(1, sampled);
    proxy.expect_metric("exams_total", &["backend=a"], 2);
    (2..20).for_each(|number| send(number, private));
    assert_eq!((scored("trigger=sample"), scored("trigger=follow_up")), (1, 0));
    (20..30).for_each(|number| send(number, rare));
    proxy.wait_for_states(&["ejected", "healthy"]);
    assert!((3..=10).contains(&scored("trigger=follow_up")));
}
