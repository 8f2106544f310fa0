//! Starting the proxy, and watching it.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn it_starts_before_its_backends_and_is_ready_once_a_serving_one_is_up() {
    let (a, b) = (StandIn::new(Trtllm).down(), StandIn::new(Vllm).down());
    let flags = [format!("first={}", a.url()), format!("spare={}", b.url())];
    let proxy = Proxy::start("", &["--backend", &flags[0], "--backend", &flags[1]]);
    wait_until("both are down", || proxy.states() == ["down", "down"]);
    assert_eq!((proxy.admin("/healthz").status, proxy.admin("/readyz").status), (200, 503));
    let reply = proxy.chat(streamed(json!({})));
    assert_eq!((reply.status, &reply.json()["error"]["code"]), (502, &json!("backend_down")));

    b.come_up();
    wait_until("the fallback is up", || proxy.states() == ["down", "healthy"]);
    assert_eq!(proxy.admin("/readyz").status, 503);
    assert_eq!(proxy.chat(whole(json!({}))).whole().rescued.as_deref(), Some("down"));

    a.come_up();
    wait_until("it is ready", || proxy.admin("/readyz").status == 200);
    assert_eq!(proxy.chat(whole(json!({}))).whole().rescued, None);
    assert_eq!((a.calls().len(), b.calls().len()), (1, 1));
}

#[test]
fn status_shows_each_backend_and_which_server_it_is() {
    let mut backends: Vec<Running> =
        Dialect::ALL.map(|dialect| StandIn::new(dialect).start()).into();
    for entry in ["", "dialect = 'sglang'"] {
        backends.push(StandIn::new(Sglang).with(|s| (s.owner, s.entry) = ("acme", entry)).start());
    }
    let proxy = Proxy::before(&backends.iter().collect::<Vec<_>>(), "");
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

#[test]
fn a_file_with_every_section_is_accepted() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("plumbline.toml");
    let text = r#"
        mode = "guard"
        listen = "127.0.0.1:8080"
        admin = "127.0.0.1:9090"
        state_dir = "/var/lib/plumbline"
        [model]
        source = "Qwen/Qwen3-32B"
        [[backends]]
        name = "trtllm"
        url = "http://127.0.0.1:8000"
        [[backends]]
        name = "vllm"
        url = "http://vllm:8000"
        role = "fallback"
        [guard]
        on_loop = "failover"
        max_hold = "2s"
        nudge = true
        [canonicalize]
        mode = "auto"
        [shadow]
        sample = 0.01
        device = "auto"
        gpu_memory = "3GiB"
        [admission]
        enabled = true
        [rollout]
        steps = [0.01, 0.1, 0.5]
        min_step = "5m"
        [[rules]]
        name = "watch OCR closely"
        when = 'images > 0 && headers["x-team"] == "ocr"'
        shadow.sample = 0.2
    "#;
    for (text, code) in [(text.to_owned(), 0), (text.replace("nudge", "fudge"), 2)] {
        std::fs::write(&file, text).unwrap();
        let output = plumbline().args(["config", "check"]).arg(&file).output().unwrap();
        assert_eq!(output.status.code(), Some(code), "{output:?}");
    }
}

#[test]
fn what_keeps_it_from_starting_gets_one_clear_message_and_exit_code_2() {
    let a = StandIn::new(Vllm).start();
    let (url, folder) = (a.url(), tempfile::tempdir().unwrap());
    let (busy, free) = (url.trim_start_matches("http://"), "127.0.0.1:0");
    let missing = folder.path().join("no-such-model");
    let cases = [
        (vec![free, "--backend", &url, "--model", missing.to_str().unwrap()], "no-such-model"),
        (vec![busy, "--backend", &url], busy),
        (vec![free, "--backend", "htp:/nowhere"], "htp:/nowhere"),
        (vec![free], "--backend"),
    ];
    for (flags, named) in cases {
        let output = plumbline().args(["serve", "--admin", free, "--listen"]).args(flags).output();
        let output = output.unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), message.lines().count()), (Some(2), 1), "{message}");
        assert!(message.contains(named) && output.stdout.is_empty(), "{message}");
    }
}
