//! `plumbline reference`.

mod access;
mod model;

use std::io::{self, Write};

use anyhow::Result;
use plumbline_shadow::{Downloads, Error, ServerOptions};

use super::Outcome;
use access::AccessArgs;
pub(super) use access::KEY_VARIABLE;
pub(super) use model::{ModelArgs, Overrides, json_object};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    access: AccessArgs,
    /// The model's id in the API [default: MODEL as given]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// The largest part of a GPU's time to take; 1 on a card of its own
    #[arg(long, value_name = "FRACTION", default_value_t = 0.05, value_parser = share)]
    gpu_share: f64,
    /// Run as a child: niced, without a key, off the GPU until needed, and until stdin closes
    #[arg(long, hide = true)]
    supervised: bool,
    /// Use only cores that nothing else wants, and download no weights that are larger than memory
    #[arg(long, hide = true)]
    in_background: bool,
    /// Turn a whole answer that is a call in bare JSON into a tool call
    #[arg(long, hide = true)]
    parse_calls: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    if args.supervised {
        plumbline_shadow::follow_supervisor()?;
    }
    if args.in_background
        && let Err(error) = plumbline_kernels::run_when_idle()
    {
        tracing::warn!("cannot keep the reference to idle cores: {error}");
    }
    // A child inherits its parent's environment, where a key is meant for some other reference.
    let key = if args.supervised { None } else { args.access.key()? };
    // Before loading, which can take many minutes.
    let listener = args.access.bind(key.is_some())?;
    let address = listener.local_addr()?;
    let downloads = if args.in_background { Downloads::WithinMemory } else { Downloads::Any };
    let (files, reference) = match args.model.load(downloads, args.gpu_share) {
        // The parent says it, together with what follows from it.
        Err(error) if args.supervised => {
            let is_unsupported = error.downcast_ref().is_some_and(Error::is_unsupported);
            let kind = if is_unsupported { "unsupported" } else { "failed" };
            writeln!(io::stdout(), "{kind}: {}", format!("{error:#}").replace('\n', " "))?;
            return Ok(Outcome::CouldNotRun);
        }
        loaded => loaded?,
    };
    let options = ServerOptions {
        model_name: args.served_model_name.unwrap_or(args.model.model),
        defer_gpu: args.supervised,
        key,
        parses_calls: args.parse_calls,
    };
    let ready = || writeln!(io::stdout(), "listening on http://{address}");
    plumbline_shadow::serve(listener, &files, reference, options, ready)?;
    Ok(Outcome::Fine)
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0001..=1.0).contains(share));
    share.ok_or("expected a fraction from 0.0001 to 1")
}
