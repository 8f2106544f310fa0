//! A model that the reference does not implement, and one that it runs only with overrides.

use std::fs;

use plumbline_test_support::*;
use serde_json::{Value, json};

/// A faithful server, whose model's config has changed since it started.
fn server_with(changes: Value) -> Reference {
    let server = Reference::healthy();
    let path = server.folder.path().join("config.json");
    let config = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    fs::write(path, merged(config, changes).to_string()).unwrap();
    server
}

fn serve(server: &Reference, settings: &str) -> Proxy {
    let (folder, url) = (server.folder.path(), &server.url);
    Proxy::probed(&format!(
        "model.source = {folder:?}\n{settings}\nshadow.device = 'cpu'\n[[backends]]\nurl = '{url}'\n"
    ))
}

#[test]
fn serve_says_once_what_still_protects_it() {
    let server = server_with(json!({"model_type": "rwkv"}));
    let proxy = serve(&server, "");

    let line = proxy.logged("does not support this model");
    assert!(["rwkv", "still checked", "shadow.url"].iter().all(|it| line.contains(it)), "{line}");
    assert!(!line.contains("retry_in"), "{line}");
    assert_eq!(proxy.chat(numbered_request(0, json!({}))).status, 200);
    assert_eq!(proxy.log().matches("rwkv").count(), 1);
    let status = proxy.status();
    let protections = status["backends"][0]["protections"].as_array().unwrap();
    let is_on = |name| protections.iter().any(|it| it["name"] == name && it["on"] == true);
    assert_eq!((is_on("prompt_check"), is_on("answer_check")), (true, false));
    assert!(proxy.command(&["status"]).unwrap().contains("rwkv"));
}

#[test]
fn check_says_so_first_and_compares_the_rest() {
    let server = server_with(json!({"model_type": "rwkv"}));
    let mut command = plumbline();
    command.args(["check", "--device=cpu", "--backend", &server.url, "--model"]);
    let output = command.arg(server.folder.path()).output().unwrap();

    let stderr = String::from_utf8(output.stderr).unwrap();
    let line = stderr.lines().next().unwrap();
    assert!(
        ["rwkv", "still checked", "--reference"].iter().all(|it| line.contains(it)),
        "{stderr}"
    );
    assert_eq!(output.status.code(), Some(2));
    assert!(output.stdout.starts_with(b"INCONCLUSIVE"));
}

#[test]
fn overrides_reach_the_reference() {
    let server = server_with(json!({"model_type": "rwkv"}));
    let proxy = serve(&server, "model.config_overrides = { model_type = 'llama' }");
    wait_until("the reference is up", || proxy.status()["reference"] == "up");

    let mut command = plumbline();
    command.args(["check", "--device=cpu", "--backend", &server.url, "--model"]);
    command.arg(server.folder.path()).args(["--config-overrides", r#"{"model_type": "llama"}"#]);
    assert!(command.output().unwrap().stdout.starts_with(b"PASS"));
}
