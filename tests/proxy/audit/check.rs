//! `plumbline check`.

use std::fs;
use std::process::{Command, Output};

use plumbline_test_support::*;
use serde_json::{Value, json};

fn run(model: &Reference, backend: &str, flags: &[&str]) -> Output {
    let mut command = plumbline();
    command
        .args(["check", "--device=cpu", "--backend", backend, "--model"])
        .arg(model.folder.path());
    command.args(flags).output().unwrap()
}

/// The exit code and the JSON report, with `model` as the reference.
pub fn check(model: &Reference, backend: &str, flags: &[&str]) -> (i32, Value) {
    let output = run(model, backend, &[flags, &["--json", "--reference", &model.url]].concat());
    let report = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    (output.status.code().unwrap(), report)
}

#[test]
fn a_faithful_backend_passes_with_a_reference_of_the_checks_own() {
    let healthy = Reference::healthy();
    let output = run(&healthy, &healthy.url, &[]);
    assert_eq!(output.status.code(), Some(0), "{output:?}");
    assert!(output.stdout.starts_with(b"PASS"));
}

#[test]
fn wrong_weights_differ_at_the_first_token_and_the_curl_line_shows_it() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    let (code, report) = check(&healthy, &divergent.url, &[]);
    let finding = &report["findings"][0];
    assert_eq!(
        (code, &report["verdict"], &finding["kind"]),
        (1, &json!("fail"), &json!("first_token"))
    );

    let script =
        format!("curl() {{ printf %s \"$5\"; }}; {}", finding["reproduce"].as_str().unwrap());
    let body = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
    let url = format!("{}/v1/chat/completions", divergent.url);
    let reply = send("POST", &url, &[], str::from_utf8(&body).unwrap()).finish().json();
    let logprob = reply["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
    assert_eq!(finding["tokens"][0]["backend"], format!("{logprob:.2}"));
}

#[test]
fn a_default_penalty_is_told_from_wrong_logits() {
    let healthy = Reference::healthy();
    let penalised = Reference::start(1.0, |folder| {
        fs::write(folder.path().join("generation_config.json"), r#"{"repetition_penalty": 1.2}"#)
            .unwrap();
    });
    let (_, report) = check(&healthy, &penalised.url, &[]);
    assert_eq!(report["findings"][0]["kind"], "answer");
    assert!(
        report["findings"][0]["cause"].as_str().unwrap().contains("penalty of about 1.2,"),
        "{report}"
    );
}

#[test]
fn a_measured_tolerance_lets_a_noisier_backend_pass() {
    let (healthy, coarse) = (Reference::healthy(), Reference::start(1.3, |_| {}));
    assert_eq!(check(&healthy, &coarse.url, &["--tolerance=0.1"]).0, 1);
    let (code, report) = check(&healthy, &coarse.url, &["--calibrate"]);
    assert_eq!(code, 0);
    assert_eq!(
        check(&healthy, &coarse.url, &["--tolerance", &report["measured_tolerance"].to_string()]).0,
        0
    );
}

const MARKUP: &str = "\"></span><script>document.title='run'</script><img src=x>";

/// Replays an incident, saved as Windows would, on a backend that answers in HTML.
fn page_with_markup(healthy: &Reference) -> String {
    let backend = Interceptor::editing(healthy, |_, choice| {
        (choice["message"]["content"], choice["token_ids"]) = (json!(MARKUP), Value::Null);
        200
    });
    let [incident, page] = ["incident.json", "page.html"]
        .map(|name| healthy.folder.path().join(name).display().to_string());
    let request = numbered_request(
        1,
        json!({"messages": [{"role": "user", "content": format!("it's {MARKUP}")}]}),
    );
    fs::write(
        &incident,
        format!("\u{feff}{:#}\r\n", json!({"version": 1, "kind": "rescue", "request": request})),
    )
    .unwrap();
    let (code, report) = check(healthy, &backend.url, &["--request", &incident, "--html", &page]);
    assert_eq!((code, &report["requests"][0]["answer"]), (1, &json!(MARKUP)));
    page
}

#[test]
fn an_incident_replays_and_markup_in_an_answer_stays_text() {
    let healthy = Reference::healthy();
    let page = fs::read_to_string(page_with_markup(&healthy)).unwrap();
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("<img"));
}

#[test]
#[ignore = "needs Chromium"]
fn browser_shows_the_page_and_makes_no_element_of_an_answer() {
    let healthy = Reference::healthy();
    let page = page_with_markup(&healthy);
    let dom = dom_in_browser(&format!("file://{page}"));
    assert!(
        dom.contains("<title>FAIL") && !dom.contains("<script") && !dom.contains("<img"),
        "{dom}"
    );
    assert_eq!(
        dom.matches("<rect").count(),
        dom.matches("nats below").count() - dom.matches("nats below the").count()
    );
    assert!(dom.matches("<rect").count() >= MARKUP.len());
}

#[test]
fn what_cannot_be_checked_says_why_and_exits_with_2() {
    let (healthy, down) = (Reference::healthy(), MockBackend::new(Vllm).down());
    let file = healthy.folder.path().join("request.json").display().to_string();
    for (backend, request, message) in [
        (&down.url(), r#"{"messages": [{"role": "user", "content": "Hi"}]}"#, "is not up"),
        (&healthy.url, r#"{"version": 1, "kind": "rescue"}"#, "keep_requests"),
        (&healthy.url, r#"{"version": 3, "kind": "rescue"}"#, "format version 3"),
        (&healthy.url, "{", "not JSON"),
    ] {
        fs::write(&file, request).unwrap();
        let output = run(&healthy, backend, &["--request", &file]);
        assert!(
            output.status.code() == Some(2)
                && String::from_utf8_lossy(&output.stderr).contains(message),
            "{output:?}"
        );
    }
    let output = run(&healthy, &healthy.url, &["--json", "--reference", &down.url()]);
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &report["verdict"]), (Some(2), &json!("inconclusive")));
}
