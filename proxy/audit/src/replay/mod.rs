//! Sends saved requests to several servers, and says whether a later one is worse than the first.
//!
//! Each request first goes to every server for one token. That gives the prompts and the logprobs, and
//! leaves all prefix caches equally warm. Then all are asked for the whole answer at the same time.

mod comparison;
pub(crate) mod server;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use plumbline_config::Config;
use plumbline_fleet::prompt_match::Reported;
use plumbline_net::error::Error;
use plumbline_protocol::request::{Medium, Resume};
use plumbline_protocol::saved::SavedRequest;
use plumbline_request::exchange::Exchange;
use serde::Serialize;

pub use comparison::{Comparison, Example, Measure};
pub use server::Relaying;

use crate::baseline::asking::{self, Answer, NoAnswer, Prompt};
use crate::baseline::prompt;
use crate::context::Audit;
use crate::noise::Allowance;
use comparison::{NAN_ERROR, Probed, Tally};
use server::{Replayed, Server};

pub struct Options {
    /// How many requests each server has at once.
    pub concurrency: usize,
    /// For one answer.
    pub timeout: Duration,
}

#[derive(Default, Serialize)]
pub struct Report {
    /// The first is the one that the others are held to.
    pub backends: Vec<Described>,
    pub replayed: u64,
    /// Of those, how many the first server answered.
    pub answered: u64,
    /// How many requests weren't sent, for each reason.
    pub skipped: BTreeMap<&'static str, u64>,
    pub comparisons: Vec<Comparison>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Described {
    pub name: String,
    pub url: String,
    pub engine: String,
}

/// What came of one request on every server.
struct Round {
    id: String,
    text: String,
    answers: Vec<Replayed>,
    /// For each but the first.
    probed: Vec<Probed>,
    is_renamed: bool,
}

/// Each of `configs` has one backend. `done` is called after each request.
pub async fn replay(
    configs: Vec<Config>,
    (program, relay): (&Path, Relaying),
    requests: impl Stream<Item = SavedRequest>,
    options: &Options,
    done: impl Fn(),
) -> Result<Report, Error> {
    let mut servers: Vec<Server> = Vec::new();
    for config in configs {
        let audit = Audit::connect(config, servers.first().map(|it| &it.audit)).await?;
        servers.push(Server::new(audit, relay.clone())?);
    }
    let (first, later) = servers.split_first().ok_or(Error("no backend is given".into()))?;
    let (mut report, mut tallies) =
        (Report::default(), Vec::from_iter(later.iter().map(|_| Tally::default())));
    let (mut renamed, mut first_error) = (0, None);
    let rounds = requests
        .map(|saved| play(&servers, saved, options.timeout))
        .buffer_unordered(options.concurrency);
    let replaying = rounds.for_each(|round| {
        match round {
            Ok(Round { id, text, answers, probed, is_renamed }) => {
                report.replayed += 1;
                report.answered += u64::from(answers[0].error.is_none());
                renamed += u64::from(is_renamed);
                first_error = first_error.take().or(answers[0].error.clone());
                for ((tally, later), probed) in tallies.iter_mut().zip(&answers[1..]).zip(probed) {
                    tally.add(&id, &text, [&answers[0], later], probed);
                }
            }
            Err(reason) => *report.skipped.entry(reason).or_default() += 1,
        }
        done();
        std::future::ready(())
    });
    first.audit.with_reference(program, replaying).await;

    if renamed > 0 {
        report.notes.push(format!("{renamed} requests named a model that a server doesn't list, and got the name that it does."));
    }
    let failures = report.replayed - report.answered;
    report.notes.extend(first_error.map(|it| {
        format!("`{}` failed {failures} requests, the first with {it}", first.backend().name())
    }));
    report
        .notes
        .extend(first.audit.reference.problem().map(|it| format!("No answer was scored: {it}.")));
    for server in &servers {
        let backend = server.backend();
        let (name, url, engine) = (
            backend.name().to_owned(),
            backend.config.url.to_string(),
            backend.profile().engine.clone(),
        );
        report.backends.push(Described { name, url, engine });
    }
    let finish = |(tally, server): (Tally, &Server)| {
        tally.finish(server.backend().name(), Allowance::of(&server.backend().config))
    };
    report.comparisons = tallies.into_iter().zip(later).map(finish).collect();
    Ok(report)
}

/// Why a request must not or can't be sent again. One that can be is kept from being stored.
pub(crate) fn prepare(saved: &mut SavedRequest) -> Result<(), &'static str> {
    let api = saved.api().ok_or("other_route")?;
    let info = saved.parse().ok_or("unreadable")?.info;
    if info.has_side_effects {
        return Err("side_effects");
    }
    if api.refers_to_stored_responses() {
        if saved.body.uses("previous_response_id") {
            return Err("needs_stored_response");
        }
        saved.body.set("store", false);
    } else {
        saved.body.remove("store");
    }
    // These name what one server held for it, once.
    saved.body.retain(|field| {
        !["request_id", "rid", "kv_transfer_params", "disaggregated_params"].contains(&field)
    });
    Ok(())
}

async fn play(
    servers: &[Server],
    mut saved: SavedRequest,
    timeout: Duration,
) -> Result<Round, &'static str> {
    prepare(&mut saved)?;
    let parsed = saved.parse().filter(|it| it.info.medium == Medium::Text).ok_or("other_route")?;
    let (model, mut exchanges, mut is_renamed) = (&parsed.info.model, Vec::new(), false);
    // An adapter that a later server lacks is a regression, and no other name for the model.
    let is_adapter = servers[0].backend().profile().adapters.contains(model);
    for server in servers {
        let keeps_name = is_adapter || server.may_serve(model);
        saved.body.set(
            "model",
            if keeps_name {
                model.clone()
            } else {
                server.audit.generation.name_at(server.backend())
            },
        );
        is_renamed |= !keeps_name;
        exchanges.push(server.exchange(&saved).await.ok_or("unreadable")?);
    }
    let probed =
        tokio::time::timeout(timeout, probe(servers, &exchanges)).await.unwrap_or_default();
    let answers =
        join_all(servers.iter().zip(exchanges).map(|(server, it)| server.answer(it, timeout)))
            .await;
    let mut probed = probed.into_iter();
    let by_usage = |later: &Replayed| {
        let (first, later) = answers[0].prompt_tokens.zip(later.prompt_tokens)?;
        Some(
            (first.abs_diff(later) > prompt::DATE_TOKENS)
                .then(|| format!("the prompt has {later} tokens, and {first} on the first server")),
        )
    };
    let complete = |later| {
        let probed = probed.next().unwrap_or_default();
        Probed { prompt: probed.prompt.or_else(|| by_usage(later)), ..probed }
    };
    let probed = answers[1..].iter().map(complete).collect();
    Ok(Round {
        id: saved.id.unwrap_or_default(),
        text: parsed.text.read().into(),
        answers,
        probed,
        is_renamed,
    })
}

/// Empty for a request that can't be put as a chat.
async fn probe(servers: &[Server], exchanges: &[Exchange]) -> Vec<Probed> {
    let info = &exchanges[0].request.info;
    if info.resume != Resume::AsChat {
        return Vec::new();
    }
    let ask = async |(server, exchange): (&Server, &Exchange)| {
        let mut request = exchange.request.chat.clone();
        request.ask_one_token();
        asking::ask(server.backend(), &request).await
    };
    let asked = join_all(servers.iter().zip(exchanges).map(ask)).await;
    let Ok((first, first_prompt)) = &asked[0] else { return Vec::new() };
    // A grammar's mask leaves logprobs that mean nothing.
    let error = |answer: &Answer| {
        answer.errors_beside(first).first().copied().filter(|_| !info.constrained)
    };
    let has_logprobs = !first.tokens.is_empty();
    let again = if has_logprobs { ask((&servers[0], &exchanges[0])).await.ok() } else { None };
    let own_error = again.and_then(|(again, _)| error(&again));
    let mut probed = Vec::new();
    for ((server, exchange), asked) in servers.iter().zip(exchanges).zip(&asked).skip(1) {
        probed.push(match asked {
            Ok((answer, theirs)) => {
                let prompt = compare_prompts(server, exchange, theirs, first_prompt).await;
                Probed { prompt, error: error(answer), own_error }
            }
            Err(NoAnswer::Nan) => Probed { error: Some(NAN_ERROR), ..Probed::default() },
            Err(NoAnswer::Refused(_)) => Probed::default(),
        });
    }
    probed
}

/// A prompt that has become the canonical one is no regression.
async fn compare_prompts(
    server: &Server,
    exchange: &Exchange,
    theirs: &Prompt,
    first: &Prompt,
) -> Option<Option<String>> {
    let count = theirs.prompt_tokens.filter(|_| first.prompt_tokens.is_some())?;
    let Some((difference, _)) =
        prompt::difference(server.backend(), &exchange.request.info.model, theirs, first).await
    else {
        return Some(None);
    };
    let reported = theirs.prompt_ids.clone().map_or(Reported::Count(count as usize), Reported::Ids);
    let canonical = exchange.prompt().await.zip(server.audit.generation.model.as_ref());
    let is_canonical = canonical
        .is_some_and(|(prompt, model)| reported.compare(prompt, model.tokenizer()).agrees());
    Some((!is_canonical).then(|| difference.replace("the baseline", "the first server")))
}
