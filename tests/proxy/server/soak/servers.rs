//! Backends and a reference, each a process that can be killed and started again on its port.

use std::io::Read;
use std::net::TcpStream;
use std::process::{Command, Stdio};

use plumbline_test_support::*;

/// Makes this test binary a backend: its address, and how often it cuts an answer (0 for never).
const ROLE: &str = "PLUMBLINE_SOAK_BACKEND";

pub fn answer_to(number: usize) -> String {
    format!("The keeper climbed {number} steps each evening, carrying oil.")
}

/// In a backend's process, serves until the test's process has gone.
pub fn serve_if_asked() {
    let Ok(role) = std::env::var(ROLE) else { return };
    let (address, every) = role.split_once(' ').unwrap();
    let every: usize = every.parse().unwrap();
    let script = move |call: &Call| {
        let number: usize = call.prompt.split('#').nth(1).unwrap().parse().unwrap();
        let script = Script::of(answer_to(number));
        match number.checked_rem(every) {
            Some(0) => script.fails_after(number / every % 9, Fault::Cut),
            Some(1) => script.fails_after(number / every % 9, Fault::CutInsideEvent),
            _ => script,
        }
    };
    let _running = MockBackend::new(Vllm).script_by(script).start_at(address.parse().unwrap());
    let _ = std::io::stdin().read(&mut [0]);
    std::process::exit(0);
}

pub struct Server {
    port: Port,
    command: Command,
    pub process: Option<Process>,
}

impl Server {
    pub fn backend(cuts_every: usize) -> Self {
        let (port, mut command) = (Port::reserve(), Command::new(std::env::current_exe().unwrap()));
        command.args(["--ignored", "soak_loses_no_request"]).stdin(Stdio::piped());
        command.env(ROLE, format!("{} {cuts_every}", port.address));
        Self::start(port, command)
    }

    pub fn reference(model: &Model) -> Self {
        let (port, mut command) = (Port::reserve(), plumbline());
        command.args(["reference", "--device=cpu", "--threads=1", "--served-model-name", MODEL]);
        command.arg(format!("--listen={}", port.address)).arg("--model").arg(model.path());
        command.stderr(Stdio::null());
        Self::start(port, command)
    }

    fn start(port: Port, mut command: Command) -> Self {
        command.stdout(Stdio::null());
        let mut server = Self { port, command, process: None };
        server.restart();
        server
    }

    pub fn url(&self) -> String {
        self.port.url()
    }

    pub fn restart(&mut self) {
        self.process = None;
        self.process = Some(Process::spawn(&mut self.command));
        wait_until("the server listens", || TcpStream::connect(self.port.address).is_ok());
    }
}
