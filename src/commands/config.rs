//! `plumbline config`: work on a configuration file without serving it.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use plumbline_config::Config;

use super::Outcome;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Check a file, and exit with 2 if it is wrong
    Check {
        /// The configuration file, or `-`
        file: PathBuf,
    },
}

pub fn run(Args::Check { file }: Args) -> Result<Outcome> {
    let config = Config::load(if file.as_os_str() == "-" { "/dev/stdin".as_ref() } else { &file })?;
    config.validate().with_context(|| file.display().to_string())?;
    for warning in config.warnings() {
        eprintln!("warning: {warning}");
    }
    writeln!(std::io::stdout(), "{} is valid", file.display())?;
    Ok(Outcome::Fine)
}
