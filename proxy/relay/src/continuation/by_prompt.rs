//! Hands a plain completion's text over at the end of its prompt.

use plumbline_net::offload::offload;
use plumbline_protocol::completions::Prompt;

use super::request::{Handover, Resumed};
use crate::seam::Parser;
use crate::{control_tokens, usage};

pub async fn resume(
    Handover { exchange, backend, request, point }: Handover<'_>,
) -> Option<Resumed> {
    let (prefix, mut seam) = point.take_up(&exchange.request.info, false, Parser::NONE);
    let mut request = request.clone();
    let (size, copy) = (request.size(), request.clone());
    let prompt = offload(size, move || Prompt::all_of(&copy)?.pop()).await?;
    let (before, stays_text) = match &prompt {
        Prompt::Text(text) => (&**text, false),
        Prompt::Ids(_) => (
            "",
            usage::model_of(exchange).is_some() && !exchange.request.chat.shows_control_tokens(),
        ),
    };
    if !stays_text && control_tokens::any_in(exchange, backend, before, &prefix.content).await {
        return None;
    }
    let added = usage::ids_of(exchange, backend, &prefix.content).await;
    seam.tokens_before = added.as_ref().map_or(point.delivered.tokens, |ids| ids.len() as u64);
    let has_ids = matches!(prompt, Prompt::Ids(_));
    seam.tokens_added_to_prompt = has_ids.then_some(seam.tokens_before);
    let extend = move || {
        let prompt = match prompt {
            Prompt::Text(text) => Prompt::Text(text + &prefix.content),
            Prompt::Ids(ids) => Prompt::Ids([ids, added?].concat()),
        };
        request.set("prompt", prompt);
        Some(request)
    };
    let (request, method) = (offload(size, extend).await?, if has_ids { "ids" } else { "prefill" });
    Some(Resumed { request, method, seam })
}
