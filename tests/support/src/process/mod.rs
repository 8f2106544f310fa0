//! The `plumbline` binary, run as a user runs it.

mod admin;
pub mod config;
mod proxy;
pub mod reference;

use std::env;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

pub use admin::Metrics;
pub use proxy::{Launch, Proxy};

use crate::wait_until;

pub fn plumbline() -> Command {
    let mut command = Command::new(binary());
    command.env("HF_HUB_OFFLINE", "1").env("NO_COLOR", "1").env_remove("RUST_LOG");
    command.stdin(Stdio::null());
    command
}

/// Cargo names it to the root package's tests. For any other, it lies beside the `deps` folder
/// that the test runs from.
fn binary() -> PathBuf {
    env::var_os("CARGO_BIN_EXE_plumbline").map(PathBuf::from).unwrap_or_else(|| {
        env::current_exe().unwrap().parent().unwrap().with_file_name("plumbline")
    })
}

/// A child that is killed when it is dropped.
pub struct Process(Child);

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    #[track_caller]
    pub fn assert_exits_with_0(&mut self) {
        wait_until("it exits", || self.0.try_wait().unwrap().is_some());
        assert_eq!(self.0.wait().unwrap().code(), Some(0));
    }

    /// The most memory that it has had at once, where the system says.
    pub fn peak_resident_mib(&self) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).ok()?;
        let kib = status.split("VmHWM:").nth(1)?.split_whitespace().next()?;
        Some(kib.parse::<f64>().ok()? / 1024.0)
    }

    pub fn resident_mib(&self) -> f64 {
        let pid = self.0.id().to_string();
        let kib = match std::fs::read_to_string(format!("/proc/{pid}/status")) {
            Ok(status) => status.split("VmRSS:").nth(1).unwrap().to_owned(),
            Err(_) => {
                let output = Command::new("ps").args(["-o", "rss=", "-p", &pid]).output().unwrap();
                String::from_utf8(output.stdout).unwrap()
            }
        };
        kib.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Deref for Process {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Process {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
