//! Servers with real logits, and traffic for a proxy's shadow to score.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::config::Backend;
use super::{Process, Proxy, plumbline};
use crate::{MODEL, merged, tiny_model, wait_until, whole};

/// `plumbline reference` on a tiny model that is sure of itself and speaks in letters.
pub struct Reference {
    pub url: String,
    pub folder: TempDir,
    _process: Process,
}

impl Reference {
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
        let mut process = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::null()));
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self {
            url: line.strip_prefix("listening on ").unwrap().to_owned(),
            folder,
            _process: process,
        }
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
        wait_until("the reference is up", || proxy.status()["reference"] == "up");
        proxy.once_probed()
    }
}

impl Backend for Reference {
    fn url(&self) -> String {
        self.url.clone()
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

/// A short greedy request. Each number gives another prompt, with a word that is the user's secret.
pub fn numbered_request(number: usize, changes: Value) -> Value {
    let mut request = whole(json!({"temperature": 0, "max_tokens": 16}));
    request["messages"][0]["content"] = json!(format!("tangerine {}", number * 7919));
    merged(request, changes)
}

/// Whether it is a [`numbered_request`], and not a probe.
pub fn is_numbered(request: &Value) -> bool {
    request["messages"].to_string().contains("tangerine")
}

/// Sends requests, each once the last has been scored, until `is_done`. Gives how many it took.
pub fn send_until(proxy: &Proxy, mut is_done: impl FnMut() -> bool) -> usize {
    let scored = || {
        proxy.metric("shadow_score_count", &[])
            + proxy.metric("shadow_skipped_total", &["check=all"])
    };
    let taken = (1..=40).find(|&number| {
        let before = scored();
        assert_eq!(proxy.chat(numbered_request(number, json!({}))).status, 200);
        wait_until("the request is scored", || scored() > before);
        is_done()
    });
    taken.expect("forty requests were not enough")
}

/// Sends at most so many requests, which must lead to a conviction. Gives how many were sent.
pub fn send_until_convicted(proxy: &Proxy, at_most: usize) -> usize {
    let mut left = at_most;
    let sent = send_until(proxy, || {
        left -= 1;
        left == 0 || convictions(proxy) > 0
    });
    // It may be counted a moment after the score that led to it.
    wait_until("a backend is convicted", || convictions(proxy) > 0);
    sent
}

pub fn convictions(proxy: &Proxy) -> u64 {
    proxy.metric("convictions_total", &[])
}
