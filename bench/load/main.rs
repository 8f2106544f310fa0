//! Both ends of the proxy benchmark, on loopback. `bench/proxy.py` drives it.
//!
//! ```text
//! load backend                                            prints its port, and answers as vLLM does
//! load forward CLIENT URL                                 prints its port, and forwards with that client
//! load PORT HTTP CLIENTS EACH WORDS GAP_US BYTES TOOLS    prints what the clients saw, as JSON
//! ```
//!
//! Each of CLIENTS sends EACH requests with a prompt of BYTES, for answers of WORDS words. Those
//! are streamed GAP_US apart, or come whole if GAP_US is `whole`. HTTP is the version, 1 or 2.
//! With TOOLS a request is an agent's: its words are reasoning, and a call follows them.

mod agent;
mod backend;
mod clients;
mod forwarder;

use std::time::Duration;

use tower::BoxError;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [port, http, clients, each, words, gap, bytes, tools] = args.as_slice() else {
        return match args.as_slice() {
            [command] if command == "backend" => backend::serve().await,
            [command, client, url] if command == "forward" => forwarder::serve(client, url).await,
            _ => Err("usage: load backend | forward CLIENT URL | PORT HTTP CLIENTS EACH WORDS GAP_US BYTES TOOLS".into()),
        };
    };
    let load = clients::Load {
        port: port.parse()?,
        is_http2: http == "2",
        clients: clients.parse()?,
        each: each.parse()?,
        words: words.parse()?,
        gap: (gap != "whole").then(|| gap.parse()).transpose()?.map(Duration::from_micros),
        prompt_bytes: bytes.parse()?,
        tools: tools.parse()?,
    };
    println!("{}", clients::run(load).await?);
    Ok(())
}

/// English words in random order, which the guard has to read and finds no loop in.
fn words(seed: u64) -> impl Iterator<Item = &'static str> {
    static WORDS: std::sync::LazyLock<Vec<&str>> = std::sync::LazyLock::new(|| {
        let text = include_str!("../rescue-prompts.txt");
        text.split(|c: char| !c.is_ascii_alphabetic()).filter(|word| !word.is_empty()).collect()
    });
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(move || WORDS[random.usize(..WORDS.len())])
}
