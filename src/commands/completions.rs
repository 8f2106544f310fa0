//! `plumbline completions`: a shell's completion script, made from the flags' own definitions.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(Args { shell }: Args) -> Result<Outcome> {
    // The generator panics on a failed write, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Cli::command(), "plumbline", &mut script);
    io::stdout().write_all(&script)?;
    Ok(Outcome::Fine)
}
