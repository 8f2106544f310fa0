//! Finds out, with prompts of our own, how a backend treats prompts.

use plumbline_canonicalizer::{FormatName, Prompt};
use plumbline_config::Dialect;
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::think;
use serde_json::{Value, json};

use super::prober::{self, Prober};
use crate::backend::Credentials;
use crate::model::Model;
use crate::profile::Profile;
use crate::prompt_match::Reported;
use crate::tokenize;

/// A black PNG of 64 by 64 pixels.
const IMAGE: &str = "data:image/png;base64,\
    iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC";
/// Enough for a model to answer the question in [`misses_stop_ids`] and stop.
const ANSWER_TOKENS: u64 = 32;

const LONG_QUESTION: &str =
    "Name the seven days of the week in their order, and then the twelve months.";

/// Finds out whether the backend answers us, and how far its tokenizer can be believed.
pub(super) async fn probe_tokenizer(
    model: Option<&Model>,
    prober: &Prober<'_>,
    profile: &mut Profile,
) {
    let (backend, request) = (prober.backend, prober.asking("Name a colour."));
    let Some(answered) = prober.chat(&request).await else { return };
    profile.answers_probes = answered.is_ok();
    let counted = answered.ok().as_ref().and_then(prober::prompt_tokens);
    let shown = tokenize::shown_ids(backend, &request).await;
    profile.misreads_prompts = counted.zip(shown).is_some_and(|(count, ids)| count != ids.len())
        || misreads_format(model, prober).await.unwrap_or(false);

    let ids = |text| tokenize::raw_ids(backend, Credentials::Probe, &prober.model, text, false);
    if backend.dialect() == Dialect::Trtllm {
        profile.leading_ids = ids("").await.map_or(0, |ids| ids.len());
    }
    profile.think_tags = model.and_then(|model| model.think_tags);
    for tags in think::FAMILIES.iter().filter(|_| model.is_none()) {
        match ids(tags.marker).await {
            Some(ids) if ids.len() != profile.leading_ids + 1 => continue,
            Some(_) => profile.think_tags = Some(*tags),
            None => {}
        }
        break;
    }
}

/// Whether what it shows of a maker's format leaves its chat route's prompt past a plain question.
async fn misreads_format(model: Option<&Model>, prober: &Prober<'_>) -> Option<bool> {
    let format = model?.format()?;
    // vLLM's `/tokenize` renders gpt-oss by its template.
    if format == FormatName::Harmony && prober.backend.dialect() == Dialect::Vllm {
        return Some(true);
    }
    let request = prober.request(agents_chat());
    let shown = tokenize::shown_ids(prober.backend, &request).await?;
    Some(prober.prompt_tokens(&request).await? != shown.len())
}

/// Gives the first prompt and what the backend made of it, if those differ.
pub(super) async fn probe(
    model: Option<&Model>,
    prober: &Prober<'_>,
    profile: &mut Profile,
) -> Option<(Prompt, Reported)> {
    let mut found = profile.clone();
    let mismatch = match model {
        Some(model) => probe_with_model(model, prober, &mut found).await,
        None => {
            found.takes_ids = takes_own_ids(prober).await.unwrap_or(false);
            None
        }
    };
    // Silence says nothing, so it takes nothing away.
    if prober.is_complete() || !profile.takes_ids {
        *profile = found;
    }
    mismatch
}

async fn probe_with_model(
    model: &Model,
    prober: &Prober<'_>,
    profile: &mut Profile,
) -> Option<(Prompt, Reported)> {
    let dialect = prober.backend.dialect();
    (profile.template_agrees, profile.tools_agree, profile.adds_null_keys) = Default::default();
    (profile.takes_ids, profile.takes_ids_with_images) = Default::default();
    profile.is_held_to_format = false;
    let chat = prober.request(json!([
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue."},
        {"role": "user", "content": "Name another."},
    ]));
    // A model profile may know single turns only.
    let chat = if model.has_profile() { prober.asking("Name a colour.") } else { chat };
    let chat = if model.format().is_some() { prober.request(agents_chat()) } else { chat };
    let prompt = model.render(&chat).await.ok()?;
    let reported = report(prober, &chat).await;
    profile.template_agrees =
        reported.as_ref().is_some_and(|it| it.compare(&prompt, model.tokenizer()).agrees());
    if let Some(reported) = reported.as_ref().filter(|_| model.format().is_some()) {
        let agrees = profile.template_agrees;
        profile.is_held_to_format = is_held_to_format(model, prober, &chat, reported, agrees).await;
        // A server with rules of its own may agree on this chat and not on the next.
        profile.template_agrees &= profile.is_held_to_format;
    }
    let is_held = !model.has_profile() && (model.format().is_none() || profile.is_held_to_format);
    let mismatch = reported.filter(|_| !profile.template_agrees && is_held);
    if profile.template_agrees {
        (profile.tools_agree, profile.adds_null_keys) =
            probe_tools(model, prober, chat).await.unwrap_or_default();
    }
    profile.takes_ids = takes_ids(model, prober, false).await.unwrap_or(false);
    if profile.takes_ids && dialect.may_take_ids_with_images() {
        profile.takes_ids_with_images = takes_ids(model, prober, true).await.unwrap_or(false);
    }
    if dialect.takes_stop_ids() && !model.has_undeclared_stop_ids {
        profile.misses_stop_ids = misses_stop_ids(model, prober).await.unwrap_or(false);
    }
    Some((prompt, mismatch?))
}

/// Whether it is a vLLM that writes the maker's format as we do, or in no healthy way at all.
async fn is_held_to_format(
    model: &Model,
    prober: &Prober<'_>,
    chat: &RequestJson,
    reported: &Reported,
    agrees: bool,
) -> bool {
    if prober.backend.dialect() != Dialect::Vllm {
        false
    } else if !agrees {
        model.match_variant(chat, reported).await == Ok(None)
    } else if model.format() == Some(FormatName::Mistral) {
        // The checkpoint's template may agree on this chat too, and only a template takes variables.
        let mut request = prober.asking("Name a colour.");
        request.set("chat_template_kwargs", json!({"probe": true}));
        prober.chat(&request).await.is_some_and(|answered| answered.is_err())
    } else {
        true
    }
}

/// Servers agree on a plain chat in a maker's format, and part ways on instructions and results.
fn agents_chat() -> Value {
    const ID: &str = "a1B2c3D4e";
    let function = json!({"name": "palette", "arguments": r#"{"count":1}"#});
    json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "", "tool_calls": [{"id": ID, "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": ID, "content": r#"{"colours":["blue"]}"#},
        {"role": "assistant", "content": "Blue."},
        {"role": "user", "content": "Name another."},
    ])
}

async fn report(prober: &Prober<'_>, request: &RequestJson) -> Option<Reported> {
    match tokenize::prompt_ids(prober.backend, request, false).await {
        Some(ids) => Some(Reported::Ids(ids)),
        None => prober.prompt_tokens(request).await.map(Reported::Count),
    }
}

/// Whether tools come out as ours do, and whether that takes adding the null keys that servers add.
///
/// If no such filling explains the backend's prompt, its operator gave it a template for tools.
async fn probe_tools(
    model: &Model,
    prober: &Prober<'_>,
    mut request: RequestJson,
) -> Option<(bool, bool)> {
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    let tools = |function: Value| json!([{"type": "function", "function": function}]);
    let as_sent = json!({"name": "weather", "parameters": parameters});
    request.set("tools", tools(as_sent.clone()));
    let reported = report(prober, &request).await?;

    let in_order = json!({"name": "weather", "description": null, "parameters": parameters});
    let mut appended = as_sent.clone();
    appended["description"] = Value::Null;
    let mut guesses = vec![as_sent];
    for filled in [in_order, appended] {
        for strict in [None, Some(Value::Null), Some(json!(false))] {
            let mut guess = filled.clone();
            guess.as_object_mut()?.extend(strict.map(|strict| ("strict".to_owned(), strict)));
            guesses.push(guess);
        }
    }
    for (position, guess) in guesses.into_iter().enumerate() {
        request.set("tools", tools(guess));
        let Ok(prompt) = model.render(&request).await else { continue };
        if reported.compare(&prompt, model.tokenizer()).agrees() {
            return Some((true, position > 0));
        }
    }
    Some((false, false))
}

/// Sends a short message with the ids of a long one. The count in `usage` shows which was used,
/// and whether the image was attached.
async fn takes_ids(model: &Model, prober: &Prober<'_>, with_image: bool) -> Option<bool> {
    let asking = |text: &str| {
        let parts = json!([{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": IMAGE}}]);
        prober.request(
            json!([{"role": "user", "content": if with_image { parts } else { json!(text) }}]),
        )
    };
    let prompt = model.render(&asking(LONG_QUESTION)).await.ok()?;
    let mut request = asking("Hello");
    let is_forced = prober.backend.dialect().force_ids(&mut request, &prompt.unexpanded_ids);
    Some(is_forced && prober.prompt_tokens(&request).await? == prompt.token_ids.len())
}

/// The same with the ids that the backend itself makes of the long one.
async fn takes_own_ids(prober: &Prober<'_>) -> Option<bool> {
    let ids = tokenize::prompt_ids(prober.backend, &prober.asking(LONG_QUESTION), false).await?;
    let mut request = prober.asking("Hello");
    let is_forced = prober.backend.dialect().force_ids(&mut request, &ids);
    Some(is_forced && prober.prompt_tokens(&request).await? == ids.len())
}

/// Whether an answer that ends when it is given the stop ids runs on without them.
async fn misses_stop_ids(model: &Model, prober: &Prober<'_>) -> Option<bool> {
    let mut request = prober.asking("What is the capital of France?");
    if model.has_thinking_switch() {
        request.set("chat_template_kwargs", json!({"enable_thinking": false}));
    }
    let mut with_ids = request.clone();
    with_ids.set("stop_token_ids", model.stop_ids());
    with_ids.set_max_tokens(ANSWER_TOKENS);
    let stopped = prober.complete(&with_ids).await?;
    let length = stopped["usage"]["completion_tokens"].as_u64()?;
    if stopped["choices"][0]["finish_reason"] != "stop" {
        return None;
    }
    request.set_max_tokens(length.min(ANSWER_TOKENS) + 2);
    Some(prober.complete(&request).await?["choices"][0]["finish_reason"] == "length")
}
