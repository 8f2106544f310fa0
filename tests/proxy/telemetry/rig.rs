//! A proxy whose stderr is the test's own business, and traffic that meets every kind of trouble.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read};
use std::process::Child;
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

pub struct Served {
    child: Child,
    pub url: String,
    admin: String,
    log: String,
    /// Both ends of its stderr. Nothing reads it until [`Served::listen`].
    pub pipe: Option<(BufReader<PipeReader>, PipeWriter)>,
    reading: Option<JoinHandle<String>>,
    _folder: TempDir,
}

impl Served {
    /// Its backends are named and probed as those of [`Proxy::before`].
    pub fn start(backends: &[&Running], settings: &str, flags: &[&str], filter: &str) -> Self {
        let mut config = format!("guard.max_hold = '10m'\nguard.retry_burst = 1000\n{settings}\n");
        for (backend, name) in backends.iter().zip('a'..) {
            let (url, role) = (backend.url(), if name == 'a' { "serve" } else { "fallback" });
            config += &format!("[[backends]]\nname = '{name}'\nurl = '{url}'\nrole = '{role}'\n");
            config += &format!("{}\n", backend.entry());
        }
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("plumbline.toml");
        std::fs::write(&file, config).unwrap();

        let (reader, writer) = io::pipe().unwrap();
        let child = (plumbline().args(["serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0"]))
            .args(flags)
            .arg("--config")
            .arg(file)
            .env("PLUMBLINE_LOG", filter)
            .stderr(writer.try_clone().unwrap())
            .spawn()
            .unwrap();
        let (mut reader, mut log) = (BufReader::new(reader), String::new());
        while !log.contains(", admin on ") {
            reader.read_line(&mut log).unwrap();
            assert!(!log.starts_with("error"), "{log}");
        }
        let after = |text| {
            let rest = log.split_once(text).unwrap().1;
            rest.split([',', '"', ' ', '\n']).next().unwrap().to_owned()
        };
        let (url, admin) = (after("listening on "), after(", admin on "));
        let pipe = Some((reader, writer));
        let served = Self { child, url, admin, log, pipe, reading: None, _folder: folder };
        wait_until("the backends are probed", || !served.page("/status").contains("\"probing\""));
        served
    }

    /// Reads its stderr from now on.
    pub fn listen(mut self) -> Self {
        let (mut reader, _) = self.pipe.take().unwrap();
        self.reading = Some(std::thread::spawn(move || {
            let mut log = Vec::new();
            reader.read_to_end(&mut log).unwrap();
            String::from_utf8(log).unwrap()
        }));
        self
    }

    pub fn chat(&self, headers: &[(&str, &str)], request: Value) -> Reply {
        send("POST", &format!("{}{CHAT}", self.url), headers, &request.to_string()).finish()
    }

    pub fn page(&self, path: &str) -> String {
        send("GET", &format!("{}{path}", self.admin), &[], "").finish().text()
    }

    /// Stops it as an orchestrator would, and gives all that was read of its log.
    pub fn stop(&mut self) -> String {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        wait_until("it exits", || self.child.try_wait().unwrap().is_some());
        assert!(self.child.wait().unwrap().success());
        self.log.clone() + &self.reading.take().map_or(String::new(), |log| log.join().unwrap())
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What a request's `user` field can ask of a [`moody`] server.
const MOODS: [&str; 7] = ["fine", "loop", "cut", "error", "500", "400", "garbage"];

/// A server that goes wrong as the request's `user` says, and joins parts as no template does.
pub fn moody() -> StandIn {
    StandIn::new(Vllm).with(|server| server.between_parts = "\n").decides(|call| {
        match call.body["user"].as_str().unwrap_or_default() {
            "loop" => looping(),
            "cut" if call.body["stream"] == true => Script::of(STORY).fails_after(5, Fault::Cut),
            "cut" => Script::fails(Fault::HangUp),
            "error" => Script::of(STORY).fails_after(5, Fault::Error),
            "500" => Script::fails(Fault::Status(500)),
            "400" => Script::fails(Fault::Status(400)),
            "garbage" => Script::looping("", "!"),
            _ => Script::of(STORY),
        }
    })
}

/// A request in each mood, streamed and not, with `text` in its prompt. Then some that can't be
/// rendered or moved.
pub fn troubles(text: &str) -> Vec<Value> {
    let parts = json!([{"type": "text", "text": text}, {"type": "text", "text": QUESTION}]);
    let messages = json!([{"role": "user", "content": parts}]);
    let image =
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{text}")}});
    let odd = [
        json!({"messages": [{"role": "user", "content": [image]}]}),
        json!({"messages": [{"role": text, "content": {text: text}}]}),
        json!({"model": text, "user": "500"}),
        json!({text: text, "user": "cut", "stop": [text], "cache_salt": text}),
    ];
    let moods = MOODS.map(|mood| json!({"messages": messages, "user": mood}));
    moods
        .into_iter()
        .chain(odd)
        .flat_map(|change| [whole(change.clone()), streamed(change)])
        .collect()
}
