//! What a model adds to a rollout: prompts, and the reference's scores.

use plumbline_test_support::*;
use serde_json::{Value, json};

/// `reference` scores, `old` serves and `new` is the canary.
fn scored_rollout(reference: &Reference, old: &str, new: &str, settings: &str) -> String {
    format!(
        "model.source = {:?}\nshadow.url = '{}'\nrollout.steps = [0.4]\n{settings}\n\
        [[backends]]\nname = 'old'\nurl = '{old}'\n\
        [[backends]]\nname = 'new'\nurl = '{new}'\nrole = 'canary'\n",
        reference.folder.path(),
        reference.url,
    )
}

#[track_caller]
fn ask_until(proxy: &Proxy, is_done: impl Fn(&Value) -> bool) -> Value {
    let mut number = 0;
    wait_until("the rollout gets that far", || {
        number += 1;
        assert_eq!(proxy.chat(numbered_request(number, json!({"max_tokens": 4}))).status, 200);
        is_done(&proxy.rollout())
    });
    proxy.rollout()
}

#[test]
fn a_wrong_template_is_rolled_back() {
    let new = MockBackend::new(Vllm).with(|server| server.after_message = "\n");
    let settings = format!(
        "model.source = {:?}\nshadow.sample = 0\n{QUICK_ROLLOUT}rollout.steps = [0.2]",
        new.model.path()
    );
    let (old, new) = (healthy_backend(), new.start());
    let rollout = Proxy::probed(&rollout_config(&old, &new, &settings)).serve_until_decided();
    assert!(rollout["reason"].as_str().unwrap().starts_with("prompts: 100.0%"), "{rollout}");
}

#[test]
fn a_canary_that_diverges_beside_a_sound_backend_is_rolled_back() {
    let (good, bad) = (Reference::healthy(), Reference::divergent());
    let proxy = Proxy::probed(&scored_rollout(&good, &good.url, &bad.url, QUICK_ROLLOUT));
    let rollout = ask_until(&proxy, |rollout| rollout["state"] != "running");
    assert_eq!(rollout["reason"], "it was ejected: divergence");
}

#[test]
fn without_ejection_wrong_logits_hold_the_promotion_and_samples_then_roll_it_back() {
    let (good, bad) = (Reference::healthy(), Reference::divergent());
    let config = scored_rollout(
        &good,
        &good.url,
        &bad.url,
        &format!(
            "admission.enabled = false\nshadow.eject = false\nshadow.sample = 0.000001\n{QUICK_ROLLOUT}"
        ),
    );
    let proxy = Proxy::probed(&config);
    ask_until(&proxy, |rollout| rollout["waiting_for"] == json!(["scores"]));

    proxy.reload(&config.replace("0.000001", "1"));
    let rollout = ask_until(&proxy, |rollout| rollout["state"] != "running");
    assert!(rollout["reason"].as_str().unwrap().starts_with("scores: "), "{rollout}");
}

#[test]
fn an_absent_reference_holds_the_promotion_until_it_has_examined_the_canary() {
    let (good, nobody) = (Reference::healthy(), MockBackend::new(Vllm).down());
    let settings = format!("admission.enabled = false\nshadow.sample = 0.000001\n{QUICK_ROLLOUT}");
    let config = scored_rollout(&good, &good.url, &good.url, &settings);
    let proxy = Proxy::probed(&config.replacen(&good.url, &nobody.url(), 1));
    ask_until(&proxy, |rollout| rollout["waiting_for"] == json!(["scores"]));

    proxy.reload(&config);
    wait_until("it is promoted", || proxy.rollout()["state"] == "promoted");
    assert_eq!(proxy.column("exam"), json!(["unknown", "sound"]));
}

#[test]
fn a_wrong_reference_rolls_nothing_back() {
    let (good, wrong) = (Reference::healthy(), Reference::divergent());
    let config = scored_rollout(
        &wrong,
        &good.url,
        &good.url,
        &format!("shadow.sample = 0.000001\n{QUICK_ROLLOUT}"),
    );
    let proxy = Proxy::probed(&(config + "precision = 'bf16'"));
    assert_eq!(ask_until(&proxy, |rollout| rollout["state"] != "running")["state"], "promoted");
}

#[test]
fn a_users_request_is_replayed_neither_on_a_canary_nor_against_a_rule() {
    let good = Reference::healthy();
    let spoiling = Interceptor::editing(&good, |request, choice| {
        if is_numbered(request) {
            choice["message"]["content"] = json!("QQxxQQzzQQyyQQ");
            choice["token_ids"] = Value::Null;
        }
        200
    });
    let config = scored_rollout(&good, &spoiling.url, &good.url, "shadow.sample = 1")
        .replace("[0.4]", "[0.000001]")
        .replace("name = 'old'", "name = 'old'\nprecision = 'bf16'")
        + &format!("[[backends]]\nname = 'spare'\nurl = '{}'\nrole = 'fallback'\n", good.url)
        + "[[rules]]\nwhen = 'true'\nbackends = ['old', 'new']\n";
    let proxy = Proxy::probed(&config);
    wait_until("all are examined", || proxy.column("exam") == json!(["sound", "sound", "sound"]));
    let probes =
        || ["new", "spare"].map(|it| proxy.metric("probes_total", &[&format!("backend={it}")]));
    let before = probes();
    ask_until(&proxy, |_| proxy.log().contains("the conviction is not confirmed"));
    assert_eq!(probes(), before);
}
