//! `plumbline render`: chat requests in, canonical prompts out.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use plumbline_canonicalizer::{
    Canonicalizer, Error, LocalTime, ModelFiles, Options, Placeholder, Prompt, Settings,
};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Outcome;
use crate::input;

#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face id or a folder; its tokenizer files are enough
    #[arg(long)]
    model: String,
    /// A branch, tag or commit of a Hugging Face model
    #[arg(long)]
    revision: Option<String>,
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    template: Option<PathBuf>,
    /// Default variables for the template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    template_kwargs: Option<Map<String, Value>>,
    /// A model profile to use in place of a template: hunyuan-image-3, or a TOML file
    #[arg(long, value_name = "NAME|FILE", conflicts_with = "template")]
    profile: Option<String>,
    /// The time that templates see, at its own offset [default: the present]
    #[arg(long, value_name = "RFC3339")]
    now: Option<LocalTime>,
    /// Don't reshape what the template can't take
    #[arg(long)]
    as_is: bool,
    /// Also print the images' patch grids and each token's M-RoPE position
    #[arg(long)]
    positions: bool,
    /// Read one request per line
    #[arg(long)]
    jsonl: bool,
    /// An OpenAI chat request, or `-` for standard input
    file: PathBuf,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

pub fn run(args: Args) -> Result<Outcome> {
    let settings = Settings {
        template: args.template.as_deref().map(input::text).transpose()?,
        template_kwargs: args.template_kwargs.unwrap_or_default(),
        profile: args.profile,
    };
    let options = Options { as_is: args.as_is, now: args.now };
    let load = || {
        Canonicalizer::load(&ModelFiles::open_at(&args.model, args.revision.as_deref())?, settings)
    };
    if !args.jsonl {
        let request = input::text(&args.file)?;
        let prompt = load()?.canonicalize_with(&request, options);
        print(&prompt, args.positions)?;
        return prompt.map(|_| Outcome::Fine).with_context(|| args.file.display().to_string());
    }

    let (lines, canonicalizer) = (input::lines(&args.file)?, load()?);
    let (mut refused, mut first_bad) = (0, None);
    for line in lines {
        let line = line?;
        let prompt = canonicalizer.canonicalize_with(&line.text, options);
        print(&prompt, args.positions)?;
        match prompt {
            Ok(_) => {}
            // That a model won't take a request is an answer, unlike a line that is no request.
            Err(Error::Template(_) | Error::Format { .. } | Error::Image(_)) => refused += 1,
            Err(error) => first_bad = first_bad.or(Some((line.number, error))),
        }
    }
    if refused > 0 {
        tracing::warn!(
            "the model's template, format or processor refused {refused} of the requests"
        );
    }
    if let Some((number, error)) = first_bad {
        bail!("{}, line {number}: {error}", args.file.display());
    }
    Ok(Outcome::Fine)
}

#[derive(Serialize)]
struct Row<'a> {
    text: &'a str,
    token_ids: &'a [u32],
    placeholders: &'a [Placeholder],
    #[serde(skip_serializing_if = "Clone::clone")]
    expanded: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    exif_alternative: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    grids: Option<Vec<[usize; 3]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    positions: Option<Vec<[usize; 3]>>,
}

fn print(prompt: &Result<Prompt, Error>, positions: bool) -> Result<()> {
    let mut line = match prompt {
        Ok(prompt) => serde_json::to_vec(&Row {
            text: &prompt.text,
            token_ids: &prompt.token_ids,
            placeholders: &prompt.placeholders,
            expanded: prompt.expanded,
            exif_alternative: prompt.exif_alternative.as_deref(),
            grids: positions.then(|| prompt.grids.iter().map(|grid| grid.patches).collect()),
            positions: positions.then(|| prompt.positions()),
        }),
        Err(error) => serde_json::to_vec(&json!({"error": error.to_string()})),
    }?;
    line.push(b'\n');
    Ok(io::stdout().write_all(&line)?)
}
