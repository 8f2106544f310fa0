//! `plumbline render`: chat requests in, canonical prompts out.

use std::path::PathBuf;

use anyhow::Result;
use plumbline_canonicalizer::{Canonicalizer, ModelFiles, Settings};

use super::Outcome;
use crate::input;

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id or a folder
    #[arg(long)]
    model: String,
    /// A chat request, or `-` for standard input
    file: PathBuf,
}

pub fn run(args: Args) -> Result<Outcome> {
    let canonicalizer = Canonicalizer::load(&ModelFiles::open(&args.model)?, Settings::default())?;
    let prompt = canonicalizer.canonicalize(&input::text(&args.file)?)?;
    let (text, ids, placeholders) = (prompt.text, prompt.token_ids, prompt.placeholders);
    println!(
        "{}",
        serde_json::json!({"text": text, "token_ids": ids, "placeholders": placeholders})
    );
    Ok(Outcome::Fine)
}
