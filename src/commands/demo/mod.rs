//! `plumbline demo`: real faults, real rescues and a real verdict, on a small model.

mod chat;
mod servers;
mod tool_call;

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use plumbline_config::{Backend, BackendPrecision, Config, ListenAddress, Role};
use plumbline_guard::{Channel, Guard, Prompt};
use plumbline_proxy::Proxy;
use serde_json::{Value, json};

use super::{Outcome, serve, status};
use crate::table;
use servers::Servers;

/// Tried in turn until the faulty server loops on one.
const QUESTIONS: [&str; 3] =
    ["What is DNA?", "Who was Albert Einstein?", "Explain photosynthesis in two sentences."];
/// Enough to show a loop for what it is.
const LOOPING_TOKENS: u32 = 160;
const ANSWER_TOKENS: u32 = 400;
const VERDICT_TIMEOUT: Duration = Duration::from_secs(60);
const CANDIDATES_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Leave the servers and the proxy running until interrupted
    #[arg(long)]
    keep: bool,
    /// A chat model that `plumbline reference` can run, as a Hugging Face id or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
}

pub fn run(Args { keep, model }: Args) -> Result<Outcome> {
    let out = &mut stdout();
    let program = std::env::current_exe().context("cannot find the plumbline binary")?;
    let servers = Servers::start(&program, &model)?;
    let (healthy, faulty) = (&servers.healthy.url, &servers.faulty.url);
    let runtime = tokio::runtime::Runtime::new()?;
    let proxy = runtime.block_on(Proxy::bind(config(&model, faulty, healthy)?, program))?;
    let (listen, admin) = proxy.addresses()?;
    let (proxy_url, admin) = (format!("http://{listen}"), admin.to_string());
    runtime.spawn(proxy.run(std::future::pending()));
    writeln!(
        out,
        "Two servers run {model}. The faulty one has no tool parser, and a RoPE base of {} where the model was trained with {}.",
        servers.wrong_base, servers.right_base
    )?;
    wait_for(&admin, |status| {
        let mut backends = status["backends"].as_array().into_iter().flatten();
        backends.all(|backend| backend["state"] == "healthy")
    })?;

    let question = find_loop(out, &model, faulty)?;
    writeln!(
        out,
        "\n2. The same request through Plumbline, with the healthy server as fallback:\n"
    )?;
    let request = chat::request(&model, question, ANSWER_TOKENS);
    let answer = chat::stream(out, &proxy_url, &request)?;
    let how = match answer.last_chunk["plumbline"]["rescued"].as_str() {
        Some(cause) => format!("rescued from a {cause}, within the one stream"),
        None => "not rescued".to_owned(),
    };
    writeln!(out, "   -> finish_reason {}: {how}", answer.finish_reason())?;

    writeln!(
        out,
        "\n3. Whose fault? The first token's log-probabilities, in nats, beside the reference's:\n"
    )?;
    write!(out, "{}", first_tokens(&request, faulty, healthy)?)?;
    let status = wait_for(&admin, |status| status["backends"][0]["first_token"]["checks"] != 0)?;
    let check = &status["backends"][0]["first_token"];
    let tolerance = status["backends"][0]["tolerance"].as_f64().unwrap_or(f64::NAN);
    let verdict = if check["mismatches"] == 0 { "no mismatch" } else { "a mismatch" };
    let divergence = check["last_noise"].as_f64().unwrap_or(f64::INFINITY);
    writeln!(
        out,
        "\n   -> the shadow finds `faulty` {divergence:.2} nats from the reference, where rounding explains {tolerance:.2}: {verdict}"
    )?;
    tool_call::show(out, &model, faulty, &proxy_url)?;

    if keep {
        let body = request.to_string().replace('\'', r"'\''");
        writeln!(out, "\nStill running; Ctrl-C stops it. Try:\n")?;
        writeln!(
            out,
            "  curl -N {proxy_url}/v1/chat/completions -H 'content-type: application/json' -d '{body}'"
        )?;
        writeln!(out, "  plumbline status --admin {admin}")?;
        writeln!(
            out,
            "\nThe incidents, with the answers side by side, are at http://{admin}/ui/incidents"
        )?;
        runtime.block_on(async {
            serve::interrupted()?.await;
            anyhow::Ok(())
        })?;
    }
    runtime.shutdown_background();
    Ok(Outcome::Fine)
}

fn config(model: &str, faulty: &str, healthy: &str) -> Result<Config> {
    let backend = |flag: String, role| Backend::from_flag(&flag, role).map_err(anyhow::Error::msg);
    let any_port = ListenAddress(([127, 0, 0, 1], 0).into());
    let mut config = Config::default();
    (config.listen, config.admin) = (any_port, any_port);
    config.model.get_or_insert_default().source = model.to_owned();
    config.backends = vec![
        backend(format!("faulty={faulty}"), Role::Serve)?,
        backend(format!("healthy={healthy}"), Role::Fallback)?,
    ];
    config.backends.iter_mut().for_each(|it| it.precision = Some(BackendPrecision::Bits16));
    // The demo is about what happens once a faulty server has been let in.
    config.admission.enabled = false;
    config.shadow.eject = false;
    config.incidents.keep_requests = true;
    config.shadow.url = Some(healthy.parse().map_err(anyhow::Error::msg)?);
    config.shadow.sample = 1.0.try_into().map_err(anyhow::Error::msg)?;
    Ok(config)
}

/// Asks the faulty server directly, and returns the first question on which it loops.
fn find_loop(out: &mut impl Write, model: &str, faulty: &str) -> Result<&'static str> {
    for question in QUESTIONS {
        writeln!(out, "\n1. \"{question}\", straight to the faulty server:\n")?;
        let answer = chat::stream(out, faulty, &chat::request(model, question, LOOPING_TOKENS))?;
        let mut guard = Guard::new(Channel::Content, Prompt::new(question.to_owned()));
        guard.push(&answer.text);
        let finish = answer.finish_reason();
        match guard.alarm() {
            Some(alarm) => {
                writeln!(
                    out,
                    "   -> HTTP 200, finish_reason {finish}, and a loop from character {}",
                    alarm.onset
                )?;
                return Ok(question);
            }
            None => writeln!(out, "   -> finish_reason {finish}, and no loop this time")?,
        }
    }
    bail!(
        "{model} does not loop on these questions with a wrong RoPE base, so there is nothing to rescue"
    )
}

fn first_tokens(request: &Value, faulty: &str, reference: &str) -> Result<String> {
    let mut request = request.clone();
    let probe = json!({"stream": false, "max_tokens": 1, "logprobs": true, "top_logprobs": 20});
    for (field, value) in probe.as_object().into_iter().flatten() {
        request[field] = value.clone();
    }
    let (theirs, ours) =
        (chat::top_tokens(faulty, &request)?, chat::top_tokens(reference, &request)?);
    let mut rows =
        vec![[" ", "token", "faulty", "reference", "difference"].map(str::to_owned).to_vec()];
    let least = ours.last().map_or(0.0, |(_, logprob)| *logprob);
    for (token, logprob) in theirs.iter().take(CANDIDATES_SHOWN) {
        let (expected, difference) = match ours.iter().find(|(other, _)| other == token) {
            Some((_, expected)) => {
                (format!("{expected:6.2}"), format!("{:+.2}", logprob - expected))
            }
            None => (format!("below {least:.2}"), format!("over {:+.2}", logprob - least)),
        };
        rows.push(vec![
            String::new(),
            format!("{token:?}"),
            format!("{logprob:6.2}"),
            expected,
            difference,
        ]);
    }
    Ok(table::format(&rows))
}

fn wait_for(admin: &str, is_reached: impl Fn(&Value) -> bool) -> Result<Value> {
    let deadline = Instant::now() + VERDICT_TIMEOUT;
    loop {
        let status = status::fetch(admin)?;
        if is_reached(&status) {
            return Ok(status);
        }
        if Instant::now() > deadline {
            bail!("the proxy got no further than this:\n{}", status::describe(&status));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}
