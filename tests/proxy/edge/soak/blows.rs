//! What befalls the proxy's surroundings. `b` or `c` is always left whole.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use tempfile::TempDir;

use super::servers::{Server, indifferent_model};
use crate::support::{Model, Proxy, wait_until};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const REFERENCE: usize = 3;
const STATE_CAP: u64 = 256 << 10;
/// Longer than the proxy's `stall_timeout`.
const STALL: Duration = Duration::from_secs(3);
/// For a blow that holds requests up, so that its share of them never comes.
const LONGEST_BLOW: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub enum Blow {
    /// SIGKILL, and later a new process.
    Kill(&'static [usize]),
    /// SIGSTOP. In even rounds it then goes on, and in odd ones it is killed.
    Stall(usize),
    /// A broken file, and then one with other settings and a new revision of `a`.
    Reload,
    /// Every write to the state folder fails, as on a full disk.
    FillDisk,
}

pub const BLOWS: [Blow; 9] = [
    Blow::Kill(&[A]),
    Blow::Stall(B),
    Blow::Reload,
    Blow::Kill(&[A, B]),
    Blow::Stall(REFERENCE),
    Blow::Kill(&[C, REFERENCE]),
    Blow::FillDisk,
    Blow::Stall(A),
    Blow::Kill(&[B]),
];

pub struct Site {
    pub proxy: Proxy,
    servers: [Server; 4],
    state: TempDir,
    model: Model,
}

impl Site {
    pub fn new() -> Self {
        let (model, state) = (indifferent_model(), tempfile::tempdir().unwrap());
        let servers = [
            Server::backend(25),
            Server::backend(0),
            Server::backend(0),
            Server::reference(&model),
        ];
        let proxy = Proxy::start(&config(&servers, &model, &state, 0), &[]);
        let site = Self { proxy, servers, state, model };
        site.recover();
        site
    }

    /// Returns once the blow has lasted until `is_enough`, and all is well again.
    pub fn strike(&mut self, blow: Blow, round: usize, is_enough: impl Fn() -> bool) {
        let last = |least: Duration| {
            let start = Instant::now();
            std::thread::sleep(least);
            wait_until("the blow has lasted", || is_enough() || start.elapsed() > LONGEST_BLOW);
        };
        match blow {
            Blow::Kill(victims) => {
                victims.iter().for_each(|&victim| self.servers[victim].process = None);
                last(Duration::from_millis(200));
                victims.iter().for_each(|&victim| self.servers[victim].restart());
            }
            Blow::Stall(victim) => {
                let process = self.servers[victim].process.as_ref().unwrap();
                process.signal(Signal::STOP);
                std::thread::sleep(STALL);
                match round % 2 {
                    0 => process.signal(Signal::CONT),
                    _ => self.servers[victim].restart(),
                }
            }
            Blow::Reload => {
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
            Blow::FillDisk => {
                // Each incident is written here first, and /dev/full answers "no space left".
                let draft = self.state.path().join("incidents/unfinished.tmp");
                let failed = || self.proxy.metric("incidents_total", &["result=failed"]);
                let before = failed();
                wait_until("the disk is full", || symlink("/dev/full", &draft).is_ok());
                wait_until("an incident is lost", || failed() > before);
                last(Duration::ZERO);
                fs::remove_file(draft).unwrap();
            }
        }
        self.recover();
    }

    fn recover(&self) {
        wait_until("all is up again", || {
            std::thread::sleep(Duration::from_millis(50));
            self.proxy.states() == ["healthy"; 3]
                && self.proxy.admin("/status").json()["reference"] == "up"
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
