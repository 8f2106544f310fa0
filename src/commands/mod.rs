//! One file per subcommand, each with its `Args` and its `run`.

mod reference;
mod render;
mod scan;
mod score;

use anyhow::Result;

/// How a command that could run ended.
pub enum Outcome {
    Fine,
    FaultFound,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve the reference model: scoring for the shadow, and plain chat completions
    Reference(reference::Args),
    /// Find loops in saved answers
    Scan(scan::Args),
    /// Turn chat requests into Hugging Face's exact prompt text and token ids
    Render(render::Args),
    /// Print the reference model's likeliest next tokens
    Score(score::Args),
}

impl Command {
    pub fn run(self) -> Result<Outcome> {
        match self {
            Self::Reference(args) => reference::run(args),
            Self::Scan(args) => scan::run(args),
            Self::Render(args) => render::run(args),
            Self::Score(args) => score::run(args),
        }
    }
}
