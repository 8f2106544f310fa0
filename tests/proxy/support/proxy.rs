//! Runs `plumbline serve`, and reads its log, metrics and status.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{CHAT, Live, Reply, Running, comes_true, send, wait_until};

pub struct Proxy {
    pub child: Child,
    pub url: String,
    pub admin: String,
    log: Arc<Mutex<String>>,
    /// Holds its `plumbline.toml`.
    pub folder: TempDir,
}

pub fn plumbline() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_plumbline"));
    command.env("HF_HUB_OFFLINE", "1").env("NO_COLOR", "1").env_remove("RUST_LOG");
    command.stdin(Stdio::null());
    command
}

impl Proxy {
    /// A proxy whose backends are named `a`, `b`, …: the first serves, and the others are
    /// fallbacks. It has finished probing them. `settings` go at the top of its file.
    pub fn before(backends: &[&Running], settings: &str) -> Self {
        // So that a busy machine can't make held text go out.
        let sets_hold = settings.contains("max_hold") || settings.contains("[guard]");
        let mut config = if sets_hold { "" } else { "guard.max_hold = '10m'\n" }.to_owned();
        config += settings;
        for (backend, name) in backends.iter().zip('a'..) {
            let role = if name == 'a' { "serve" } else { "fallback" };
            config += &format!(
                "\n[[backends]]\nname = '{name}'\nurl = '{}'\nrole = '{role}'\n{}\n",
                backend.url(),
                backend.entry()
            );
        }
        let proxy = Self::start(&config, &[]);
        wait_until("the backends are probed", || !proxy.states().contains(&"probing".to_owned()));
        proxy
    }

    /// A proxy with this file and these flags, as soon as it listens.
    pub fn start(config: &str, flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("plumbline.toml");
        std::fs::write(&file, config).unwrap();
        let mut command = plumbline();
        command.args(["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]).args(flags);
        if !config.is_empty() {
            command.arg("--config").arg(file);
        }
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();

        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
        let log = Arc::new(Mutex::new(String::new()));
        let keep = {
            let log = Arc::clone(&log);
            move |line: &str| log.lock().unwrap().extend([line, "\n"])
        };
        let addresses = lines.by_ref().find_map(|line| {
            keep(&line);
            let (url, admin) = line.split_once("listening on ")?.1.split_once(", admin on ")?;
            Some((url.to_owned(), admin.trim().to_owned()))
        });
        std::thread::spawn(move || lines.for_each(|line| keep(&line)));
        let (url, admin) = addresses.unwrap_or_else(|| panic!("{}", log.lock().unwrap()));
        Self { child, url, admin, log, folder }
    }

    pub fn chat(&self, request: Value) -> Reply {
        self.chat_with(&[], request)
    }

    pub fn chat_with(&self, headers: &[(&str, &str)], request: Value) -> Reply {
        self.send("POST", CHAT, headers, &request.to_string())
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        send(method, &format!("{}{path}", self.url), headers, body).finish()
    }

    /// A response that is read piece by piece.
    pub fn begin(&self, request: Value) -> Live {
        send("POST", &format!("{}{CHAT}", self.url), &[], &request.to_string())
    }

    pub fn admin(&self, path: &str) -> Reply {
        send("GET", &format!("{}{path}", self.admin), &[], "").finish()
    }

    /// Each backend's state, in the file's order.
    pub fn states(&self) -> Vec<String> {
        let status = self.admin("/status").json();
        let backends = status["backends"].as_array().unwrap().iter();
        backends.map(|backend| backend["state"].as_str().unwrap().to_owned()).collect()
    }

    /// The sum of `plumbline_{name}` over the series with these labels, each given as `key=value`.
    pub fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        let (name, page) = (format!("plumbline_{name}"), self.admin("/metrics").text());
        let values = page.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let series = series.replace('"', "");
            let words: Vec<&str> = series.split(['{', ',', '}']).collect();
            let matches = words[0] == name && labels.iter().all(|label| words.contains(label));
            matches.then(|| value.parse::<u64>().unwrap())
        });
        values.sum()
    }

    /// Waits for a [`Self::metric`] to reach `value`, and fails if it has passed it.
    #[track_caller]
    pub fn expect(&self, name: &str, labels: &[&str], value: u64) {
        comes_true(|| self.metric(name, labels) >= value);
        assert_eq!(self.metric(name, labels), value, "{name} {labels:?}");
    }

    /// Replaces its file, and waits until that has been applied or refused.
    pub fn reload(&self, config: &str) {
        let before = self.metric("config_reloads_total", &[]);
        let draft = self.folder.path().join("draft");
        std::fs::write(&draft, config).unwrap();
        std::fs::rename(draft, self.folder.path().join("plumbline.toml")).unwrap();
        self.signal(Signal::HUP);
        wait_until("the file is read", || self.metric("config_reloads_total", &[]) > before);
    }

    /// Its file as it stands.
    pub fn config(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("plumbline.toml")).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for the first line of the log that holds `text`.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        wait_until(&format!("{text:?} is logged"), || self.log().contains(text));
        self.log().lines().find(|line| line.contains(text)).unwrap().to_owned()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() && self.child.try_wait().is_ok_and(|exit| exit.is_none()) {
            let page = self.admin("/metrics").text();
            let counted =
                page.lines().filter(|line| !line.starts_with('#') && !line.ends_with(" 0"));
            eprintln!("{}{}", self.log(), counted.collect::<Vec<_>>().join("\n"));
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        assert!(std::thread::panicking() || !self.log().contains("panicked"), "{}", self.log());
    }
}
