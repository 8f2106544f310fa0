//! One file per subcommand, each with its `Args` and its `run`.

mod check;
mod completions;
mod config;
mod connection;
mod demo;
mod incidents;
mod operate;
mod reference;
mod render;
mod replay;
mod scan;
mod score;
mod serve;
mod status;

use anyhow::Result;

/// How a command ended that has no error left to report.
pub enum Outcome {
    Fine,
    FaultFound,
    CouldNotRun,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the proxy in front of one or more inference servers
    Serve(serve::Args),
    /// Watch a faulty server loop, its answer rescued and the fault found, on a small model
    Demo(demo::Args),
    /// Find out whether a server is faithful to its model, and where it first differs
    Check(check::Args),
    /// Send saved requests to several servers, and find out whether a later one is worse
    Replay(replay::Args),
    /// Show a running proxy
    Status(status::Args),
    /// List loops, broken answers, rescues and convictions, or show one
    Incidents(incidents::Args),
    #[command(flatten)]
    Operate(operate::Args),
    /// Serve the reference model: scoring for the shadow, and plain chat completions
    Reference(reference::Args),
    /// Find loops in saved answers
    Scan(scan::Args),
    /// Turn chat requests into Hugging Face's exact prompt text and token ids
    Render(render::Args),
    /// Print the reference model's likeliest next tokens
    Score(score::Args),
    /// Work on a configuration file
    #[command(subcommand)]
    Config(config::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

impl Command {
    /// What is logged unless `PLUMBLINE_LOG` says otherwise.
    pub fn log_filter(&self) -> &'static str {
        // These tell the same story in their own words.
        if matches!(self, Self::Demo(_) | Self::Check(_) | Self::Replay(_)) {
            "error"
        } else {
            "error,plumbline=info"
        }
    }

    pub fn run(self) -> Result<Outcome> {
        match self {
            Self::Serve(args) => serve::run(args),
            Self::Demo(args) => demo::run(args),
            Self::Check(args) => check::run(args),
            Self::Replay(args) => replay::run(args),
            Self::Incidents(args) => incidents::run(args),
            Self::Status(args) => status::run(args),
            Self::Operate(args) => operate::run(args),
            Self::Config(args) => config::run(args),
            Self::Completions(args) => completions::run(args),
            Self::Reference(args) => reference::run(args),
            Self::Scan(args) => scan::run(args),
            Self::Render(args) => render::run(args),
            Self::Score(args) => score::run(args),
        }
    }
}
