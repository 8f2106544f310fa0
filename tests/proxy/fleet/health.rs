//! Finding out whether a backend is up, and which server it is.

use plumbline_test_support::*;
use serde_json::{Value, json};

#[test]
fn it_starts_before_its_backends_and_is_ready_once_a_serving_one_is_up() {
    let (a, b) = (MockBackend::new(Trtllm).down(), MockBackend::new(Vllm).down());
    let flags = [format!("first={}", a.url()), format!("spare={}", b.url())];
    let proxy = Proxy::start("", &["--backend", &flags[0], "--backend", &flags[1]]);
    proxy.wait_for_states(&["down", "down"]);
    assert_eq!((proxy.admin("/healthz").status, proxy.admin("/readyz").status), (200, 503));
    let reply = proxy.chat(streamed(json!({})));
    assert_eq!((reply.status, &reply.json()["error"]["code"]), (502, &json!("backend_down")));

    b.come_up();
    proxy.wait_for_states(&["down", "healthy"]);
    assert_eq!(proxy.admin("/readyz").status, 503);
    assert_eq!(proxy.chat(whole(json!({}))).whole().rescued.as_deref(), Some("down"));

    a.come_up();
    wait_until("it is ready", || proxy.admin("/readyz").status == 200);
    assert_eq!(proxy.chat(whole(json!({}))).whole().rescued, None);
    assert_eq!((a.calls().len(), b.calls().len()), (1, 1));
}

#[test]
fn status_shows_each_backend_and_which_server_it_is() {
    let mut backends: Vec<RunningBackend> =
        Dialect::ALL.map(|dialect| MockBackend::new(dialect).start()).into();
    for entry in ["", "dialect = 'sglang'"] {
        backends
            .push(MockBackend::new(Sglang).with(|s| (s.owner, s.entry) = ("acme", entry)).start());
    }
    let proxy = Proxy::in_front_of(&backends.iter().collect::<Vec<_>>(), "");
    let status = |flags: &[&str]| {
        let output = plumbline().args(["status", "--admin", &proxy.admin]).args(flags).output();
        let output = output.unwrap();
        assert_eq!(output.status.code(), Some(0));
        String::from_utf8(output.stdout).unwrap()
    };
    let json: Value = serde_json::from_str(&status(&["--json"])).unwrap();
    let column = |key: &str| -> Value {
        json["backends"].as_array().unwrap().iter().map(|backend| backend[key].clone()).collect()
    };
    let dialects = ["vllm", "trtllm", "sglang", "llamacpp", "edgellm", "openai", "sglang"];
    assert_eq!(column("dialect"), json!(dialects));
    assert_eq!(column("weight"), json!([1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]));

    let text = status(&[]);
    let row = text.lines().find(|line| line.starts_with("b ")).unwrap();
    assert_eq!(row.split_whitespace().take(3).collect::<Vec<_>>(), ["b", "fallback", "healthy"]);
    let page = proxy.admin("/metrics").text();
    assert!(page.lines().all(|line| line.starts_with("plumbline_") || line.starts_with('#')));
    assert_eq!(proxy.metric("backend_state", &["state=healthy"]), 7);
    assert_eq!(proxy.admin(CHAT).status, 404);
}
