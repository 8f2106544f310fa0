//! `plumbline config`, through the binary.
#![cfg(test)]

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const EXAMPLE: &str = "config/examples/plumbline.toml";

/// The exit code, stdout and stderr.
fn run(args: &[&str], stdin: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plumbline"));
    command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

#[test]
fn check_and_serve_refuse_a_file_in_the_same_words() {
    let backend = "[[backends]]\nurl = 'http://127.0.0.1:1'\n";
    for (mistakes, count) in [("rol = 'serve'\n[[rules]]\nwhen = 'image > 0'", 2), (backend, 1)] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{backend}{mistakes}")).unwrap();
        let path = file.path().to_str().unwrap();
        let checked = run(&["config", "check", path], "");
        assert_eq!((checked.0, checked.2.matches("error: ").count()), (2, count), "{}", checked.2);
        assert_eq!(run(&["serve", "--config", path, "--listen", "0", "--admin", "0"], ""), checked);
    }
}

#[test]
fn a_file_from_stdin_is_checked_without_its_secrets() {
    let text = include_str!("../config/examples/canary.toml");
    assert_eq!(run(&["config", "check", "-"], text).0, 2);
    let checked = run(&["config", "check", "--syntax-only", "-"], text);
    assert_eq!(checked, (0, "- is valid\n".into(), String::new()));
}

#[test]
fn it_says_which_rules_a_request_meets() {
    let image = json!({"type": "image_url", "image_url": {"url": "data:,"}});
    let body = json!({"messages": [{"role": "user", "content": [image]}]}).to_string();
    let args = ["config", "check", EXAMPLE, "--request", "-", "--header", "X-Team: ocr"];
    let (code, text, _) = run(&args, &body);
    assert_eq!(code, 0);
    assert!(text.starts_with("met      rule 1 \"watch OCR closely\"\nnot met  rule 2"), "{text}");
    assert!(text.contains("\nshadow.sample = 0.2\n"), "{text}");

    let args = ["config", "check", EXAMPLE, "--json", "--header", "user-agent: loadgen/2"];
    let shown: Value = serde_json::from_str(&run(&args, "").1).unwrap();
    assert_eq!(shown["rules"][0], json!({"number": 1, "name": "watch OCR closely", "met": false}));
    assert_eq!(shown["settings"]["guard"]["on_loop"], "off");
}

#[test]
fn it_says_where_a_request_that_is_only_relayed_may_go() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let entries = ["a", "b"].map(|name| {
        format!(
            "[[backends]]\nname = '{name}'\nurl = 'http://127.0.0.1:1'\n\
             [[rules]]\nwhen = 'model == \"{name}\"'\nbackends = ['{name}']\n"
        )
    });
    std::fs::write(&file, entries.concat()).unwrap();
    let path = file.path().to_str().unwrap();
    for (route, body, backends, warning) in [
        ("/v1/embeddings/", r#"{"model": "b"}"#, json!(["b"]), "only relays"),
        ("/v1/models", "", json!(null), "only relays"),
        ("/v1/chat/completions", r#"{"model": "b", "top_p": NaN}"#, json!([]), "403"),
    ] {
        let args = ["config", "check", path, "--json", "--request", "-", "--route", route];
        let (code, shown, warnings) = run(&args, body);
        let shown: Value = serde_json::from_str(&shown).unwrap();
        assert_eq!((code, &shown["settings"]["backends"]), (0, &backends));
        assert!(warnings.contains(warning), "{warnings}");
    }
}

#[test]
fn a_request_that_cannot_be_tried_is_refused_by_cause() {
    for (flag, value, stdin, words) in
        [("--header", "hunter2", "", "NAME: VALUE"), ("--route", "chat", "", "takes a path")]
    {
        let (code, _, error) = run(&["config", "check", EXAMPLE, flag, value], stdin);
        assert!(code == 2 && error.contains(words) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_schema_is_the_committed_one() {
    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let committed = include_str!("../config/plumbline.schema.json");
    assert_eq!(parse(&run(&["config", "schema"], "").1), parse(committed));
}
