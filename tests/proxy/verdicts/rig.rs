//! Servers with real logits, and a switchboard that makes one of them misbehave on demand.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{CHAT, MODEL, Port, Proxy, plumbline, send, wait_until, whole};
use crate::tiny_model;

/// `plumbline reference` on a tiny model that is sure of itself and speaks in letters.
pub struct Server {
    pub url: String,
    pub folder: TempDir,
    process: Child,
}

impl Server {
    pub fn healthy() -> Self {
        Self::start(1.0, |_| {})
    }

    /// The same model with one layer's sign wrong.
    pub fn divergent() -> Self {
        Self::start(-1.0, |_| {})
    }

    pub fn start(mlp_factor: f32, edit: impl FnOnce(&TempDir)) -> Self {
        let folder = tiny_model::write();
        scale(&folder, "lm_head.weight", |row| {
            if u8::try_from(row).is_ok_and(|byte| byte.is_ascii_alphabetic()) { 8.0 } else { 0.0 }
        });
        scale(&folder, "model.layers.0.mlp.down_proj.weight", |_| mlp_factor);
        edit(&folder);
        let mut command = plumbline();
        command.args(["reference", "--device=cpu", "--threads=1", "--listen=127.0.0.1:0"]);
        command.args(["--served-model-name", MODEL, "--model"]).arg(folder.path());
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { url: line.strip_prefix("listening on ").unwrap().to_owned(), folder, process }
    }

    /// A proxy that samples every request, with this server as its reference. The first of
    /// `backends` serves as `a`, with `entry` in its table, and the second is its fallback `b`.
    pub fn shadowing(&self, backends: &[&str], entry: &str, settings: &str) -> Proxy {
        let mut config = format!(
            "model.source = {:?}\nshadow.url = '{}'\nshadow.sample = 1\n{settings}\n",
            self.folder.path(),
            self.url
        );
        for (url, own) in backends
            .iter()
            .zip([format!("name = 'a'\n{entry}"), "name = 'b'\nrole = 'fallback'".into()])
        {
            config += &format!("[[backends]]\nurl = '{url}'\n{own}\n");
        }
        let proxy = Proxy::start(&config, &[]);
        wait_until("the reference is up and the backends are probed", || {
            proxy.admin("/status").json()["reference"] == "up"
                && !proxy.states().contains(&"probing".to_owned())
        });
        proxy
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn scale(folder: &TempDir, tensor: &str, factor_of_row: impl Fn(usize) -> f32) {
    let path = folder.path().join("model.safetensors");
    let mut file = std::fs::read(&path).unwrap();
    let data = 8 + usize::from_le_bytes(*file.first_chunk().unwrap());
    let header: Value = serde_json::from_slice(&file[8..data]).unwrap();
    let number = |key: &str, at: usize| header[tensor][key][at].as_u64().unwrap() as usize;
    let values = &mut file[data + number("data_offsets", 0)..data + number("data_offsets", 1)];
    for (at, value) in values.as_chunks_mut().0.iter_mut().enumerate() {
        *value =
            (f32::from_le_bytes(*value) * factor_of_row(at / number("shape", 1))).to_le_bytes();
    }
    std::fs::write(path, file).unwrap();
}

type Rule = Arc<dyn Fn(&Value, &mut Value) -> u16 + Send + Sync>;

/// Stands in front of a server, and may change its answers to requests that aren't streamed.
pub struct Switchboard {
    pub url: String,
    target: Arc<Mutex<String>>,
    _port: Port,
}

impl Switchboard {
    pub fn to(server: &Server) -> Self {
        Self::editing(server, |_, _| 200)
    }

    /// `rule` gets a request and its answer's first choice, and gives the status.
    pub fn editing(
        server: &Server,
        rule: impl Fn(&Value, &mut Value) -> u16 + Send + Sync + 'static,
    ) -> Self {
        let (port, rule): (_, Rule) = (Port::reserve(), Arc::new(rule));
        let target = Arc::new(Mutex::new(server.url.clone()));
        let current = Arc::clone(&target);
        port.open(move |request, wire| {
            let url = format!("{}{}", current.lock().unwrap(), request.path);
            let body = String::from_utf8_lossy(&request.body);
            let reply = send(&request.method, &url, &[], &body).finish();
            if request.path != CHAT || reply.status != 200 || reply.body.starts_with(b"data:") {
                return wire.reply(
                    reply.status,
                    reply.header("content-type").unwrap_or("text/plain"),
                    &reply.body,
                );
            }
            let mut json = reply.json();
            let status = rule(&serde_json::from_str(&body)?, &mut json["choices"][0]);
            wire.reply(status, "application/json", json.to_string().as_bytes())
        });
        Self { url: format!("http://{}", port.address), target, _port: port }
    }

    pub fn switch(&self, server: &Server) {
        *self.target.lock().unwrap() = server.url.clone();
    }
}

/// A short greedy request. Each number gives another prompt, with a word that is the user's secret.
pub fn ask(number: usize, changes: Value) -> Value {
    let mut request = whole(json!({"temperature": 0, "max_tokens": 16}));
    request["messages"][0]["content"] = json!(format!("tangerine {}", number * 7919));
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

pub fn is_users(request: &Value) -> bool {
    request["messages"].to_string().contains("tangerine")
}

/// Sends requests, each once the last has been judged, until `is_done`. Gives how many it took.
pub fn send_until(proxy: &Proxy, is_done: impl Fn() -> bool) -> usize {
    let judged = || {
        proxy.metric("shadow_score_count", &[])
            + proxy.metric("shadow_skipped_total", &["check=all"])
    };
    let taken = (1..=40).find(|&number| {
        let before = judged();
        assert_eq!(proxy.chat(ask(number, json!({}))).status, 200);
        wait_until("the request is judged", || judged() > before);
        is_done()
    });
    taken.expect("forty requests were not enough")
}

pub fn convictions(proxy: &Proxy) -> u64 {
    proxy.metric("convictions_total", &[])
}

#[track_caller]
pub fn reaches(proxy: &Proxy, states: &[&str]) {
    wait_until(&format!("the states are {states:?}"), || proxy.states() == states);
}
