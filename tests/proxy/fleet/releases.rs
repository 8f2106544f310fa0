//! What a server does is found out by asking it, whichever release it is.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn protection(proxy: &Proxy, backend: usize, name: &str) -> (bool, String) {
    let all = proxy.status()["backends"][backend]["protections"].take();
    let found = all.as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    (found["on"] == true, found["why"].as_str().unwrap().to_owned())
}

#[test]
fn every_release_finishes_a_cut_answer_exactly_on_every_api() {
    for (release, has_model) in Release::ALL.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let script = Script::of(story_with_reasoning());
        let (a, b) = (scripted_backend(script.clone()), release.backend().script(script).start());
        let model = Model::chatml();
        let settings = if has_model { model.config() } else { String::new() };
        let proxy = Proxy::in_front_of(&[&a, &b], &settings);
        for (route, events) in
            [CHAT, RESPONSES, MESSAGES].into_iter().flat_map(|it| [(it, 9), (it, 33)])
        {
            a.cut_after_events(Some(events));
            let answer = proxy.ask(route, json!({"stream": true, "tools": tools(route)}));
            let reasoning = answer.text_of("reasoning");
            assert_eq!(
                [reasoning.trim(), answer.content().trim()],
                [THOUGHT, STORY],
                "{release:?} {has_model} {route} {events}"
            );
        }
    }
}

#[test]
fn status_and_check_name_the_flag_that_enforcement_needs() {
    let (old, new) = (Release::Vllm0_32.backend().start(), Release::Vllm0_36.backend().start());
    let proxy = Proxy::in_front_of(
        &[&old, &new],
        &(Model::chatml().config() + "canonicalize.mode = 'enforce'"),
    );
    let (is_on, why) = protection(&proxy, 1, "enforce");
    assert!(
        protection(&proxy, 0, "enforce").0 && !is_on && why.contains("--enable-prompt-token-ids")
    );
    assert!(proxy.log().contains("prompts can't be enforced"));
    for args in [["status", "--admin", &proxy.admin], ["check", "--backend", &new.url()]] {
        let told = String::from_utf8(plumbline().args(args).output().unwrap().stdout).unwrap();
        assert!(told.contains("--enable-prompt-token-ids"), "{told}");
    }
}

#[test]
fn a_missing_route_is_named() {
    let old = Release::Vllm0_11.backend().start();
    let (is_on, why) = protection(&Proxy::in_front_of(&[&old], ""), 0, "other_apis");
    assert!(!is_on && why.contains("/v1/messages") && !why.contains("/v1/responses"), "{why}");
}

#[test]
fn a_server_without_penalties_is_steered_by_a_ban() {
    for penalties in [Penalties::Ignored, Penalties::Refused] {
        let server = MockBackend::new(Trtllm).with(|it| it.penalties = penalties);
        let server = server.script_by(|call| {
            match call.body["logit_bias"].is_object() || call.prefix.len() > BEFORE_LOOP.len() {
                true => Script::of(STORY),
                false => looping(),
            }
        });
        let a = server.start();
        let proxy = Proxy::in_front_of(&[&a], "");
        assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY, "{penalties:?}");
        assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY, "{penalties:?}");
        assert!(protection(&proxy, 0, "steer").1.contains("banning"));
    }
}

#[test]
fn a_loop_in_a_thought_that_cannot_stay_open_goes_on_with_the_answer() {
    let thought = format!("<think>\n{THOUGHT}");
    let server = Release::Vllm0_36.backend().with(|it| it.closes_thoughts = true);
    let server = server.script_by(move |call| match call.prefix.split_once("</think>") {
        Some((handed, _)) => Script::of(format!("{handed}</think>\n\n{STORY}")),
        None => Script::looping(&thought, &format!(" {THOUGHT}")),
    });
    let a = server.start();
    let proxy = Proxy::in_front_of(&[&a], "");
    let answer = proxy.chat(streamed(json!({}))).stream();
    assert!(answer.choices[0].reasoning.matches(THOUGHT).count() <= 2);
    assert_eq!(answer.content().trim(), STORY);
}

#[test]
fn a_disaggregated_trtllm_serve_is_recognised_and_never_asked_for_logprobs() {
    let front = MockBackend::new(Trtllm).with(|it| it.missing_routes = &["/v1/models"]).start();
    let proxy = Proxy::in_front_of(&[&front], &Model::chatml().config());
    assert_eq!(proxy.status()["backends"][0]["dialect"], "trtllm");
    let acme = MockBackend::new(Trtllm).with(|it| it.owner = "acme").start();
    let args = ["check", "--json", "--dialect", "trtllm", "--backend", &acme.url()];
    let report: Value =
        serde_json::from_slice(&plumbline().args(args).output().unwrap().stdout).unwrap();
    assert_eq!(report["engine"], "trtllm");
    let asked = [front.requests_to(CHAT), acme.requests_to(CHAT)].concat();
    assert!(asked.iter().all(|body| body.get("logprobs").is_none()));
}

#[test]
fn sglang_is_not_down_while_its_health_waits_for_a_prefill() {
    let a = MockBackend::new(Sglang).start();
    let proxy = Proxy::in_front_of(&[&a], "");
    let before = a.requests_to("/health").len();
    a.set_health(Health::PassesAfter(6));
    wait_until("three slow checks", || a.requests_to("/health").len() >= before + 3);
    assert!(proxy.states() == ["healthy"] && !proxy.log().contains("backend is down"));
}

#[test]
fn a_server_that_dies_of_a_probe_is_not_asked_it_again() {
    let a = MockBackend::new(Vllm).with(|it| it.scripts_all_prompts = true);
    let a = a.script_by(|call| match call.body["seed"].is_null() {
        true => Script::of(STORY),
        false => Script::fails(Fault::Queue),
    });
    let a = a.start();
    let seeded = || a.requests_to(CHAT).iter().filter(|it| !it["seed"].is_null()).count();
    let proxy = Proxy::start(&config_for(&[&a], ""), &[]);
    wait_until("a seed is sent", || seeded() > 0);
    a.crash();
    proxy.logged("won't be done again");
    let before = seeded();
    a.come_up();
    proxy.wait_for_states(&["healthy"]);
    assert_eq!(seeded(), before);
}
