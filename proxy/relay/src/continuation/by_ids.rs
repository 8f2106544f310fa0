//! Hands an answer over as ids, after those of its prompt.

use plumbline_config::CanonicalizeMode;
use plumbline_fleet::backend::Change;
use plumbline_fleet::tokenize;
use plumbline_net::offload::offload;
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::think::{self, Tags};
use plumbline_request::exchange::force;

use super::request::{Handover, Resumed};
use super::resume_point::Prefix;
use crate::seam::Seam;
use crate::{control_tokens, usage};

/// An opening tag that a template wrote is among so many of the prompt's last tokens.
const OPENING_TOKENS: usize = 3;
/// A server that expands images tokenizes the text again, which may join or split a few tokens.
const RETOKENIZED: u64 = 2;

pub async fn of_model(handover: Handover<'_>) -> Option<Resumed> {
    let Handover { exchange, backend, .. } = handover;
    let model = exchange.generation.model.as_ref()?;
    let prompt = force::ids_for_continuing(exchange, backend).await?;
    let (prefix, mut seam, tags) = take_up(handover, &prompt.text)?;
    // There is no telling whether the model wrote the token or spelt it.
    if exchange.request.chat.shows_control_tokens()
        && control_tokens::any_in(exchange, backend, "", &prefix.text()).await
    {
        return None;
    }
    let added = model.encode_answer(prefix.stretches(tags, &prompt.text)).await?;
    if prompt.expanded {
        let length = (prompt.token_ids.len() + added.len()) as u64;
        let slack = if prompt.media > 0 { RETOKENIZED } else { 0 };
        seam.expect_prompt(length.saturating_sub(slack)..=length + slack);
    }
    Some(forcing(handover, &prefix, seam, &prompt.unexpanded_ids, &added).await)
}

/// Needs no model, and keeps the backend's own template.
pub async fn of_backend(handover: Handover<'_>) -> Option<Resumed> {
    let Handover { exchange, backend, request, .. } = handover;
    let is_possible = backend.profile().takes_ids
        && force::ids_arrive(exchange, backend)
        && exchange.request.info.media == 0
        && exchange.plan.canonicalize != CanonicalizeMode::Off
        && !backend.refuses(Change::Ids, &exchange.request);
    // The model's ids have had their turn, and a server takes both alike.
    if !is_possible || force::ids_for_continuing(exchange, backend).await.is_some() {
        return None;
    }
    let prompt = tokenize::prompt_ids(backend, request, false).await?;
    let ending = ending_of(handover, &prompt).await?;
    let (prefix, mut seam, tags) = take_up(handover, &ending)?;
    if control_tokens::any_in(exchange, backend, "", &prefix.text()).await {
        return None;
    }
    let written = think::joined(&prefix.stretches(tags, &ending));
    let added = usage::ids_by_backend(exchange, backend, &written).await?;
    let length = (prompt.len() + added.len()) as u64;
    seam.expect_prompt(length..=length);
    Some(forcing(handover, &prefix, seam, &prompt, &added).await)
}

/// The opening tag that `prompt` ends in, with its line break. Empty if it ends in none.
pub async fn ending_of(handover: Handover<'_>, prompt: &[u32]) -> Option<String> {
    let Some(tags) = handover.backend.profile().think_tags else { return Some(String::new()) };
    let tail = &prompt[prompt.len().saturating_sub(OPENING_TOKENS)..];
    for ending in [tags.open.to_owned(), format!("{}\n", tags.open)] {
        if tail.ends_with(&ids_with_tags(handover, &ending).await?) {
            return Some(ending);
        }
    }
    Some(String::new())
}

/// The ids of a text whose tags are to be tokens.
pub async fn ids_with_tags(handover: Handover<'_>, text: &str) -> Option<Vec<u32>> {
    match usage::model_of(handover.exchange) {
        Some(model) => model.encode(text.to_owned()).await,
        None => usage::ids_by_backend(handover.exchange, handover.backend, text).await,
    }
}

fn take_up(handover: Handover<'_>, prompt: &str) -> Option<(Prefix, Seam, Tags)> {
    let (info, profile) = (&handover.exchange.request.info, handover.backend.profile());
    let parser = handover.parser(profile.parser_after_ids)?;
    let is_open = parser.tags.is_open(prompt);
    // The content would land inside the reasoning that the client was never shown.
    if is_open && info.hides_reasoning {
        return None;
    }
    let (prefix, seam) = handover.point.take_up(info, false, parser);
    let has_tags = is_open || profile.think_tags.is_some();
    (has_tags || prefix.reasoning.is_empty()).then_some((prefix, seam, parser.tags))
}

async fn forcing(
    Handover { exchange, backend, request, .. }: Handover<'_>,
    prefix: &Prefix,
    mut seam: Seam,
    prompt: &[u32],
    added: &[u32],
) -> Resumed {
    seam.tokens_before = added.len() as u64;
    seam.tokens_added_to_prompt = Some(seam.tokens_before);
    let (mut request, dialect, ids) =
        (request.clone(), backend.dialect(), [prompt, added].concat());
    let forcing = offload(size_of_val(&ids[..]), move || {
        dialect.force_ids(&mut request, &ids);
        request
    });
    let mut request = forcing.await;
    force::start_parser(exchange, backend, &mut request, prefix.in_reasoning);
    force::add_stop_ids(exchange, backend, &mut request).await;
    Resumed { request, method: "ids", seam }
}
