//! A proxy with its servers, and what goes wrong around it. `b` or `c` is always left whole.

use std::fs;
use std::time::{Duration, Instant};

use plumbline_test_support::*;
use rustix::process::Signal;
use tempfile::TempDir;

use super::servers::Server;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const REFERENCE: usize = 3;
const STATE_CAP: u64 = 256 << 10;
/// Longer than the proxy's `stall_timeout`.
const STALL: Duration = Duration::from_secs(3);
/// For a disruption that holds requests up, so that its share of them never comes.
const LONGEST_DISRUPTION: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub enum Disruption {
    /// SIGKILL, and later a new process.
    Kill(&'static [usize]),
    /// SIGSTOP. In even rounds it then goes on, and in odd ones it is killed.
    Stall(usize),
    /// A broken file, and then one with other settings and a new revision of `a`.
    Reload,
    /// Every write of an incident fails.
    BreakDisk,
}

pub const DISRUPTIONS: [Disruption; 9] = [
    Disruption::Kill(&[A]),
    Disruption::Stall(B),
    Disruption::Reload,
    Disruption::Kill(&[A, B]),
    Disruption::Stall(REFERENCE),
    Disruption::Kill(&[C, REFERENCE]),
    Disruption::BreakDisk,
    Disruption::Stall(A),
    Disruption::Kill(&[B]),
];

pub struct Deployment {
    pub proxy: Proxy,
    servers: [Server; 4],
    state: TempDir,
    model: Model,
}

impl Deployment {
    pub fn new() -> Self {
        let (model, state) = (Model::with_zero_weights(), tempfile::tempdir().unwrap());
        let servers = [
            Server::backend(25),
            Server::backend(0),
            Server::backend(0),
            Server::reference(&model),
        ];
        let proxy = Proxy::start(&config(&servers, &model, &state, 0), &[]);
        let deployment = Self { proxy, servers, state, model };
        deployment.recover();
        deployment
    }

    /// Returns once the disruption has lasted until `is_enough`, and all is well again.
    pub fn disrupt(&mut self, disruption: Disruption, round: usize, is_enough: impl Fn() -> bool) {
        let last = |least: Duration| {
            let start = Instant::now();
            std::thread::sleep(least);
            wait_until("the disruption has lasted", || {
                is_enough() || start.elapsed() > LONGEST_DISRUPTION
            });
        };
        match disruption {
            Disruption::Kill(servers) => {
                servers.iter().for_each(|&server| self.servers[server].process = None);
                last(Duration::from_millis(200));
                servers.iter().for_each(|&server| self.servers[server].restart());
            }
            Disruption::Stall(server) => {
                let process = self.servers[server].process.as_ref().unwrap();
                process.signal(Signal::STOP);
                std::thread::sleep(STALL);
                match round % 2 {
                    0 => process.signal(Signal::CONT),
                    _ => self.servers[server].restart(),
                }
            }
            Disruption::Reload => {
                for step in 1..=5 {
                    self.proxy.reload("[[backends");
                    self.proxy.reload(&config(
                        &self.servers,
                        &self.model,
                        &self.state,
                        5 * round + step,
                    ));
                    assert_eq!(self.proxy.metric("config_valid", &[]), 1);
                }
            }
            Disruption::BreakDisk => {
                let folder = self.state.path().join("incidents");
                let failed = || self.proxy.metric("incidents_total", &["result=failed"]);
                let before = failed();
                // The proxy may make the folder again between these two steps.
                wait_until("a file is in the folder's place", || {
                    let _ = fs::remove_dir_all(&folder);
                    fs::write(&folder, "").is_ok()
                });
                wait_until("an incident is lost", || failed() > before);
                last(Duration::ZERO);
                fs::remove_file(folder).unwrap();
            }
        }
        self.recover();
    }

    fn recover(&self) {
        wait_until("all is up again", || {
            std::thread::sleep(Duration::from_millis(50));
            self.proxy.states() == ["healthy"; 3] && self.proxy.status()["reference"] == "up"
        });
    }

    pub fn assert_state_is_within_its_cap(&self) {
        let files = fs::read_dir(self.state.path().join("incidents")).unwrap().flatten();
        let sizes: Vec<u64> = files.filter_map(|file| Some(file.metadata().ok()?.len())).collect();
        assert!(sizes.iter().sum::<u64>() <= STATE_CAP);
        let written = self.proxy.metric("incidents_total", &["result=written"]);
        assert!(written > sizes.len() as u64, "the folder never filled up");
    }
}

fn config(servers: &[Server; 4], model: &Model, state: &TempDir, generation: usize) -> String {
    let mut config = format!(
        "state_dir = {:?}\nmodel.source = {:?}\n\
         [incidents]\nmax_size = '{STATE_CAP}B'\nkeep_requests = true\n\
         [guard]\nfirst_token_timeout = '2s'\nstall_timeout = '2s'\nstream_upstream = {}\n\
         [shadow]\nurl = '{}'\n",
        state.path(),
        model.path(),
        generation % 2 == 1,
        servers[REFERENCE].url(),
    );
    for (name, role, revision, server) in
        [("a", "serve", generation, A), ("b", "serve", 0, B), ("c", "fallback", 0, C)]
    {
        config += &format!(
            "[[backends]]\nname = '{name}'\nrole = '{role}'\nrevision = '{revision}'\n\
             logprobs = false\nurl = '{}'\n",
            servers[server].url()
        );
    }
    config
}
