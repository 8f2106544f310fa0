//! What an operator sees of a proxy, and can tell it.

use serde_json::Value;

use super::{Proxy, plumbline};
use crate::wait::comes_true;
use crate::{Reply, send, wait_until};

/// `/metrics` at one moment.
pub struct Metrics(String);

impl Metrics {
    /// The sum of `plumbline_{name}` over the series with these labels, each given as `key=value`.
    pub fn sum(&self, name: &str, labels: &[&str]) -> u64 {
        let name = format!("plumbline_{name}");
        let values = self.0.lines().filter(|line| line.starts_with(&name)).filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let series = series.replace('"', "");
            let words: Vec<&str> = series.split(['{', ',', '}']).collect();
            let matches = words[0] == name && labels.iter().all(|label| words.contains(label));
            matches.then(|| value.parse::<u64>().unwrap())
        });
        values.sum()
    }
}

impl Proxy {
    #[track_caller]
    pub fn admin(&self, path: &str) -> Reply {
        send("GET", &format!("{}{path}", self.admin), &[], "").finish()
    }

    pub fn status(&self) -> Value {
        self.admin("/status").json()
    }

    /// One key of each backend's status, in the file's order.
    pub fn column(&self, key: &str) -> Value {
        let status = self.status();
        status["backends"].as_array().unwrap().iter().map(|backend| backend[key].clone()).collect()
    }

    pub fn states(&self) -> Vec<String> {
        serde_json::from_value(self.column("state")).unwrap()
    }

    #[track_caller]
    pub fn wait_for_states(&self, states: &[&str]) {
        wait_until(&format!("the states are {states:?}"), || self.states() == states);
    }

    pub fn rollout(&self) -> Value {
        self.status()["rollout"].take()
    }

    /// Sends healthy traffic, and gives the rollout once that has decided it.
    #[track_caller]
    pub fn serve_until_decided(&self) -> Value {
        wait_until("the rollout is decided", || {
            self.assert_serves(2);
            self.rollout()["state"] != "running"
        });
        self.rollout()
    }

    /// Waits until there are so many incidents, and gives them whole, the oldest first.
    #[track_caller]
    pub fn incidents(&self, count: usize) -> Vec<Value> {
        let listed = || self.admin("/incidents").json()["incidents"].as_array().unwrap().clone();
        comes_true(|| listed().len() >= count);
        let whole =
            |it: &Value| self.admin(&format!("/incidents/{}", it["id"].as_str().unwrap())).json();
        let incidents: Vec<Value> = listed().iter().rev().map(whole).collect();
        assert_eq!(incidents.len(), count, "{incidents:#?}");
        incidents
    }

    pub fn metrics(&self) -> Metrics {
        Metrics(self.admin("/metrics").text())
    }

    /// [`Metrics::sum`], now.
    pub fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        self.metrics().sum(name, labels)
    }

    /// Waits for a [`Self::metric`] to reach `value`, and fails if it has passed it.
    #[track_caller]
    pub fn expect_metric(&self, name: &str, labels: &[&str], value: u64) {
        comes_true(|| self.metric(name, labels) >= value);
        assert_eq!(self.metric(name, labels), value, "{name} {labels:?}");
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
