//! `plumbline reference` over real sockets. tests/oracle holds it to transformers and to vLLM.

#![cfg(test)]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use plumbline_test_support::{CHAT, Process, TIMEOUT, merged, plumbline, tiny_model, wait_until};
use plumbline_verdict::protocol::{SCORE_PATH, Scores};
use serde_json::{Value, json};
use tempfile::TempDir;

const KEY_VARIABLE: &str = "PLUMBLINE_REFERENCE_KEY";

struct Server {
    child: Process,
    address: String,
    model: TempDir,
}

fn command() -> Command {
    let mut command = plumbline();
    command.args(["reference", "--device", "cpu", "--threads", "1"]).env_remove(KEY_VARIABLE);
    command
}

/// A greedy request for 30 tokens, with `changes`.
fn request(changes: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let request =
        json!({"messages": messages, "temperature": 0, "max_tokens": 30, "ignore_eos": true});
    merged(request, changes)
}

impl Server {
    fn start(flags: &[&str]) -> Self {
        Self::start_with(&mut command(), flags)
    }

    fn start_with(command: &mut Command, flags: &[&str]) -> Self {
        let model = tiny_model::write();
        command.args(["--listen", "127.0.0.1:0", "--model"]).arg(model.path()).args(flags);
        let mut child = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let line = BufReader::new(child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        Self { child, address: line.strip_prefix("listening on http://").unwrap().into(), model }
    }

    fn send(&self, method: &str, path: &str, length: usize, body: &str) -> TcpStream {
        self.send_with(method, path, &format!("Content-Length: {length}"), body)
    }

    /// HTTP/1.0, so that the reply has no framing to undo.
    fn send_with(&self, method: &str, path: &str, header: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let request = format!("{method} {path} HTTP/1.0\r\n{header}\r\n\r\n{body}");
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn status_for(&self, authorization: &str, method: &str, path: &str) -> u16 {
        reply(self.send_with(method, path, &format!("Authorization: {authorization}"), "")).0
    }

    fn open(&self, path: &str, body: &Value) -> TcpStream {
        self.send("POST", path, body.to_string().len(), &body.to_string())
    }

    fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let (status, body) = reply(self.open(path, body));
        (status, serde_json::from_str(&body).unwrap())
    }

    fn choice(&self, changes: Value) -> Value {
        let (status, answer) = self.post(CHAT, &request(changes));
        assert_eq!(status, 200, "{answer}");
        answer["choices"][0].clone()
    }

    #[track_caller]
    fn assert_refuses(&self, path: &str, body: Value, expected: u16, words: &str) {
        let (status, answer) = self.post(path, &body);
        assert_eq!((status, &answer["error"]["code"]), (expected, &json!(expected)), "{answer}");
        assert!(
            answer["error"]["message"].as_str().unwrap().contains(words),
            "{words:?} in {answer}"
        );
    }
}

fn reply(mut stream: TcpStream) -> (u16, String) {
    let mut reply = String::new();
    stream.read_to_string(&mut reply).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.to_owned())
}

#[test]
fn it_answers_to_its_name() {
    let models = |server: &Server| -> Value {
        serde_json::from_str(&reply(server.send("GET", "/v1/models", 0, "")).1).unwrap()
    };
    let server = Server::start(&[]);
    assert_eq!(reply(server.send("GET", "/health", 0, "")).0, 200);
    assert_eq!(reply(server.send("GET", CHAT, 0, "")).0, 405);
    assert_eq!(reply(server.send("GET", "/tokenize", 0, "")).0, 404);
    assert_eq!(models(&server)["data"][0]["id"], server.model.path().to_str().unwrap());
    assert_eq!(models(&server)["data"][0]["owned_by"], "plumbline");

    let server = Server::start(&["--served-model-name", "tiny"]);
    assert_eq!(models(&server)["data"][0]["id"], "tiny");
    assert_eq!(server.post(CHAT, &request(json!({"model": "tiny"}))).1["model"], "tiny");
    server.assert_refuses(CHAT, request(json!({"model": "other"})), 404, "other");
}

#[test]
fn a_busy_port_is_reported_before_the_model_is_looked_for() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let output =
        command().args(["--model", "/no/such/model", "--listen", &address]).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), stderr.lines().count()), (Some(2), 1));
    assert!(stderr.contains(&format!("cannot listen on {address}")), "{stderr}");
}

#[test]
fn a_key_closes_every_route_but_health() {
    let server = Server::start_with(command().env(KEY_VARIABLE, "s3cret"), &[]);
    assert_eq!(reply(server.send("GET", "/health", 0, "")).0, 200);
    for (method, path, with_key) in [
        ("GET", "/v1/models", 200),
        ("POST", SCORE_PATH, 400),
        ("POST", CHAT, 400),
        ("GET", "/health/", 404),
    ] {
        assert_eq!(reply(server.send(method, path, 0, "")).0, 401, "{path}");
        for wrong in ["Bearer", "Bearer s3cre", "Bearer s3crets", "Basic s3cret", "s3cret"] {
            assert_eq!(server.status_for(wrong, method, path), 401, "{wrong} at {path}");
        }
        for right in ["Bearer s3cret", "bearer  s3cret"] {
            assert_eq!(server.status_for(right, method, path), with_key, "{right} at {path}");
        }
    }
}

#[test]
fn a_key_file_wins_over_the_environment_whatever_its_editor_added() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}in-file\r\n\r\n").unwrap();
    let flags = ["--key-file", file.path().to_str().unwrap()];
    let server = Server::start_with(command().env(KEY_VARIABLE, "in-env"), &flags);
    assert_eq!(server.status_for("Bearer in-file", "GET", "/v1/models"), 200);
    assert_eq!(server.status_for("Bearer in-env", "GET", "/v1/models"), 401);
}

#[test]
fn an_unusable_key_stops_the_start_and_is_not_shown() {
    for key in ["", "\n", "s3cret\nsecond", "s3cret and more", &"s3cret".repeat(1000)] {
        let flags = ["--model", "/no/such/model", "--listen", "127.0.0.1:0"];
        let output = command().args(flags).env(KEY_VARIABLE, key).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2));
        assert!(stderr.contains(KEY_VARIABLE) && !stderr.contains("s3cret"), "{stderr}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn every_working_thread_can_be_kept_to_idle_cores() {
    const SCHED_IDLE: &str = "5";
    let server = Server::start(&["--in-background"]);
    let threads = std::fs::read_dir(format!("/proc/{}/task", server.child.id())).unwrap();
    let policies = threads.filter_map(|thread| {
        let stat = std::fs::read_to_string(thread.unwrap().path().join("stat")).unwrap();
        (!stat.contains("(log)")).then(|| stat.split(' ').nth(40).unwrap().to_owned())
    });
    let policies: Vec<_> = policies.collect();
    assert!(
        policies.len() > 1 && policies.iter().all(|policy| policy == SCHED_IDLE),
        "{policies:?}"
    );
}

#[test]
fn a_supervised_server_ends_with_its_stdin_having_printed_nothing_more() {
    let mut server =
        Server::start_with(command().env(KEY_VARIABLE, "not-its-own"), &["--supervised"]);
    server.choice(json!({}));
    drop(server.child.stdin.take());
    assert!(server.child.wait().unwrap().success());
    assert_eq!(server.child.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stream_adds_up_to_the_whole_answer() {
    let server = Server::start(&[]);
    let mut settings = json!({"temperature": 1, "seed": 3, "logprobs": true, "top_logprobs": 2, "return_token_ids": true});
    let (_, whole) = server.post(CHAT, &request(settings.clone()));
    settings["stream"] = true.into();
    settings["stream_options"] = json!({"include_usage": true});
    let (_, events) = reply(server.open(CHAT, &request(settings)));
    let events = events.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    let chunks: Vec<Value> =
        events.map(|event| serde_json::from_str(&event[6..]).unwrap()).collect();
    let [role, tokens @ .., usage] = &chunks[..] else { panic!("{chunks:?}") };

    assert_eq!(role["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(role["prompt_token_ids"], whole["prompt_token_ids"]);
    assert_eq!((&usage["choices"], &usage["usage"]), (&json!([]), &whole["usage"]));
    assert_eq!(tokens.len(), 30);
    let (choices, whole) = (tokens.iter().map(|chunk| &chunk["choices"][0]), &whole["choices"][0]);
    let text: String =
        choices.clone().filter_map(|choice| choice["delta"]["content"].as_str()).collect();
    assert_eq!(text, whole["message"]["content"]);
    for (index, choice) in choices.enumerate() {
        assert_eq!(choice["token_ids"][0], whole["token_ids"][index]);
        assert_eq!(choice["logprobs"]["content"][0], whole["logprobs"]["content"][index]);
        assert_eq!(choice["finish_reason"].as_str(), (index == 29).then_some("length"));
    }
}

#[test]
fn scoring_an_answer_gives_the_raw_logprobs_that_generated_it() {
    let server = Server::start(&[]);
    let choice = server.choice(json!({
        "prompt_token_ids": [5, 6, 7], "logprobs": true, "top_logprobs": 3, "return_token_ids": true,
        "temperature": 0.7, "repetition_penalty": 1.5, "seed": -1,
    }));
    let ids = &choice["token_ids"];
    let request = json!({
        "token_ids": [5, 6, 7], "top": 1, "candidates": [9, ids[0]], "answer_ids": ids, "answer_top": 3,
    });
    let scores: Scores = serde_json::from_value(server.post(SCORE_PATH, &request).1).unwrap();
    assert_eq!((scores.top.len(), scores.answer.len()), (1, 30));
    assert_eq!((scores.candidates[0].id, scores.candidates[1]), (9, scores.answer[0].token));
    for (position, entry) in
        scores.answer.iter().zip(choice["logprobs"]["content"].as_array().unwrap())
    {
        for (ours, theirs) in
            [(position.token, entry), (position.top[2], &entry["top_logprobs"][2])]
        {
            assert_eq!(theirs["id"], ours.id);
            assert!((theirs["logprob"].as_f64().unwrap() - f64::from(ours.logprob)).abs() < 1e-4);
        }
    }
}

#[test]
fn an_answer_ends_at_a_stop_token_a_stop_string_or_its_limit() {
    let server = Server::start(&[]);
    let whole = server.choice(json!({"return_token_ids": true, "max_completion_tokens": 20}));
    let (ids, text) =
        (whole["token_ids"].as_array().unwrap(), whole["message"]["content"].as_str().unwrap());
    assert_eq!((ids.len(), &whole["finish_reason"]), (20, &json!("length")));

    let stopped = server.choice(json!({"return_token_ids": true, "stop_token_ids": [ids[4]]}));
    let end = ids.iter().position(|id| *id == ids[4]).unwrap();
    assert_eq!(stopped["token_ids"], json!(ids[..=end]));
    assert_eq!((&stopped["finish_reason"], &stopped["stop_reason"]), (&json!("stop"), &ids[4]));

    let stop: String = text.chars().skip(3).take(3).collect();
    let stopped = server.choice(json!({"stop": stop}));
    assert_eq!(stopped["message"]["content"], text[..text.find(&stop).unwrap()]);
    assert_eq!(stopped["stop_reason"], stop);

    let ended = server.choice(
        json!({"ignore_eos": false, "temperature": 50, "seed": 1, "max_tokens": null, "return_token_ids": true}),
    );
    assert_eq!(ended["token_ids"].as_array().unwrap().last().unwrap(), tiny_model::VOCAB - 1);
    assert_eq!((&ended["finish_reason"], &ended["stop_reason"]), (&json!("stop"), &Value::Null));
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let server = Server::start(&[]);
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (changes, words) in [
        (json!({"n": 2}), "`n`"),
        (json!({"tool_choice": "required"}), "tool_choice"),
        (json!({"response_format": {"type": "json_object"}}), "response_format"),
        (json!({"logit_bias": {"1": 5}}), "logit_bias"),
        (json!({"messages": image}), "image_url"),
        (json!({"temperature": -1}), "temperature"),
        (json!({"top_p": "high"}), "top_p"),
        (json!({"max_tokens": 0}), "max_tokens"),
        (json!({"max_tokens": u64::MAX}), "context length"),
        (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (json!({"stop": [""]}), "stop"),
        (json!({"prompt_token_ids": [tiny_model::VOCAB]}), "vocabulary"),
    ] {
        server.assert_refuses(CHAT, request(changes), 400, words);
    }
    server.choice(
        json!({"n": 1, "tool_choice": "auto", "logit_bias": {}, "seed": null, "user": "u"}),
    );

    for (body, words) in [
        (json!("text"), "JSON"),
        (json!({"token_ids": []}), "no tokens"),
        (json!({"token_ids": vec![0; tiny_model::CONTEXT], "answer_ids": [1]}), "context length"),
        (json!({"token_ids": [1], "candidates": [999]}), "vocabulary"),
        (json!({"token_ids": [1], "images": ["data:,"]}), "no vision tower"),
        (json!({"token_ids": [1], "top": 257}), "top"),
        (json!({"token_ids": [1], "temperature": 0}), "temperature"),
    ] {
        server.assert_refuses(SCORE_PATH, body, 400, words);
    }
    assert_eq!(reply(server.send("POST", SCORE_PATH, 1 << 30, "")).0, 413);
}

#[test]
fn long_answers_share_the_server_and_end_when_their_clients_leave() {
    let server = Server::start(&[]);
    let endless =
        |stream| server.open(CHAT, &request(json!({"max_tokens": null, "stream": stream})));
    for stream in [true, false] {
        // One fewer than may run at once. Had those of the first round stayed, none would be free.
        let _clients: Vec<_> = (0..15).map(|_| endless(stream)).collect();
        server.choice(json!({}));
        assert_eq!(server.post(SCORE_PATH, &json!({"token_ids": [1]})).0, 200);
    }
    let mut clients: Vec<_> = (0..16).map(|_| endless(true)).collect();
    clients.iter_mut().for_each(|client| client.read_exact(&mut [0; 1000]).unwrap());
}

#[test]
fn a_full_queue_is_a_503_and_scoring_has_its_own() {
    let server = Server::start(&[]);
    let unfinished: Vec<_> = (0..200).map(|_| server.send("POST", CHAT, 9, "{")).collect();
    let status = || server.post(CHAT, &request(json!({}))).0;
    wait_until("the queue is full", || status() == 503);
    assert_eq!(server.post(SCORE_PATH, &json!({"token_ids": [1]})).0, 200);
    drop(unfinished);
    wait_until("the queue has room", || status() == 200);
}
