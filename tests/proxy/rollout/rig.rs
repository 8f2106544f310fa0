//! A proxy in front of a stable backend and a canary, and the operator's commands.

use serde_json::{Value, json};

use crate::support::*;

/// Margins that a few dozen requests can prove, and no least time.
pub const QUICK: &str = "rollout.min_step = '0s'\n\
    rollout.margins = { loops = 0.5, errors = 0.5, length = 0.5 }\n";

pub fn healthy() -> Running {
    StandIn::new(Vllm).start()
}

/// As in the `bad_upgrade` report: garbage from the first token, whatever is asked.
pub fn broken() -> Running {
    let garbage = Script::of(format!("lec\n\n{}", "1.".repeat(400)));
    StandIn::new(Vllm).with(|server| server.directs_all = true).says(garbage).start()
}

pub fn entry(name: &str, backend: &Running, more: &str) -> String {
    format!("\n[[backends]]\nname = '{name}'\nurl = '{}'\n{more}\n", backend.url())
}

/// `old` serves, and `new` is the canary. The file ends in the canary's entry.
pub fn upgrade(old: &Running, new: &Running, settings: &str) -> String {
    format!("{settings}\n{}{}", entry("old", old, ""), entry("new", new, "role = 'canary'"))
}

pub fn start(config: &str) -> Proxy {
    let proxy = Proxy::start(config, &[]);
    wait_until("the backends are probed", || !proxy.states().contains(&"probing".to_owned()));
    proxy
}

impl Proxy {
    pub fn rollout(&self) -> Value {
        self.admin("/status").json()["rollout"].take()
    }

    pub fn column(&self, key: &str) -> Value {
        let status = self.admin("/status").json();
        status["backends"].as_array().unwrap().iter().map(|backend| backend[key].clone()).collect()
    }

    #[track_caller]
    pub fn reaches(&self, states: &[&str]) {
        wait_until(&format!("the states are {states:?}"), || self.states() == states);
    }

    /// Asks so many times, and insists on the healthy answer.
    #[track_caller]
    pub fn serves(&self, times: usize) {
        for _ in 0..times {
            assert_eq!(self.chat(whole(json!({}))).whole().content(), STORY);
        }
    }

    /// Gives the rollout once it is decided.
    #[track_caller]
    pub fn serves_until_decided(&self) -> Value {
        wait_until("the rollout is decided", || {
            self.serves(2);
            self.rollout()["state"] != "running"
        });
        self.rollout()
    }

    /// Runs a command against it. Gives its stdout, or its stderr if the exit code is 2.
    pub fn command(&self, words: &[&str]) -> Result<String, String> {
        let mut command = plumbline();
        command.env_remove("PLUMBLINE_ADMIN_TOKEN").args(words).args(["--admin", &self.admin]);
        let output = command.output().unwrap();
        match output.status.code() {
            Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
            Some(2) => Err(String::from_utf8(output.stderr).unwrap()),
            _ => panic!("{output:?}"),
        }
    }
}
