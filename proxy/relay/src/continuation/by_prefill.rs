//! Hands an answer over as an open assistant message.
//!
//! Most templates for reasoning models close a thought before the content, and so have no way to
//! leave one open. Such a message is sent only if its prompt has been seen to be the right one.

use plumbline_fleet::tokenize;
use plumbline_net::offload::offload;
use plumbline_protocol::dialect::{DialectTable, ReasoningPrefill};
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::think::{self, Tags};
use plumbline_request::exchange::force;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::by_ids;
use super::request::{Handover, Resumed};
use super::resume_point::Prefix;
use crate::seam::Seam;
use crate::{control_tokens, usage};

/// Chunks that are this many bytes long on average have several tokens each.
const LONG_CHUNK: u64 = 8;

pub async fn resume(handover: Handover<'_>) -> Option<Resumed> {
    let (prefix, seam, tags) = take_up(handover).await?;
    if prefix.reasoning.is_empty() && prefix.content.is_empty() {
        return Some(Resumed { request: handover.request.clone(), method: "regenerate", seam });
    }
    let way = handover.backend.dialect().reasoning_prefill();
    let is_in_content = match way {
        ReasoningPrefill::OwnField => false,
        _ if prefix.reasoning.is_empty() => tags.is_unclosed(&prefix.content),
        ReasoningPrefill::ByTemplate => prefix.in_reasoning,
        ReasoningPrefill::Tags => true,
    };
    let request = match is_in_content {
        true => with_tags(handover, &prefix, tags).await?,
        false if prefix.reasoning.is_empty() => {
            open_message(handover, &prefix, "", &prefix.content).await?
        }
        // The template puts its own line breaks between the two.
        false => {
            open_message(
                handover,
                &prefix,
                &prefix.reasoning,
                prefix.content.trim_start_matches('\n'),
            )
            .await?
        }
    };
    Some(counted(handover, &prefix, tags, request, seam).await)
}

/// Ends the thought that the answer is in, so that the backend goes on with the content.
pub async fn after_thought(handover: Handover<'_>) -> Option<Resumed> {
    let (prefix, mut seam, tags) = take_up(handover).await.filter(|it| it.0.in_reasoning)?;
    let prefix = Prefix { in_reasoning: false, ..prefix };
    let request = open_message(handover, &prefix, &prefix.reasoning, "").await?;
    let close = by_ids::ids_with_tags(handover, tags.close).await?;
    let (prompt, made) =
        (prompt_of(handover, handover.request).await?, prompt_of(handover, &request).await?);
    made.get(prompt.len()..)?.windows(close.len().max(1)).find(|ids| *ids == close)?;
    seam.leave_thought();
    Some(counted(handover, &prefix, tags, request, seam).await)
}

async fn take_up(handover: Handover<'_>) -> Option<(Prefix, Seam, Tags)> {
    let Handover { exchange, backend, request, point } = handover;
    let is_ambiguous = exchange.has_unmarked_assistant()
        || (request.get("add_generation_prompt") == Some(false)
            && !request.uses("continue_final_message"));
    // With forced ids the server's own template is the one that isn't trusted.
    if !backend.profile().takes_prefill || is_ambiguous || force::is_forced(exchange, backend).await
    {
        return None;
    }
    let parser = handover.parser(backend.profile().parser_after_prefill)?;
    let (prefix, seam) = point.take_up(&exchange.request.info, true, parser);
    Some((prefix, seam, parser.tags))
}

/// All that the model wrote as the message's content, if that gives the prompt and then that text.
async fn with_tags(handover: Handover<'_>, prefix: &Prefix, tags: Tags) -> Option<RequestJson> {
    handover.backend.profile().think_tags?;
    let prompt = prompt_of(handover, handover.request).await?;
    let ending = by_ids::ending_of(handover, &prompt).await?;
    let written = think::joined(&prefix.stretches(tags, &ending));
    let expected = [prompt, by_ids::ids_with_tags(handover, &written).await?].concat();
    let marker = by_ids::ids_with_tags(handover, tags.marker).await?;
    let markers = |ids: &[u32]| ids.iter().filter(|id| marker.contains(id)).count();
    // A template that opens the thought in a prompt may not do so in a message.
    let mut contents = vec![written.clone(), ending + &written];
    contents.dedup();
    for content in contents {
        let request = open_message(handover, prefix, "", &content).await?;
        let Some(made) = prompt_of(handover, &request).await else { continue };
        // Two line breaks that meet may become one token.
        if made.len().abs_diff(expected.len()) <= 1
            && markers(&made) == markers(&expected)
            && has_same_words(&made, &expected)
        {
            return Some(request);
        }
    }
    None
}

/// Whether two prompts differ in no more than two tokens in one place.
fn has_same_words(one: &[u32], other: &[u32]) -> bool {
    let start = one.iter().zip(other).take_while(|(a, b)| a == b).count();
    let end = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
    start + end + 2 >= one.len().max(other.len())
}

/// The ids that the backend makes of `request`, by its own word or else by the model's template.
async fn prompt_of(handover: Handover<'_>, request: &RequestJson) -> Option<Vec<u32>> {
    let Handover { exchange, backend, .. } = handover;
    if let Some(ids) = tokenize::prompt_ids(backend, request, exchange.request.info.media > 0).await
    {
        return Some(ids);
    }
    let model = usage::model_of(exchange).filter(|_| backend.profile().template_agrees)?;
    Some(model.render(request).await.ok()?.token_ids)
}

async fn open_message(
    Handover { exchange, backend, request, .. }: Handover<'_>,
    prefix: &Prefix,
    reasoning: &str,
    content: &str,
) -> Option<RequestJson> {
    let (copy, reasoning, content) = (request.clone(), reasoning.to_owned(), content.to_owned());
    let adding = move || with_last_message(copy, reasoning, &content);
    let (mut continued, before) = offload(request.size(), adding).await?;
    let text = if prefix.reasoning.is_empty() { prefix.content.clone() } else { prefix.text() };
    if control_tokens::any_in(exchange, backend, &before, &text).await {
        return None;
    }
    backend.dialect().mark_prefill(&mut continued, prefix.in_reasoning);
    force::add_stop_ids(exchange, backend, &mut continued).await;
    Some(continued)
}

/// Adds the answer as the last message, or to the client's own open one, whose text it also gives.
fn with_last_message(
    request: RequestJson,
    reasoning: String,
    content: &str,
) -> Option<(RequestJson, String)> {
    let mut messages: Vec<&RawValue> = request.get("messages")?;
    let mut message = json!({"role": "assistant", "content": ""});
    if request.uses("continue_final_message") {
        message = serde_json::from_str(messages.pop()?.get()).ok()?;
    }
    let before = message.get("content")?.as_str()?.to_owned();
    message["content"] = Value::String([&before, content].concat());
    if !reasoning.is_empty() {
        // Servers, and vLLM's releases, differ in which they read.
        message["reasoning_content"] = reasoning.clone().into();
        message["reasoning"] = reasoning.into();
    }
    let message = serde_json::value::to_raw_value(&message).ok()?;
    messages.push(&message);
    let mut continued = request.clone();
    continued.set("messages", messages);
    Some((continued, before))
}

/// Tells the seam how many tokens the backend is handed, and how long its prompt may be.
async fn counted(
    handover: Handover<'_>,
    prefix: &Prefix,
    tags: Tags,
    request: RequestJson,
    mut seam: Seam,
) -> Resumed {
    let Handover { exchange, backend, point, .. } = handover;
    let written = match backend.profile().think_tags {
        Some(_) => think::joined(&prefix.stretches(tags, "")),
        None => [&*prefix.reasoning, &prefix.content].concat(),
    };
    let mut tokens = usage::tokens_in(exchange, backend, &written).await;
    if tokens.is_none() && written.len() as u64 > LONG_CHUNK * point.delivered.tokens {
        tokens = by_difference(handover, &request).await;
    }
    seam.tokens_before = tokens.unwrap_or(point.delivered.tokens);
    // A server that closes the message after all has a longer prompt.
    let has_media = exchange.request.info.media > 0;
    let is_known = tokenize::reads_back(backend, has_media)
        || (!has_media && exchange.request.info.tools == 0);
    if is_known && let Some(prompt) = prompt_of(handover, &request).await {
        seam.expect_prompt(0..=prompt.len() as u64 + 1);
    }
    Resumed { request, method: "prefill", seam }
}

/// By how much the backend finds the `open` request longer than the client's.
async fn by_difference(handover: Handover<'_>, open: &RequestJson) -> Option<u64> {
    let credentials = handover.exchange.credentials();
    let length = |request: &RequestJson| {
        let mut request = request.clone();
        request.ask_one_token();
        async move { handover.backend.prompt_tokens(credentials, &request).await }
    };
    length(open).await?.checked_sub(length(handover.request).await?)
}
