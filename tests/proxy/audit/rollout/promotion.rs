//! A promotion changes where requests go, and not what they mean.

use plumbline_test_support::*;
use serde_json::json;

/// Promotes `new`, and runs `check` then, and again after a restart that `old` doesn't survive.
fn once_promoted(old: &RunningBackend, new: &RunningBackend, check: impl Fn(&Proxy)) {
    let folder = tempfile::tempdir().unwrap();
    let config = rollout_config(old, new, &format!("state_dir = {:?}", folder.path()));
    let proxy = Proxy::probed(&config);
    proxy.command(&["promote"]).unwrap();
    check(&proxy);
    wait_until("it is saved", || proxy.rollout()["saved"] == true);
    drop(proxy);
    old.crash();
    let proxy = Proxy::start(&config, &[]);
    proxy.wait_for_states(&["down", "healthy"]);
    check(&proxy);
}

#[test]
fn a_promoted_llama_server_still_gets_requests_in_its_own_words() {
    let (old, new) = (healthy_backend(), MockBackend::new(Llamacpp).start());
    once_promoted(&old, &new, |proxy| {
        for request in [whole, streamed] {
            assert_eq!(proxy.chat(request(json!({"repetition_penalty": 1.05}))).status, 200);
            let body = new.last_call().body;
            assert_eq!(
                (&body["repeat_penalty"], body.get("repetition_penalty")),
                (&json!(1.05), None)
            );
        }
    });
    assert_eq!((old.call_count(), new.call_count()), (0, 4));
}

#[test]
fn the_old_name_the_new_name_and_adapters_all_work_after_a_promotion() {
    let old = MockBackend::new(Vllm).with(|old| old.adapters = vec!["poet"]).start();
    let new = MockBackend::new(Vllm).with(|new| {
        (new.name, new.entry) = ("teller-fp8", "model = 'teller-fp8'");
        new.adapters = vec!["poet", "lawyer"];
    });
    let new = new.start();
    once_promoted(&old, &new, |proxy| {
        for (asked, sent) in [
            (MODEL, "teller-fp8"),
            ("teller-fp8", "teller-fp8"),
            ("poet", "poet"),
            ("lawyer", "lawyer"),
        ] {
            assert_eq!(proxy.chat(whole(json!({"model": asked}))).status, 200, "{asked}");
            assert_eq!(new.last_call().body["model"], sent);
        }
    });
    assert_eq!(old.call_count(), 0);
}

#[test]
fn an_adapter_that_only_one_of_them_has_never_gets_the_others_bare_model() {
    let with_adapter = |script| {
        MockBackend::new(Vllm).with(|it| it.adapters = vec!["poet"]).script(script).start()
    };
    let ask = |old: &RunningBackend, new: &RunningBackend| {
        let proxy = Proxy::probed(&rollout_config(old, new, ""));
        proxy.command(&["promote"]).unwrap();
        proxy.chat(whole(json!({"model": "poet"}))).status
    };
    let bare = MockBackend::new(Llamacpp).start();
    assert_eq!(ask(&with_adapter(Script::of(STORY)), &bare), 200);
    assert_eq!(ask(&bare, &with_adapter(Script::fails(Fault::Status(500)))), 500);
    assert_eq!(bare.call_count(), 0);
}
