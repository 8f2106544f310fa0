//! `plumbline render`, from a folder and from a hub.

#![allow(clippy::unwrap_used, reason = "helpers of tests may panic too")]

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use plumbline_test_support::Port;
use plumbline_test_support::hub::{COMMIT, LARGE_ETAG, MODEL, MockHub};
use serde_json::{Value, json};
use tempfile::TempDir;

const TEMPLATE: &str =
    "{% for m in messages %}{{ m.content or raise_exception('Empty') }}{% endfor %}";
const REQUEST: &str = r#"{"messages": [{"role": "user", "content": "b a"}]}"#;

fn tokenizer() -> String {
    let model = json!({"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "a": 1, "b": 2}});
    json!({"pre_tokenizer": {"type": "Whitespace"}, "model": model}).to_string()
}

/// A scratch folder that is the model, the working directory and the user's home.
struct Folder(TempDir);

struct Run {
    code: Option<i32>,
    rows: Vec<Value>,
    stderr: String,
}

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("tokenizer.json", &tokenizer());
        folder.write("chat_template.jinja", TEMPLATE);
        folder.write("request.json", REQUEST);
        folder
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn run(&self, args: &str, variables: &[(&str, &str)]) -> Run {
        let mut command = Command::new(env!("CARGO_BIN_EXE_plumbline"));
        command
            .current_dir(&self.0)
            .env_clear()
            .env("HOME", self.0.path())
            .envs(variables.iter().copied());
        let output = command.arg("render").args(args.split(' ')).output().unwrap();
        let rows = String::from_utf8(output.stdout).unwrap();
        let rows = rows.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        Run { code: output.status.code(), rows, stderr: String::from_utf8(output.stderr).unwrap() }
    }

    fn download(&self, hub: &MockHub, variables: &[(&str, &str)]) -> Run {
        self.run(
            &format!("--model {MODEL} request.json"),
            &[&[("HF_ENDPOINT", &*hub.url)], variables].concat(),
        )
    }

    fn cached(&self, file: &str) -> PathBuf {
        self.0.path().join(".cache/huggingface/hub/models--acme--tiny").join(file)
    }
}

impl Run {
    #[track_caller]
    fn assert_rendered(&self) {
        let row = json!({"text": "b a", "token_ids": [2, 1], "placeholders": []});
        assert_eq!((self.code, &self.rows), (Some(0), &vec![row]), "{}", self.stderr);
    }

    #[track_caller]
    fn assert_failed(&self, naming: &str) {
        assert_eq!(self.code, Some(2));
        assert!(self.stderr.contains(naming), "{}", self.stderr);
    }
}

#[test]
fn renders_a_request_however_it_was_saved() {
    let folder = Folder::new();
    folder.run("--model . request.json", &[]).assert_rendered();
    folder.write("request.json", &format!("\u{feff}{}\r\n\r\n", REQUEST.replace(", ", ",\r\n")));
    folder.run("--model . request.json", &[]).assert_rendered();
}

#[test]
fn every_line_gets_a_row_and_only_bad_input_fails_the_run() {
    let folder = Folder::new();
    let lines = format!("{}\r\n\r\n{REQUEST}\n", REQUEST.replace("b a", ""));
    folder.write("requests.jsonl", &lines);
    let run = folder.run("--model . --jsonl requests.jsonl", &[]);
    assert_eq!(
        (run.code, &run.rows[0]),
        (Some(0), &json!({"error": "chat template: Empty (line 1)"}))
    );

    folder.write("requests.jsonl", &format!("\n{{\n{lines}"));
    let run = folder.run("--model . --jsonl requests.jsonl", &[]);
    run.assert_failed("requests.jsonl, line 2: bad request");
    assert_eq!(run.rows[2]["text"], "b a");
}

#[test]
fn flags_choose_the_template_its_variables_and_the_time() {
    let folder = Folder::new();
    folder.write("t.jinja", "{{ strftime_now('%d %H') }} {{ x }} {{ messages[0].role }}");
    folder.write("request.json", &REQUEST.replace("user", "developer"));
    let args = r#"--model . --template t.jinja --template-kwargs {"x":1.0} --now 2026-01-15T23:00:00-08:00 request.json"#;
    assert_eq!(folder.run(args, &[]).rows[0]["text"], "15 23 1.0 system");
    assert_eq!(folder.run(&format!("--as-is {args}"), &[]).rows[0]["text"], "15 23 1.0 developer");
    let run = folder.run("--model . --profile hunyuan-image-3 request.json", &[]);
    assert_eq!(run.rows[0]["text"], "<|startoftext|>b a\n\n\n\nAssistant: ");
}

#[test]
fn bad_usage_names_its_cause() {
    let folder = Folder::new();
    folder.write("broken.jinja", "\n{% for %}");
    for (args, naming) in [
        ("--model ./gone request.json", "cannot open model ./gone"),
        ("--model tokenizer.json request.json", "name the model's folder"),
        ("--model . gone.json", "gone.json"),
        ("--model . tokenizer.json", "`messages`"),
        ("--model . --template broken.jinja request.json", "line 2"),
        ("--model . --now noon request.json", "expected a time like"),
    ] {
        folder.run(args, &[]).assert_failed(naming);
    }
}

#[test]
fn downloads_once_into_the_standard_layout() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    folder.download(&hub, &[]).assert_rendered();
    assert_eq!(fs::read_to_string(folder.cached("refs/main")).unwrap(), COMMIT);
    let link = fs::read_link(folder.cached(&format!("snapshots/{COMMIT}/tokenizer.json"))).unwrap();
    assert_eq!(link, PathBuf::from("../../blobs").join(LARGE_ETAG));
    assert!(folder.cached(&format!(".no_exist/{COMMIT}/config.json")).is_file());

    hub.state().requests.clear();
    folder.download(&hub, &[]).assert_rendered();
    folder.download(&hub, &[("HF_HUB_OFFLINE", "1")]).assert_rendered();
    assert_eq!(hub.state().requests.len(), 1, "only the branch is resolved again");
    hub.state().down = true;
    folder.download(&hub, &[]).assert_rendered();
}

#[test]
fn the_variables_place_the_cache_and_the_token_stays_with_the_hub() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    folder.write("home/token", "from-file\n");
    for (variables, cache, token) in [
        (&[("HF_HOME", "~/home")][..], "home/hub", "from-file"),
        (&[("HF_HOME", "home"), ("HF_HUB_CACHE", "own"), ("HF_TOKEN", "given")], "own", "given"),
        (&[("XDG_CACHE_HOME", "xdg"), ("HF_TOKEN", "given")], "xdg/huggingface/hub", "given"),
    ] {
        folder.download(&hub, variables).assert_rendered();
        assert!(folder.0.path().join(cache).join("models--acme--tiny").is_dir(), "{cache}");
        for request in hub.state().requests.drain(..) {
            assert_eq!(
                request.contains(&format!("bearer {token}")),
                !request.contains("/blob"),
                "{request}"
            );
        }
    }
}

#[test]
fn an_interrupted_download_resumes_in_the_next_run() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    (hub.state().cut_after, hub.state().refuse_ranges) = (Some(30), true);
    folder.download(&hub, &[]).assert_failed("tokenizer.json: HTTP 503");
    assert!(!folder.cached(&format!("snapshots/{COMMIT}/tokenizer.json")).exists());

    hub.state().refuse_ranges = false;
    hub.state().requests.clear();
    folder.download(&hub, &[]).assert_rendered();
    let fetches: Vec<_> =
        hub.state().requests.drain(..).filter(|head| head.contains("/blob")).collect();
    assert!(fetches[0].contains("bytes=30-") && fetches[1].contains("bytes=60-"), "{fetches:?}");
}

#[test]
fn a_server_that_cannot_resume_starts_over() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    folder.write(
        folder.cached(&format!("blobs/{LARGE_ETAG}.incomplete")).to_str().unwrap(),
        "{\"pre",
    );
    hub.state().ignore_ranges = true;
    folder.download(&hub, &[]).assert_rendered();
}

#[test]
fn an_engines_ref_is_never_moved() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    let (engines, path) = ("f".repeat(40), folder.cached("refs/main"));
    folder.write(path.to_str().unwrap(), &engines);
    folder.download(&hub, &[]).assert_rendered();
    folder.download(&hub, &[("HF_HUB_OFFLINE", "1")]).assert_rendered();
    assert_eq!(fs::read_to_string(path).unwrap(), engines);
}

#[test]
fn only_a_download_with_the_right_hash_enters_the_cache() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    let wrong = "0".repeat(64).leak();
    hub.state().etag = Some(wrong);
    folder.download(&hub, &[]).assert_failed("another hash");
    assert!(!folder.cached(&format!("blobs/{wrong}")).exists());

    let digest = ring::digest::digest(&ring::digest::SHA256, tokenizer().as_bytes());
    let right = String::from_iter(digest.as_ref().iter().map(|byte| format!("{byte:02x}"))).leak();
    hub.state().etag = Some(right);
    let spoilt = folder.cached(&format!("blobs/{right}.incomplete"));
    folder.write(spoilt.to_str().unwrap(), "not its start");
    folder.download(&hub, &[]).assert_rendered();
    assert_eq!(fs::read_to_string(spoilt).unwrap(), "not its start");
}

#[test]
fn a_hub_that_limits_requests_is_waited_for() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    hub.state().limited = 5;
    folder.download(&hub, &[]).assert_rendered();
}

#[test]
fn proxy_variables_are_read_as_python_reads_them() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    let closed = Port::reserve();
    let (http, socks) = (closed.url(), closed.url().replace("http", "socks5"));
    let proxied = [("HTTP_PROXY", &*http), ("ALL_PROXY", &socks)];
    folder.download(&hub, &proxied).assert_failed("refused");
    folder.download(&hub, &[proxied[0], ("NO_PROXY", "a, 127.0.0.1")]).assert_rendered();
}

#[test]
fn a_model_that_cannot_be_had_is_one_clear_error() {
    let (folder, hub) = (Folder::new(), MockHub::start(tokenizer(), TEMPLATE));
    let missing = folder.run("--model acme/gone request.json", &[("HF_ENDPOINT", &hub.url)]);
    missing.assert_failed("shows no such model (a private or gated one needs HF_TOKEN)");
    assert_eq!(missing.stderr.lines().count(), 1);
    folder.download(&hub, &[("HF_HUB_OFFLINE", "true")]).assert_failed("HF_HUB_OFFLINE");
    hub.state().down = true;
    folder.download(&hub, &[]).assert_failed("is unreachable: HTTP 503");
}
