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

/// Catches inference servers that fail silently, and rescues their answers.
#[derive(Parser)]
#[command(name = "plumbline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::init(cli.command.log_filter());
    match cli.command.run() {
        Ok(Outcome::Fine) => ExitCode::SUCCESS,
        Ok(Outcome::FaultFound) => ExitCode::from(1),
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

/// `plumbline scan … | head` is not a failure.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
