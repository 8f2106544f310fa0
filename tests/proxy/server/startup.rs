//! What the proxy starts with, and what keeps it from starting.

use plumbline_test_support::*;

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
    let a = healthy_backend();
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
