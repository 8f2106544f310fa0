//! Peers that speak TLS and HTTP/2, and a socket for what no HTTP library will send.

mod caller;
mod origin;
mod pki;
mod raw;

use std::process::{Child, Command};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::runtime::Runtime;

pub use caller::{Caller, finish};
pub use origin::{FLOOD_EVENT_BYTES, Origin};
pub use pki::{Authority, Identity};
pub use raw::Raw;

use crate::support::{Proxy, Reply, wait_until};

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Http {
    One,
    Two,
}

impl Http {
    pub const BOTH: [Self; 2] = [Self::One, Self::Two];
}

/// A proxy whose one backend is `origin`, and is up.
pub fn proxy_to(origin: &Origin, settings: &str) -> Proxy {
    let proxy = Proxy::start(&config(origin, settings, &origin.entry), &[]);
    wait_until("the backend is up", || proxy.states() == ["healthy"]);
    proxy
}

pub fn config(origin: &Origin, settings: &str, entry: &str) -> String {
    format!("admission.enabled = false\n{settings}\n[[backends]]\nurl = '{}'\n{entry}", origin.url)
}

pub fn address(url: &str) -> &str {
    url.split_once("://").unwrap().1
}

/// Checks that a reply is OpenAI's error, with this status, and names the limit.
#[track_caller]
pub fn assert_refused(reply: &Reply, status: u16, limit: &str) {
    assert_eq!(reply.status, status, "{}", reply.text());
    assert_eq!(reply.header("content-type"), Some("application/json"));
    let error: &Value = &reply.json()["error"];
    assert!(error["type"].is_string() && error["code"].is_string(), "{error}");
    assert!(error["message"].as_str().unwrap().contains(&format!("limits.{limit}")), "{error}");
}

pub fn resident_mib(proxy: &Proxy) -> f64 {
    let pid = proxy.child.id().to_string();
    let kib = match std::fs::read_to_string(format!("/proc/{pid}/status")) {
        Ok(status) => status.split("VmRSS:").nth(1).unwrap().to_owned(),
        Err(_) => {
            let output = Command::new("ps").args(["-o", "rss=", "-p", &pid]).output().unwrap();
            String::from_utf8(output.stdout).unwrap()
        }
    };
    kib.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

/// A child that is killed when it is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
