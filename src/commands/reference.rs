//! `plumbline reference`.

mod model;

use std::io::{self, Write};
use std::net::TcpListener;

use anyhow::{Context, Result};
use plumbline_shadow::ServerOptions;

use super::Outcome;
pub(super) use model::ModelArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The address to serve on; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8090")]
    listen: String,
    /// The model's id in the API [default: MODEL as given]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// The largest part of a GPU's time to take; 1 on a card of its own
    #[arg(long, value_name = "FRACTION", default_value_t = 0.05, value_parser = share)]
    gpu_share: f64,
    /// Run as `serve`'s child: at low priority, off the GPU until needed, and until stdin closes
    #[arg(long, hide = true)]
    supervised: bool,
}

pub fn run(args: Args) -> Result<Outcome> {
    if args.supervised {
        plumbline_shadow::follow_supervisor()?;
    }
    // Before loading, which can take many minutes.
    let listener = TcpListener::bind(&args.listen)
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    let address = listener.local_addr()?;
    let (files, reference) = args.model.load()?;
    let options = ServerOptions {
        model_name: args.served_model_name.unwrap_or(args.model.model),
        gpu_share: args.gpu_share,
        defer_gpu: args.supervised,
    };
    let ready = || writeln!(io::stdout(), "listening on http://{address}");
    plumbline_shadow::serve(listener, &files, reference, options, ready)?;
    Ok(Outcome::Fine)
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| (0.0001..=1.0).contains(share));
    share.ok_or("expected a fraction from 0.0001 to 1")
}
