//! `plumbline config`: work on a configuration file without serving it.

mod explain;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use plumbline_config::Config;

use super::Outcome;
use crate::input;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Show each mistake in a file and exit with 2, or say which rules a request meets
    Check {
        /// The configuration file, or `-`
        file: PathBuf,
        /// Don't look for the variables, files and hosts that it names, as in CI
        #[arg(long)]
        syntax_only: bool,
        #[command(flatten)]
        explain: explain::Args,
    },
    /// Print the file's JSON schema, for editors
    Schema,
}

pub fn run(args: Args) -> Result<Outcome> {
    let mut out = io::stdout().lock();
    match args {
        Args::Schema => writeln!(out, "{:#}", Config::json_schema())?,
        Args::Check { file, syntax_only, explain } => {
            let both_piped = file.as_os_str() == "-" && explain.request.as_ref() == Some(&file);
            ensure!(!both_piped, "the file and --request can't both come from stdin");
            let config = Config::parse(&input::text(&file)?, &file, syntax_only)?;
            config.validate()?;
            for warning in config.warnings() {
                eprintln!("warning: {warning}");
            }
            if explain.is_wanted() {
                explain.run(&config, &mut out)?;
            } else {
                writeln!(out, "{} is valid", file.display())?;
            }
        }
    }
    Ok(Outcome::Fine)
}
