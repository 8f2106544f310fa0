//! Runs `plumbline serve`, sends it requests, and reads its log.

use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::config::{Backend, config_for, config_with_entries};
use super::{Process, plumbline};
use crate::{Answer, CHAT, OpenReply, Reply, STORY, request, send, try_send, wait_until, whole};

/// Killed when it is dropped. A test fails if its proxy has logged a panic.
pub struct Proxy {
    pub process: Process,
    pub url: String,
    pub admin: String,
    /// Holds its `plumbline.toml`.
    pub folder: TempDir,
    /// Both ends of its stderr, if [`Launch::leaves_log_unread`].
    pub log_pipe: Option<(PipeReader, PipeWriter)>,
    log: Arc<Mutex<String>>,
    log_reader: Option<JoinHandle<()>>,
}

/// How a proxy is started, apart from its file.
#[derive(Clone, Copy, Default)]
pub struct Launch<'a> {
    pub flags: &'a [&'a str],
    /// `PLUMBLINE_LOG`.
    pub log_filter: &'a str,
    pub variables: &'a [(&'a str, &'a str)],
    /// Nothing reads its stderr once it listens.
    pub leaves_log_unread: bool,
}

impl Proxy {
    /// A proxy with the file that [`config_for`] writes, once it has probed its backends.
    pub fn in_front_of<B: Backend + ?Sized>(backends: &[&B], settings: &str) -> Self {
        Self::probed(&config_for(backends, settings))
    }

    /// The same with [`config_with_entries`].
    pub fn with_entries<B: Backend + ?Sized>(backends: &[(&B, &str)], settings: &str) -> Self {
        Self::probed(&config_with_entries(backends, settings))
    }

    /// A proxy with this file, once it has probed its backends.
    pub fn probed(config: &str) -> Self {
        Self::launch(config, Launch::default()).once_probed()
    }

    /// A proxy with this file and these flags, as soon as it listens.
    pub fn start(config: &str, flags: &[&str]) -> Self {
        Self::launch(config, Launch { flags, ..Launch::default() })
    }

    pub fn launch(config: &str, launch: Launch) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("plumbline.toml");
        std::fs::write(&file, config).unwrap();
        let mut command = plumbline();
        command.args(["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"]);
        command
            .args(launch.flags)
            .env("PLUMBLINE_LOG", launch.log_filter)
            .envs(launch.variables.iter().copied());
        if !config.is_empty() {
            command.arg("--config").arg(file);
        }
        let (reader, writer) = io::pipe().unwrap();
        let own_writer = launch.leaves_log_unread.then(|| writer.try_clone().unwrap());
        let process = Process::spawn(command.stderr(writer));
        // It holds the pipe open, which would hide the end of the log.
        drop(command);

        let (mut reader, mut start) = (BufReader::new(reader), String::new());
        while !start.contains(", admin on ") {
            let has_ended = reader.read_line(&mut start).unwrap() == 0;
            assert!(!has_ended && !start.starts_with("error"), "{start}");
        }
        let [url, admin] = ["listening on ", ", admin on "].map(|text| {
            let rest = start.split_once(text).unwrap().1;
            rest.split([',', '"', ' ', '\n']).next().unwrap().to_owned()
        });
        let log = Arc::new(Mutex::new(start));
        let (log_pipe, log_reader) = match own_writer {
            Some(writer) => (Some((reader.into_inner(), writer)), None),
            None => (None, Some(read_log(reader, Arc::clone(&log)))),
        };
        Self { process, url, admin, folder, log_pipe, log, log_reader }
    }

    pub fn once_probed(self) -> Self {
        wait_until("the backends are probed", || !self.states().contains(&"probing".to_owned()));
        self
    }

    #[track_caller]
    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) -> Reply {
        send(method, &format!("{}{path}", self.url), headers, body).finish()
    }

    #[track_caller]
    pub fn chat(&self, request: Value) -> Reply {
        self.chat_with(&[], request)
    }

    #[track_caller]
    pub fn chat_with(&self, headers: &[(&str, &str)], request: Value) -> Reply {
        self.send("POST", CHAT, headers, request.to_string())
    }

    /// A chat response that is read piece by piece.
    #[track_caller]
    pub fn begin(&self, request: Value) -> OpenReply {
        self.open(CHAT, request)
    }

    /// Sends the [`request`] of `route`, with `changes`, and returns at the response's head.
    #[track_caller]
    pub fn open(&self, route: &str, changes: Value) -> OpenReply {
        send("POST", &format!("{}{route}", self.url), &[], request(route, changes).to_string())
    }

    /// The same, read to its end.
    #[track_caller]
    pub fn post(&self, route: &str, changes: Value) -> Reply {
        self.open(route, changes).finish()
    }

    /// The same, as a strict client understands it.
    #[track_caller]
    pub fn ask(&self, route: &str, changes: Value) -> Answer {
        self.post(route, changes).answer(route)
    }

    /// Asks so many times, and insists on the healthy answer.
    #[track_caller]
    pub fn assert_serves(&self, times: usize) {
        for _ in 0..times {
            assert_eq!(self.chat(whole(json!({}))).whole().content(), STORY);
        }
    }

    /// Replaces its file, and waits until that has been applied or refused.
    pub fn reload(&self, config: &str) {
        let draft = self.folder.path().join("draft");
        std::fs::write(&draft, config).unwrap();
        std::fs::rename(draft, self.folder.path().join("plumbline.toml")).unwrap();
        let reloads = || self.metric("config_reloads_total", &[]);
        // The proxy may see a change by itself and then get the signal, and so reload twice. After
        // any earlier reload, the first to end may therefore be one that read the old file.
        let before = reloads();
        for done in before..=before + u64::from(before > 0) {
            self.signal(Signal::HUP);
            wait_until("the file is read", || reloads() > done);
        }
    }

    /// Its file as it stands.
    pub fn config(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("plumbline.toml")).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    /// Stops it as an orchestrator would, and gives all that was read of its log.
    #[track_caller]
    pub fn stop(&mut self) -> String {
        self.signal(Signal::TERM);
        self.process.assert_exits_with_0();
        if let Some(reader) = self.log_reader.take() {
            reader.join().unwrap();
        }
        self.log()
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

fn read_log(mut reader: BufReader<PipeReader>, log: Arc<Mutex<String>>) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let mut line = String::new();
        while reader.read_line(&mut line).unwrap() > 0 {
            log.lock().unwrap().push_str(&std::mem::take(&mut line));
        }
    })
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.process.kill().and_then(|()| self.process.wait());
            return assert!(!self.log().contains("panicked"), "{}", self.log());
        }
        eprintln!("{}", self.log());
        if self.process.try_wait().is_ok_and(|exit| exit.is_none())
            && let Ok(page) = try_send("GET", &format!("{}/metrics", self.admin), &[], "")
        {
            let is_news = |line: &&str| !line.starts_with('#') && !line.ends_with(" 0");
            page.finish().text().lines().filter(is_news).for_each(|line| eprintln!("{line}"));
        }
    }
}
