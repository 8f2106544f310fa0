//! What the log holds, and that neither a client nor its reader can turn it against the proxy.

use std::io::Write;
use std::time::Instant;

use plumbline_test_support::*;
use serde_json::{Value, json};

const DEFAULT: &str = "";
const AS_JSON: &[&str] = &["--log-format", "json"];

fn logging(
    backends: &[&RunningBackend],
    settings: &str,
    flags: &[&str],
    log_filter: &str,
) -> Proxy {
    let config = config_for(backends, &format!("guard.retry_burst = 1000\n{settings}"));
    Proxy::launch(&config, Launch { flags, log_filter, ..Launch::default() }).once_probed()
}

fn objects(log: &str) -> Vec<Value> {
    log.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("{line}")))
        .collect()
}

#[test]
fn no_level_shows_a_prompt_an_answer_or_a_key() {
    let model = Model::chatml();
    let a = fails_on_request().with(|a| a.entry = "probe_key = 'tangerine-probe'").start();
    let b = MockBackend::new(Llamacpp).with(|b| b.entry = "api_key = 'tangerine-own'").start();
    let settings = model.config() + "client_keys = ['tangerine-client']";
    let headers = [("authorization", "Bearer tangerine-client"), ("baggage", "user=tangerine")];
    for (filter, backends) in
        [(DEFAULT, &[&a, &b][..]), ("debug", &[&a, &b]), ("debug", &[&a]), ("trace", &[&a, &b])]
    {
        let mut proxy = logging(backends, &settings, &[], filter);
        for request in failing_requests("tangerine") {
            proxy.chat_with(&headers, request);
        }
        assert_eq!(
            proxy.chat_with(&[("x-api-key", "tangerine-wrong")], whole(json!({}))).status,
            401
        );
        send("GET", &format!("{}/tangerine?key=tangerine", proxy.url), &headers, "").finish();
        wait_until("a prompt has differed", || {
            let page = proxy.admin("/metrics").text();
            page.lines().any(|line| line.contains("result=\"different\"") && !line.ends_with(" 0"))
        });
        let shown = proxy.admin("/metrics").text() + &proxy.admin("/status").text();
        let log = proxy.stop();
        for event in [" loop ", "rescued", "prompt mismatch"] {
            assert!(log.contains(event), "no {event:?} in {log}");
        }
        assert_eq!(log.contains("DEBUG"), filter != DEFAULT);
        for secret in ["tangerine", "lighthouse", "keeper", "climbed", "!!!"] {
            let leak = log.lines().chain(shown.lines()).find(|line| line.contains(secret));
            assert_eq!(leak, None, "at {filter:?}");
        }
    }
}

#[test]
fn json_lines_have_a_time_a_level_a_message_and_typed_fields() {
    let (a, b) = (fails_on_request().start(), healthy_backend());
    let mut proxy = logging(&[&a, &b], "", AS_JSON, DEFAULT);
    proxy.chat_with(&[("x-request-id", "r-1")], streamed(json!({"user": "loop"})));
    let lines = objects(&proxy.stop());
    assert!(lines.iter().all(|line| line["time"].as_str().unwrap().ends_with('Z')));
    let line = lines.iter().find(|line| line["message"] == "loop").unwrap();
    assert_eq!([&line["level"], &line["request_id"], &line["backend"]], ["info", "r-1", "a"]);
    assert!(line["onset"].is_u64(), "{line}");
}

#[test]
fn a_supervised_reference_and_a_last_error_are_json_too() {
    let model = tiny_model::write();
    let settings = format!("model.source = {:?}\nshadow.device = 'cpu'", model.path());
    let a = healthy_backend();
    let mut proxy = logging(&[&a], &settings, AS_JSON, DEFAULT);
    wait_until("the reference is up", || {
        proxy.admin("/status").text().contains("\"reference\":\"up\"")
    });
    let lines = objects(&proxy.stop());
    assert!(lines.iter().any(|line| line["message"].as_str().unwrap().starts_with("scoring on")));

    let output = plumbline().arg("serve").env("PLUMBLINE_LOG_FORMAT", "json").output().unwrap();
    let lines = objects(&String::from_utf8(output.stderr).unwrap());
    assert_eq!((output.status.code(), &lines[0]["level"]), (Some(2), &json!("error")));
}

#[test]
fn text_that_the_operator_chose_to_log_forges_no_line() {
    let (model, a, b) = (Model::chatml(), fails_on_request().start(), healthy_backend());
    let settings = model.config() + "canonicalize.log_text = true";
    let forgery = "x\n2030-01-01 ERROR forged\r\x1b[2K\u{85}\u{2028}";
    let id = "x\" backend=\"forged\" \t\\";
    for flags in [&[][..], AS_JSON] {
        let mut proxy = logging(&[&a, &b], &settings, flags, "plumbline=debug");
        for request in failing_requests(forgery) {
            proxy.chat_with(&[("x-request-id", id)], request);
        }
        wait_until("a prompt could not be rendered", || {
            !proxy
                .admin("/metrics")
                .text()
                .contains("prompts_skipped_total{reason=\"render_failed\"} 0")
        });
        let log = proxy.stop();
        assert!(log.contains(&Value::from(id).to_string()), "{log}");
        for line in log.split_terminator('\n') {
            assert!(!line.contains(|c: char| c.is_control() || c == '\u{2028}'), "{line:?}");
            assert!(!line.starts_with("2030") && !line.contains("backend=\"forged"), "{line}");
        }
    }
}

#[test]
fn a_flood_of_one_line_is_counted_and_hides_no_other() {
    const REQUESTS: u64 = 400;
    let (a, started) = (fails_on_request().start(), Instant::now());
    let mut proxy = logging(&[&a], "admission.enabled = false", AS_JSON, DEFAULT);
    for _ in 0..REQUESTS {
        assert_eq!(proxy.chat_with(&[], whole(json!({"user": "500"}))).status, 500);
    }
    proxy.chat_with(&[], whole(json!({"user": "loop"})));
    let lines = objects(&proxy.stop());

    let is_flood = |line: &&Value| line["message"] == "not rescued";
    let written = lines.iter().filter(is_flood).count() as u64;
    let notices = lines.iter().filter(|line| line["like"] == "not rescued");
    let left_out: u64 = notices.map(|line| line["lines"].as_u64().unwrap()).sum();
    assert_eq!(written + left_out, REQUESTS + 1);
    assert!(written <= 100 * (started.elapsed().as_secs() / 10 + 1), "{written}");
    assert!(lines.iter().any(|line| line["message"] == "loop"));
}

#[test]
fn a_full_or_closed_stderr_stops_neither_requests_nor_the_exit() {
    let (a, b) = (fails_on_request().start(), healthy_backend());
    for is_closed in [false, true] {
        let launch =
            Launch { log_filter: "plumbline=debug", leaves_log_unread: true, ..Launch::default() };
        let mut proxy = Proxy::launch(&config_for(&[&a, &b], ""), launch).once_probed();
        let (reader, mut writer) = proxy.log_pipe.take().unwrap();
        let _unread = (!is_closed).then_some(reader);
        // It blocks once the pipe is full, and ends when the pipe closes.
        std::thread::spawn(move || while writer.write_all(&[b'\n'; 1 << 20]).is_ok() {});
        for _ in 0..40 {
            let answer = proxy.chat_with(&[], streamed(json!({"user": "cut"}))).stream();
            assert_eq!(answer.content(), STORY);
        }
        proxy.stop();
    }
}

#[test]
fn a_mistyped_filter_or_format_is_named() {
    let run = |variable, value| {
        let output = plumbline().arg("serve").env(variable, value).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(run("PLUMBLINE_LOG", "plumbline=loud").contains("ignoring PLUMBLINE_LOG"));
    assert!(run("PLUMBLINE_LOG_FORMAT", "xml").contains("text, json"));
}
