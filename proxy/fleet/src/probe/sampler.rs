//! Finds out which settings a backend's sampler honours, and what its logprobs are.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;

use plumbline_config::{Dialect, Sampling};
use plumbline_protocol::dialect::{DialectTable, SamplerSupport, Support};
use serde_json::{Value, json};

use super::prober::{Prober, Refused};
use crate::model::Model;
use crate::profile::Profile;

/// A penalty changes the first answer, and chance the second.
const ECHO: &str = "Repeat this exactly: red red red red red red red red red red red red";
const OPEN_ENDED: &str = "Make up a few strange words.";
const ANSWER_TOKENS: u64 = 12;
const HOT: f64 = 2.0;

type Answer = Option<Result<String, Refused>>;

/// These take a server down paths that its traffic may never take. If it dies of them, asking again
/// after its restart would keep it dead.
pub(super) async fn probe(model: Option<&Model>, prober: &Prober<'_>, profile: &mut Profile) {
    let backend = prober.backend;
    if !prober.is_complete() || backend.died_of_sampler_probes.load(Relaxed) {
        return;
    }
    probe_each(model, prober, profile).await;
    if backend.is_gone().await {
        backend.died_of_sampler_probes.store(true, Relaxed);
        profile.sampler = SamplerSupport::default();
        tracing::warn!(
            backend = backend.name(),
            "the backend went down while its sampler was probed, which won't be done again"
        );
    }
}

async fn probe_each(model: Option<&Model>, prober: &Prober<'_>, profile: &mut Profile) {
    let support = &mut profile.sampler;
    support.penalties = penalties(prober).await.unwrap_or(support.penalties);
    if prober.backend.dialect().seeds_are_safe() {
        support.seed = seed(prober).await.unwrap_or(support.seed);
    }
    // The rest matters only to the reference.
    let Some(model) = model else { return };
    support.min_p = min_p(prober).await.unwrap_or(support.min_p);
    let (own, penalties) = defaults(&model.sampling);
    if prober.backend.dialect().repetition_penalty() == Some("repetition_penalty") {
        let seeded = json!({"seed": 7, "temperature": null});
        if support.seed == Support::Honoured {
            let taken = takes_defaults(prober, OPEN_ENDED, seeded, &own).await;
            support.shipped = taken.unwrap_or(support.shipped);
        }
        let taken = takes_defaults(prober, ECHO, json!({}), &penalties).await;
        support.shipped_penalties = taken.unwrap_or(support.shipped_penalties);
    }
    if prober.backend.may_ask_logprobs() {
        profile.gives_logits = gives_logits(prober).await.unwrap_or(profile.gives_logits);
    }
}

/// The text of the answer to `question`. It is greedy unless `settings` say otherwise.
async fn answer(prober: &Prober<'_>, question: &str, settings: &Value) -> Answer {
    let mut request = prober.asking(question);
    request.set_max_tokens(ANSWER_TOKENS);
    for (field, value) in settings.as_object()? {
        if value.is_null() { request.remove(field) } else { request.set(field, value) }
    }
    let text = |response: Value| {
        let message = &response["choices"][0]["message"];
        let parts = ["reasoning", "reasoning_content", "content"].map(|it| message[it].as_str());
        parts.into_iter().flatten().collect()
    };
    Some(prober.chat(&request).await?.map(text))
}

async fn penalties(prober: &Prober<'_>) -> Option<Support> {
    let dialect = prober.backend.dialect();
    let mut settings = json!({"presence_penalty": 2, "frequency_penalty": 2});
    if let Some(field) = dialect.repetition_penalty() {
        settings[field] = json!(2);
    }
    let plain = answer(prober, ECHO, &json!({})).await?.ok()?;
    let Ok(penalised) = answer(prober, ECHO, &settings).await? else {
        return Some(Support::Refused);
    };
    let mut words = HashSet::new();
    // trtllm-serve's penalties count the prompt's tokens, so they need no repeat to show.
    let has_repeat = !plain.split_whitespace().all(|word| words.insert(word));
    Some(match penalised == plain {
        false => Support::Honoured,
        true if has_repeat || dialect == Dialect::Trtllm => Support::Ignored,
        true => Support::Unknown,
    })
}

async fn seed(prober: &Prober<'_>) -> Option<Support> {
    let drawn = |seed| async move {
        answer(prober, OPEN_ENDED, &json!({"temperature": HOT, "seed": seed})).await
    };
    let Ok(first) = drawn(7).await? else { return Some(Support::Refused) };
    Some(if drawn(7).await?.ok()? == first { Support::Honoured } else { Support::Ignored })
}

/// At nearly 1, only the likeliest token is left, however hot the request is.
async fn min_p(prober: &Prober<'_>) -> Option<Support> {
    let greedy = answer(prober, ECHO, &json!({})).await?.ok()?;
    let cut = |min_p: f64| async move {
        answer(prober, ECHO, &json!({"temperature": HOT, "min_p": min_p})).await
    };
    Some(match cut(0.999).await? {
        Err(Refused) => Support::Refused,
        Ok(text) if text != greedy => Support::Ignored,
        // A model may be so sure that nothing changes its answer.
        Ok(_) if cut(0.0).await?.ok()? == greedy => Support::Unknown,
        Ok(_) => Support::Honoured,
    })
}

/// A field of a request, with the model's own value and the one that changes nothing.
type Default = (&'static str, Value, Value);

/// Those that the model ships: the sampler's own, and the two penalties that count tokens.
fn defaults(shipped: &Sampling) -> (Vec<Default>, Vec<Default>) {
    let field = |name, value: Option<f64>, neutral: f64| {
        value.filter(|&it| it != neutral).map(|it| (name, it.into(), neutral.into()))
    };
    let own = [
        field("temperature", shipped.temperature, 1.0),
        field("top_p", shipped.top_p, 1.0),
        field("min_p", shipped.min_p, 0.0),
        field("repetition_penalty", shipped.repetition_penalty, 1.0),
        // Servers disagree on how to say "no limit".
        shipped.top_k.filter(|&k| k > 0).map(|k| ("top_k", k.into(), json!(100_000))),
    ];
    let penalties = [
        field("presence_penalty", shipped.presence_penalty, 0.0),
        field("frequency_penalty", shipped.frequency_penalty, 0.0),
    ];
    (own.into_iter().flatten().collect(), penalties.into_iter().flatten().collect())
}

/// Whether a request that leaves `fields` out gets the answer of one that sets the model's values.
async fn takes_defaults(
    prober: &Prober<'_>,
    question: &str,
    settings: Value,
    fields: &[Default],
) -> Option<Support> {
    fields.first()?;
    let (mut shipped, mut neutral) = (settings.clone(), settings.clone());
    for (field, own, none) in fields {
        (shipped[field], neutral[field]) = (own.clone(), none.clone());
    }
    let ask = async |settings| answer(prober, question, settings).await?.ok();
    let bare = ask(&settings).await?;
    Some(match (ask(&shipped).await? == bare, ask(&neutral).await? == bare) {
        (true, false) => Support::Honoured,
        (false, true) => Support::Ignored,
        _ => Support::Unknown,
    })
}

/// The probabilities of the likeliest tokens add up to a fair part of 1. Logits don't.
async fn gives_logits(prober: &Prober<'_>) -> Option<bool> {
    let mut request = prober.asking(ECHO);
    prober.backend.dialect().ask_logprobs(&mut request, 2);
    let response = prober.complete(&request).await?;
    let top = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array()?;
    let best = top.iter().filter_map(|it| it["logprob"].as_f64()).reduce(f64::max)?;
    // No vocabulary is large enough for its likeliest token to be less likely.
    Some(!(-14.0..=1e-3).contains(&best))
}
