//! Which requests a canary gets, and what counts for and against it.

use plumbline_test_support::*;
use serde_json::json;

const MOST: &str = "rollout.steps = [0.9]\n";

#[test]
fn failures_and_refusals_are_rescued_for_free_and_roll_it_back() {
    let settings = "rollout.steps = [0.3]\nguard = { retry_burst = 0, retry_budget = 0 }";
    for fault in [Fault::Status(500), Fault::Status(404), Fault::HangUp] {
        let (old, new) = (healthy_backend(), scripted_backend(Script::fails(fault)));
        let rollout = Proxy::probed(&rollout_config(&old, &new, settings)).serve_until_decided();
        assert!(rollout["reason"].as_str().unwrap().starts_with("errors: 100.0%"), "{rollout}");
    }
}

#[test]
fn a_request_that_every_backend_refuses_is_the_clients_fault() {
    let [old, new] = [0; 2].map(|_| scripted_backend(Script::fails(Fault::Status(400))));
    let proxy = Proxy::probed(&rollout_config(&old, &new, MOST));
    wait_until("the canary has refused one", || {
        let reply = proxy.chat(whole(json!({})));
        assert_eq!((reply.status, reply.header("x-plumbline-rescued")), (400, None));
        !new.calls().is_empty()
    });
    assert_eq!(proxy.metric("backend_failures_total", &[]), 0);
    old.crash();
    proxy.wait_for_states(&["down", "healthy"]);
    assert_eq!(proxy.chat(whole(json!({}))).status, 400);
}

#[test]
fn answers_that_never_end_roll_it_back_unless_the_stable_ones_are_as_long() {
    let endless = || Script::of(STORY).fails_after(8, Fault::Finish("length"));
    for (old_says, state) in [(Script::of(STORY), "rolled_back"), (endless(), "promoted")] {
        let [old, new] = [old_says, endless()].map(scripted_backend);
        let proxy = Proxy::probed(&rollout_config(
            &old,
            &new,
            &format!("{QUICK_ROLLOUT}rollout.steps = [0.3]"),
        ));
        wait_until("it is decided", || {
            proxy.chat(streamed(json!({}))).stream();
            proxy.rollout()["state"] != "running"
        });
        assert_eq!(proxy.rollout()["state"], state);
    }
}

#[test]
fn a_step_waits_for_evidence_and_for_its_least_time() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let config = rollout_config(&old, &new, &format!("{QUICK_ROLLOUT}rollout.steps = [0.5]"));
    let proxy = Proxy::probed(&config);
    assert_eq!(proxy.rollout()["waiting_for"], json!(["loops", "errors", "length", "broken"]));

    proxy.reload(&config.replace("'0s'", "'1h'"));
    wait_until("only time is lacking", || {
        proxy.assert_serves(2);
        proxy.rollout()["waiting_for"] == json!(["min_step"])
    });
    assert!(proxy.command(&["status"]).unwrap().contains("Waiting for: min_step"));
    proxy.reload(&config);
    wait_until("it is promoted on that evidence", || proxy.rollout()["state"] == "promoted");
}

#[test]
fn it_never_takes_a_rescue_and_rules_keep_requests_from_it_or_on_it() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let rule = |team: &str, backend: &str| {
        format!("[[rules]]\nwhen = 'headers[\"x-team\"] == \"{team}\"'\nbackends = ['{backend}']\n")
    };
    let rules = rule("careful", "old") + &rule("bold", "new");
    let proxy = Proxy::probed(&(rollout_config(&old, &new, MOST) + &rules));
    for team in ["careful"; 20].into_iter().chain(["bold"; 3]) {
        assert_eq!(proxy.chat_with(&[("x-team", team)], whole(json!({}))).status, 200);
    }
    assert_eq!((old.calls().len(), new.calls().len()), (20, 3));
    assert_eq!(proxy.metric("rollout_samples", &[]), 0);

    proxy.reload(&rollout_config(&old, &new, "rollout.steps = [0.000001]"));
    for script in [looping(), Script::fails(Fault::Status(500))] {
        old.set_script(script);
        proxy.chat(whole(json!({})));
        proxy.chat(streamed(json!({})));
    }
    assert_eq!(new.calls().len(), 3);
}

#[test]
fn one_that_is_down_gets_nothing_and_cannot_be_promoted() {
    let (old, new) = (healthy_backend(), MockBackend::new(Vllm).down());
    let proxy = Proxy::probed(&rollout_config(&old, &new, &format!("{QUICK_ROLLOUT}{MOST}")));
    proxy.assert_serves(20);
    assert_eq!(proxy.metric("failovers_total", &[]), 0);
    let rollout = proxy.rollout();
    assert_eq!(
        (&rollout["share"], &rollout["paused"]),
        (&json!(0.0), &json!("the canary is down"))
    );
    assert!(proxy.command(&["promote"]).unwrap_err().contains("`new` is down"));

    new.come_up();
    assert_eq!(proxy.serve_until_decided()["state"], "promoted");
}

#[test]
fn an_admitted_canary_is_the_last_backend_that_can_serve() {
    let (old, new) = (MockBackend::new(Vllm).down(), healthy_backend());
    let proxy = Proxy::probed(&rollout_config(&old, &new, ""));
    proxy.assert_serves(3);
    assert_eq!((proxy.metric("rollout_samples", &[]), proxy.admin("/readyz").status), (0, 503));
}

#[test]
fn observing_routes_and_decides_nothing_but_keeps_to_a_promotion() {
    for mode in ["observe", "bypass"] {
        let (old, new) = (healthy_backend(), healthy_backend());
        let proxy = Proxy::probed(&rollout_config(
            &old,
            &new,
            &format!("mode = '{mode}'\n{QUICK_ROLLOUT}{MOST}"),
        ));
        proxy.assert_serves(20);
        assert_eq!((new.calls().len(), &proxy.rollout()["state"]), (0, &json!("running")));
        proxy.command(&["promote"]).unwrap();
        proxy.assert_serves(5);
        assert_eq!(new.calls().len(), 5);
    }
}

#[test]
fn the_operator_can_promote_roll_back_and_eject_it() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::probed(&rollout_config(&old, &new, ""));
    assert!(proxy.command(&["eject", "new"]).unwrap().contains("it was ejected: operator"));
    assert!(proxy.command(&["promote"]).is_err());
    proxy.command(&["readmit", "new"]).unwrap();
    for (verb, state, asked) in
        [("promote", "promoted", (0, 4)), ("rollback", "rolled_back", (4, 4))]
    {
        let status: serde_json::Value = proxy.command(&[verb, "--json"]).unwrap().parse().unwrap();
        assert_eq!(status["rollout"]["state"], state);
        proxy.assert_serves(4);
        assert_eq!((old.calls().len(), new.calls().len()), asked);
    }

    proxy.reload(&backend_entry("old", &old, ""));
    assert!(
        proxy.rollout().is_null() && !proxy.admin("/metrics").text().contains("rollout_state{")
    );
    assert!(proxy.command(&["promote"]).unwrap_err().contains("no backend has role"));
}

#[test]
fn settings_that_could_never_decide_are_refused() {
    let (old, new, folder) = (healthy_backend(), healthy_backend(), tempfile::tempdir().unwrap());
    let file = folder.path().join("plumbline.toml");
    for (setting, complaint) in [
        ("steps = []", "must start above 0"),
        ("steps = [0, 0.5]", "must start above 0"),
        ("steps = [0.5, 0.1]", "never fall"),
        ("margins.loops = 0", "a margin of 0"),
    ] {
        std::fs::write(&file, rollout_config(&old, &new, &format!("rollout.{setting}"))).unwrap();
        let output = plumbline().args(["config", "check"]).arg(&file).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
    }
}

#[test]
fn requests_with_side_effects_stay_on_the_stable_backend_and_promote_nobody() {
    let (old, new) = (healthy_backend(), scripted_backend(Script::fails(Fault::Status(500))));
    let settings = format!("{QUICK_ROLLOUT}rollout.steps = [0.5]");
    let proxy = Proxy::probed(&rollout_config(&old, &new, &settings));
    let mcp = json!([{"type": "mcp", "server_label": "mail"}]);
    for fields in [json!({"background": true}), json!({"conversation": "c"}), json!({"tools": mcp})]
    {
        for _ in 0..30 {
            proxy.post(RESPONSES, fields.clone());
        }
    }
    assert_eq!((old.requests_to(RESPONSES).len(), new.requests_to(RESPONSES).len()), (90, 0));
    assert_eq!(
        (proxy.metric("rollout_samples", &[]), &proxy.rollout()["state"]),
        (0, &json!("running"))
    );
    assert_eq!(proxy.serve_until_decided()["state"], "rolled_back");
}

#[test]
fn what_the_stable_backend_answers_in_its_place_is_never_to_its_credit() {
    let (old, new) = (healthy_backend(), MockBackend::new(Llamacpp).start());
    let settings = format!("{QUICK_ROLLOUT}rollout.steps = [0.5]");
    let proxy = Proxy::probed(&rollout_config(&old, &new, &settings));
    wait_until("it is decided", || {
        // llama-server would ignore this field, so the request can't go there.
        assert_eq!(proxy.chat(whole(json!({"cache_salt": "tenant-7"}))).status, 200);
        proxy.rollout()["state"] != "running"
    });
    assert_eq!((&proxy.rollout()["state"], new.call_count()), (&json!("rolled_back"), 0));
}
