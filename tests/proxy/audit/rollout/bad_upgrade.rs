//! A new release that writes garbage from its first token, and one that is fine.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn the_broken_version_is_refused_before_any_users_request_reaches_it() {
    let (old, new) = (healthy_backend(), garbage_backend());
    let settings = "rollout.steps = [0.9]\nadmission.retry = '10ms'";
    let proxy = Proxy::start(&rollout_config(&old, &new, settings), &[]);
    assert_eq!(proxy.serve_until_decided()["reason"], "it was ejected: garbage");
    assert_eq!(proxy.metric("rollout_state", &["state=rolled_back"]), 1);

    // It stays out once it is mended, and even when nothing else is left.
    new.set_script(Script::of(STORY));
    proxy.wait_for_states(&["healthy", "healthy"]);
    proxy.assert_serves(10);
    old.crash();
    proxy.wait_for_states(&["down", "healthy"]);
    assert_eq!(proxy.chat(whole(json!({}))).status, 502);
    assert_eq!((new.calls().len(), &proxy.rollout()["state"]), (0, &json!("rolled_back")));
}

#[test]
fn without_admission_it_is_rolled_back_while_clients_see_only_good_answers() {
    let (old, new) = (healthy_backend(), garbage_backend());
    let settings = "admission.enabled = false\nrollout.steps = [0.3]\n\
        guard = { retry_burst = 0, retry_budget = 0 }";
    let proxy = Proxy::probed(&rollout_config(&old, &new, settings));
    let rollout = proxy.serve_until_decided();
    assert_eq!(rollout["state"], "rolled_back");
    assert!(rollout["reason"].as_str().unwrap().starts_with("loops: 100.0% of "), "{rollout}");

    let asked = new.calls().len();
    proxy.assert_serves(20);
    assert_eq!(new.calls().len(), asked);
    proxy.expect_metric("failovers_total", &["from=new", "to=old"], asked as u64);
    assert!(proxy.command(&["status"]).unwrap().contains("The rollout of new is rolled back"));
}

#[test]
fn a_healthy_version_takes_each_step_and_then_serves_with_the_old_one_standing_by() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::probed(&rollout_config(
        &old,
        &new,
        &format!("{QUICK_ROLLOUT}rollout.steps = [0.2, 0.5]"),
    ));
    assert_eq!(proxy.column("weight"), json!([0.8, 0.2]));
    let rollout = proxy.serve_until_decided();
    assert_eq!((&rollout["state"], &rollout["step"]), (&json!("promoted"), &json!(2)));
    assert_eq!(proxy.column("role"), json!(["fallback", "serve"]));
    assert_eq!(proxy.column("weight"), json!([0.0, 1.0]));
    assert_eq!(proxy.metric("rollout_evidence", &["measure=loops", "toward=promotion"]), 1);

    let asked = old.calls().len();
    proxy.assert_serves(10);
    assert_eq!(old.calls().len(), asked);
    new.set_script(looping());
    assert_eq!(proxy.chat(whole(json!({}))).whole().rescued.as_deref(), Some("loop"));

    old.crash();
    proxy.wait_for_states(&["down", "healthy"]);
    assert_eq!(proxy.admin("/readyz").status, 200);
    assert_eq!(proxy.send("GET", "/v1/models", &[], "").status, 200);
}
