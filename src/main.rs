//! The `plumbline` command: parses arguments, runs one subcommand and sets the exit code.

mod commands;
mod http;
mod input;
mod logging;
mod table;

use std::io;
use std::process::ExitCode;

use clap::Parser;

use commands::{Command, Outcome};
use logging::Log;

/// Catches inference servers that fail silently, and rescues their answers.
#[derive(Parser)]
#[command(name = "plumbline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: logging::Args,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let is_server = matches!(cli.command, Command::Serve(_) | Command::Reference(_));
    let log = Log::start(&cli.log, cli.command.log_filter(), is_server);
    match cli.command.run() {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::FaultFound) => ExitCode::from(1),
        Ok(Outcome::CouldNotRun) => ExitCode::from(2),
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            log.fail(&error);
            ExitCode::from(2)
        }
    }
}

/// `plumbline scan … | head` is not a failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
