//! Canonical prompts: verifying them, and forcing them on a backend.

use plumbline_test_support::*;
use serde_json::{Value, json};

fn settings(model: &Model, mode: &str) -> String {
    format!("{}canonicalize.mode = '{mode}'\n", model.config())
}

fn canonical(said: &str) -> String {
    format!("<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n")
}

fn asking(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// Its operator gave it a template of their own.
fn retemplated(dialect: Dialect) -> RunningBackend {
    MockBackend::new(dialect).with(|s| s.after_message = "##").start()
}

#[test]
fn enforce_sends_the_ids_by_each_servers_own_means_and_reports_the_rest() {
    let model = Model::chatml();
    for dialect in Dialect::ALL {
        let a = retemplated(dialect);
        let proxy = Proxy::in_front_of(&[&a], &settings(&model, "enforce"));
        let by_probe = proxy.metric("prompt_mismatches_total", &[]);
        assert_eq!(proxy.chat(streamed(json!({}))).body, a.last_call().sent);
        assert_eq!(proxy.chat(whole(json!({}))).body, a.last_call().sent);
        if let Vllm | Trtllm | Sglang = dialect {
            assert!(a.calls().iter().all(|call| call.prompt == canonical(QUESTION)));
            proxy.expect_metric("prompts_enforced_total", &["reason=enforce"], 2);
            proxy.expect_metric("prompt_checks_total", &["result=same"], 1);
        } else {
            proxy.expect_metric("prompts_skipped_total", &["reason=cannot_force"], 2);
            proxy.expect_metric("prompt_mismatches_total", &[], by_probe + 2);
        }
    }
}

#[test]
fn a_request_that_llm_d_sends_to_a_prefill_pod_gets_no_ids() {
    let (model, a) = (Model::chatml(), retemplated(Vllm));
    let proxy = Proxy::in_front_of(&[&a], &settings(&model, "enforce"));
    proxy.chat_with(&[("x-prefiller-host-port", "127.0.0.1:9")], whole(json!({}))).whole();
    assert_eq!(a.last_call().body["kv_transfer_params"], Value::Null);
    proxy.expect_metric("prompts_skipped_total", &["reason=cannot_force"], 1);
}

#[test]
fn auto_and_verify_report_an_operators_template_and_leave_it_alone() {
    let model = Model::chatml();
    let cases = [
        (Vllm, "auto", "kind=text"),
        (Llamacpp, "auto", "kind=text"),
        (Trtllm, "auto", "kind=count"),
        (Sglang, "verify", "kind=text"),
        (Edgellm, "verify", "kind=count"),
    ];
    for (dialect, mode, kind) in cases {
        let a = retemplated(dialect);
        let proxy = Proxy::in_front_of(&[&a], &settings(&model, mode));
        let by_probe = proxy.metric("prompt_mismatches_total", &[kind]);
        let request = whole(asking(json!([text(QUESTION), text(" Please.")])));
        for _ in 0..3 {
            proxy.chat(request.clone()).whole();
            assert_eq!(a.last_call().body, request);
        }
        proxy.expect_metric("prompt_mismatches_total", &["backend=a", kind], by_probe + 3);
        assert!(proxy.logged("prompt mismatch").contains("canonicalize.mode = \"enforce\""));
        assert_eq!(proxy.log().matches("prompt mismatch").count(), 1);
    }
}

#[test]
fn a_mismatch_is_logged_with_its_first_token_and_without_users_text_unless_allowed() {
    let model = Model::chatml();
    // The probes' prompts have one part each, and so agree.
    let a = MockBackend::new(Vllm).with(|a| a.between_parts = "\n").start();
    for log_text in [false, true] {
        let allowed = format!("canonicalize.log_text = {log_text}");
        let proxy = Proxy::in_front_of(&[&a], &(model.config() + &allowed));
        proxy.chat(whole(asking(json!([text("The keeper"), text(" climbed"), text(QUESTION)]))));
        let line = proxy.logged("prompt mismatch");
        let at = model.encode("<|im_start|>user\nThe keeper").len();
        assert!(line.contains(&format!("token {at} differs")) && line.contains("\\n"), "{line}");
        let id = format!("{}:", model.encode(" keeper")[0]);
        assert_eq!([line.contains("keeper"), line.contains(&id)], [log_text; 2], "{line}");
    }
}

#[test]
fn auto_forces_ids_only_where_a_known_fault_would_strike() {
    let model = Model::chatml();
    let a = MockBackend::new(Trtllm).start();
    let proxy = Proxy::in_front_of(&[&a], &model.config());
    proxy.chat(whole(json!({}))).whole();
    assert_eq!(a.last_call().body, whole(json!({})));

    proxy.chat(whole(asking(json!([text(QUESTION), text(" Please.")])))).whole();
    assert_eq!(a.last_call().prompt, canonical(&format!("{QUESTION} Please.")));
    proxy.expect_metric("prompts_enforced_total", &["reason=joined_parts"], 1);
    assert_eq!(proxy.metric("prompt_mismatches_total", &[]), 0);

    for dialect in [Vllm, Trtllm, Sglang] {
        let a = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a], &model.config());
        proxy.chat(whole(json!({"tools": tools(CHAT)}))).whole();
        assert!(a.last_call().prompt.contains(&tools(CHAT).to_string()), "{dialect:?}");
        proxy.expect_metric("prompts_enforced_total", &["reason=null_keys"], 1);
    }
}

#[test]
fn auto_keeps_vllm_from_joining_a_tool_results_parts() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], &Model::chatml().config());
    let result = json!({"role": "tool", "content": [text("wind"), text("ward")]});
    proxy.chat(whole(json!({"messages": [{"role": "user", "content": QUESTION}, result]}))).whole();
    assert!(a.last_call().prompt.contains("windward"));
    proxy.expect_metric("prompts_enforced_total", &["reason=joined_parts"], 1);
}

#[test]
fn off_and_the_mode_observe_force_nothing() {
    let (model, a) = (Model::chatml(), MockBackend::new(Trtllm).start());
    let request = whole(asking(json!([text(QUESTION), text(" Now"), text(" please.")])));
    for (settings, counted) in
        [(settings(&model, "off"), 0), (settings(&model, "enforce") + "mode = 'observe'", 1)]
    {
        let proxy = Proxy::in_front_of(&[&a], &settings);
        proxy.chat(request.clone()).whole();
        assert_eq!(a.last_call().body, request);
        proxy.expect_metric("prompt_mismatches_total", &["kind=joined_parts"], counted);
    }
}

#[test]
fn what_has_no_canonical_prompt_goes_through_untouched() {
    let model = Model::chatml();
    let a = MockBackend::new(Vllm).with(|a| a.adapters = vec!["poet"]).start();
    let template = "{% if refuse %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}";
    model.write("chat_template.jinja", template);
    let proxy = Proxy::in_front_of(&[&a], &settings(&model, "enforce"));
    let ids = model.encode(QUESTION);
    for fields in [
        json!({"model": "poet"}),
        json!({"kv_transfer_params": {"do_remote_decode": true}}),
        json!({"kv_transfer_params": {"prompt_token_ids": ids}}),
        json!({"prompt_token_ids": ids}),
        json!({"chat_template": "{{ messages }}"}),
        json!({"chat_template_kwargs": {"refuse": true}}),
    ] {
        let request = whole(fields);
        proxy.chat(request.clone()).whole();
        assert_eq!(a.last_call().request.body, request.to_string().into_bytes());
    }
    for (reason, count) in [("other_model", 1), ("own_prompt", 4), ("render_failed", 1)] {
        proxy.expect_metric("prompts_skipped_total", &[&format!("reason={reason}")], count);
    }
    proxy.chat(whole(json!({}))).whole();
    assert_eq!(a.last_call().prompt, QUESTION);
}

#[test]
fn an_end_of_turn_id_that_the_backend_would_miss_is_sent() {
    let missing = |dialect| MockBackend::new(dialect).with(|s| s.misses_end_of_turn = true).start();
    let model = Model::chatml();
    // The probe finds the first out. For the second, the model's own files give it away.
    for (a, declared) in [(missing(Vllm), true), (missing(Trtllm), false)] {
        if !declared {
            model.write("generation_config.json", json!({"eos_token_id": 0}));
        }
        assert_ne!(a.chat(&whole(json!({}))).whole().content(), STORY);
        let proxy = Proxy::in_front_of(&[&a], &model.config());
        assert_eq!(proxy.chat(whole(json!({"stop_token_ids": [5]}))).whole().content(), STORY);
        assert!(a.last_call().body["stop_token_ids"].as_array().unwrap().contains(&json!(5)));
        proxy.chat(whole(json!({"ignore_eos": true})));
        assert!(a.last_call().body["stop_token_ids"].is_null());
    }
}

#[test]
fn an_answer_about_an_image_goes_on_by_ids_only_where_the_image_survives() {
    let model = Model::chatml();
    let a = scripted_backend(cut_after(3));
    let mut request = streamed(asking(json!([text(QUESTION), png(280, 56)])));
    request["stream_options"] = json!({"include_usage": true});
    for (dialect, method) in
        [(Trtllm, "method=ids"), (Vllm, "method=prefill"), (Sglang, "method=prefill")]
    {
        let b = MockBackend::new(dialect).start();
        let proxy = Proxy::in_front_of(&[&a, &b], &model.config());
        let answer = proxy.chat(request.clone()).stream();
        assert_eq!(answer.content(), STORY);
        assert_eq!(answer.usage.unwrap().0, a.last_call().ids.len() as u64);
        assert_eq!(
            b.last_call().prompt,
            canonical(&format!("{QUESTION}{IMAGE}")) + "The keeper climbed"
        );
        assert_eq!(b.last_call().images, 1);
        proxy.expect_metric("failovers_total", &[method], 1);
    }
}

#[test]
fn an_image_of_unknown_size_is_still_put_in_its_place_and_never_fetched() {
    let (a, host) = (MockBackend::new(Trtllm).start(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a], &Model::chatml().config());
    let image = json!({"type": "image_url", "image_url": {"url": host.url() + "/cat.png"}});
    proxy.chat(whole(asking(json!([text(QUESTION), image])))).whole();
    assert_eq!(a.last_call().prompt, canonical(&format!("{QUESTION}{IMAGE}")));
    proxy.expect_metric("prompts_skipped_total", &["reason=unknown_size"], 1);
    assert!(host.requests().is_empty());
}

#[test]
fn bad_images_are_left_for_the_backend_to_refuse() {
    let a = MockBackend::new(Trtllm).start();
    let proxy = Proxy::in_front_of(&[&a], &Model::chatml().config());
    let not_base64 =
        json!({"type": "image_url", "image_url": {"url": "data:image/png;base64,@@@"}});
    for image in [png(u32::MAX, u32::MAX), png(2_000_000_000, 30), not_base64] {
        let request = whole(asking(json!([text(QUESTION), image])));
        let reply = proxy.chat(request.clone());
        assert_eq!((reply.status, reply.body), (400, a.chat(&request).body));
    }
    proxy.chat(whole(asking(json!([text(QUESTION), png(56, 56)])))).whole();
    assert_eq!(a.last_call().prompt, canonical(&format!("{QUESTION}{IMAGE}")));
}

#[test]
fn a_template_that_never_ends_harms_no_request() {
    let (model, a) = (Model::chatml(), healthy_backend());
    let template = "{% if spin %}{% for i in range(99999) %}{% for j in range(99999) %}\
                    {% endfor %}{% endfor %}{% endif %}{{ messages[0].content }}";
    model.write("chat_template.jinja", template);
    let proxy = Proxy::in_front_of(&[&a], &settings(&model, "enforce"));
    std::thread::scope(|scope| {
        let request = whole(json!({"chat_template_kwargs": {"spin": true}}));
        let spinning = scope.spawn(|| proxy.chat(request).whole());
        assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
        assert_eq!(spinning.join().unwrap().content(), STORY);
    });
    for call in a.calls() {
        assert_eq!(call.is_forced, call.body["chat_template_kwargs"].is_null());
    }
    proxy.expect_metric("prompts_skipped_total", &["reason=render_failed"], 1);
}
