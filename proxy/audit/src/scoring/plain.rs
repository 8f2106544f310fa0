//! The prompt of a plain completion, which no template renders.

use plumbline_canonicalizer::Prompt;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_fleet::tokenize;
use plumbline_protocol::completions;
use plumbline_protocol::json::RequestJson;

use super::probe::PromptUsed;
use crate::reference::Skip;

/// With any of these the server makes more of the prompt than its tokens.
const RESHAPING: [&str; 4] = ["suffix", "add_special_tokens", "echo", "truncate_prompt_tokens"];

/// The first prompt of `request`, with the ids that `backend` made of it.
///
/// Servers differ in the special tokens that they put first. So our own tokens are used only where
/// the backend can't show its own, and `count`, from its usage, bears them out.
pub async fn prompt(
    model: &Model,
    backend: &Backend,
    request: &RequestJson,
    count: Option<u64>,
) -> Result<(Prompt, PromptUsed), Skip> {
    let is_reshaped = |&field: &&str| {
        request.uses(field) || (field == "add_special_tokens" && request.raw(field).is_some())
    };
    if RESHAPING.iter().any(is_reshaped) {
        return Err("own_prompt");
    }
    let prompts = completions::Prompt::all_of(request).unwrap_or_default();
    let count = count.filter(|_| prompts.len() == 1);
    let ids = match prompts.into_iter().next().ok_or("own_prompt")? {
        completions::Prompt::Ids(ids) => ids,
        completions::Prompt::Text(text) => {
            match tokenize::completion_ids(backend, request, &text).await {
                Some(ids) => ids,
                None if count.is_some() => model.encode(text).await.ok_or("render_failed")?,
                None => return Err("unreported"),
            }
        }
    };
    let prompt = Prompt { expanded: true, ..Prompt::default() };
    Ok((prompt, PromptUsed { ids: Some(ids), count, routes: None }))
}
