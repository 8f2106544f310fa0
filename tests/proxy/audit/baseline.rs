//! Holding a server to a trusted one's answers, with no model.

use std::fs;
use std::path::PathBuf;

use plumbline_test_support::*;
use serde_json::{Value, json};

fn check(backend: &str, flags: &[&str]) -> (i32, Value, String) {
    let output =
        plumbline().args(["check", "--json", "--backend", backend]).args(flags).output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code().unwrap(), report, String::from_utf8(output.stderr).unwrap())
}

fn record(trusted: &Reference) -> PathBuf {
    let file = trusted.folder.path().join("baseline.json");
    let (code, report, log) = check(&trusted.url, &["--record", file.to_str().unwrap()]);
    assert!(file.exists(), "{code} {report} {log}");
    file
}

/// With a context that the long document has to be halved for.
fn server(mlp_factor: f32, file: &str, changes: Value) -> Reference {
    Reference::start(mlp_factor, |folder| {
        for (file, changes) in
            [("config.json", json!({"max_position_embeddings": 3000})), (file, changes)]
        {
            let path = folder.path().join(file);
            let old = fs::read(&path).map_or(json!({}), |it| serde_json::from_slice(&it).unwrap());
            fs::write(path, merged(old, changes).to_string()).unwrap();
        }
    })
}

fn with_mlp(factor: f32) -> Reference {
    server(factor, "config.json", json!({}))
}

#[test]
fn the_same_server_passes_and_each_change_is_named() {
    let trusted = with_mlp(1.0);
    let file = record(&trusted);
    let saved: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    assert_eq!(saved["version"], 1);
    assert!(
        saved["questions"].as_array().unwrap().iter().any(|it| it["name"] == "repeated document")
    );
    // As an editor on Windows would save it again.
    fs::write(&file, format!("\u{feff}{saved:#}").replace('\n', "\r\n")).unwrap();

    let template =
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:";
    for (server, kind) in [
        (with_mlp(1.0), Value::Null),
        (with_mlp(-1.0), json!("first_token")),
        (server(1.0, "tokenizer_config.json", json!({"chat_template": template})), json!("prompt")),
        (
            server(1.0, "generation_config.json", json!({"repetition_penalty": 1.3})),
            json!("answer"),
        ),
    ] {
        let (_, report, log) = check(&server.url, &["--baseline", file.to_str().unwrap()]);
        let kinds = report["findings"].as_array().expect(&log).iter().map(|it| &it["kind"]);
        assert_eq!(
            kinds.clone().find(|&it| it != "broken").unwrap_or(&Value::Null),
            &kind,
            "{report}"
        );
        assert!(report["baseline"].is_string());
    }
}

#[test]
fn a_trusted_server_is_the_baseline_where_there_is_no_model() {
    let (trusted, wrong) = (with_mlp(1.0), with_mlp(-1.0));
    let (code, report, _) = check(&wrong.url, &["--reference", &trusted.url]);
    assert_eq!((code, &report["findings"][0]["kind"]), (1, &json!("first_token")));
}

#[test]
fn a_backend_and_a_canary_are_held_to_theirs() {
    let (trusted, wrong) = (with_mlp(1.0), with_mlp(-1.0));
    let file = record(&trusted);
    let entry = |name, url: &str, role| {
        format!(
            "[[backends]]\nname = '{name}'\nurl = '{url}'\nrole = '{role}'\nbaseline = {file:?}\n"
        )
    };
    let old = entry("old", &trusted.url, "serve");

    let proxy = Proxy::probed(&(entry("new", &wrong.url, "serve") + &old));
    proxy.wait_for_states(&["ejected", "healthy"]);
    assert_eq!(proxy.status()["backends"][1]["verdict"], "sound");

    let proxy = Proxy::probed(&(old + &entry("new", &wrong.url, "canary")));
    wait_until("it is rolled back", || proxy.rollout()["reason"] == "it was ejected: divergence");
}

#[test]
fn a_file_that_is_no_baseline_is_refused_by_name() {
    let server = healthy_backend();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("baseline.json");
    for (text, why) in [
        ("", "no file from `check --record`"),
        ("{\"version\": 1}", "missing field"),
        ("{\"version\": 2}", "format version 2"),
    ] {
        fs::write(&file, text).unwrap();
        let (code, _, log) = check(&server.url(), &["--baseline", file.to_str().unwrap()]);
        assert!(code == 2 && log.contains(why) && log.contains("baseline.json"), "{log}");
    }
}
