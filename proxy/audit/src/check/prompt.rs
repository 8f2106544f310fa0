//! The first stages of a check: the prompt's ids, and where its images lie.

use plumbline_canonicalizer::Prompt;
use plumbline_fleet::backend::Credentials;
use plumbline_fleet::prompt_match::{PromptMatch, Reported};
use plumbline_fleet::tokenize;
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::json::RequestJson;
use plumbline_verdict::Vocabulary;
use plumbline_verdict::report::{Finding, SideBySide, Stage};
use serde_json::{Value, json};

use super::CheckContext;
use super::checked::CheckedRequest;
use crate::scoring::probe::{self, PromptUsed};

const ROWS_BEFORE: usize = 2;
const ROWS: usize = 7;

/// The backend's prompt, as far as it can be known.
pub struct Observed {
    pub reported: Reported,
    /// `None` if it differs in a way that may be the server's right.
    pub matching: Option<PromptMatch>,
    /// The ids weren't reported, but follow from how the server flattens parts.
    is_inferred: bool,
}

pub async fn observe(
    context: CheckContext<'_>,
    request: &RequestJson,
    prompt: &Prompt,
    used: &PromptUsed,
) -> Option<Observed> {
    if !prompt.expanded || context.model.unknown_format.is_some() {
        return None;
    }
    let mut ids = used.ids.clone();
    if ids.is_none() {
        ids = tokenize::prompt_ids(context.backend, request, prompt.media > 0).await;
    }
    let inferred = if ids.is_none() {
        infer_flattened(context, request, prompt, used.count?).await
    } else {
        None
    };
    let is_inferred = inferred.is_some();
    let reported = ids
        .or(inferred)
        .map(Reported::Ids)
        .or(used.count.map(|count| Reported::Count(count as usize)))?;
    Some(Observed {
        matching: context.model.judge(request, prompt, &reported, &context.backend.profile()).await,
        reported,
        is_inferred,
    })
}

/// The ids that a server with only a count to report must have used, if it flattens parts.
async fn infer_flattened(
    context: CheckContext<'_>,
    request: &RequestJson,
    prompt: &Prompt,
    count: u64,
) -> Option<Vec<u32>> {
    if !context.backend.dialect().moves_images() {
        return None;
    }
    let render =
        async |request: &RequestJson| Some(context.model.render(request).await.ok()?.token_ids);
    let flat = render(&edit_parts(request, flatten)).await?;
    if flat == prompt.token_ids || flat.len() as u64 != count {
        return None;
    }
    if flat.len() != prompt.token_ids.len() {
        return Some(flat);
    }
    // Moving images changes no count. Joining parts does, and a server does both or neither.
    let mut longer = edit_parts(request, |parts| {
        parts.extend(["one", "two"].map(|text| json!({"type": "text", "text": text})))
    });
    longer.ask_one_token();
    let count = context.backend.prompt_tokens(Credentials::Probe, &longer).await? as usize;
    let (as_sent, flattened) =
        (render(&longer).await?, render(&edit_parts(&longer, flatten)).await?);
    (count == flattened.len() && count != as_sent.len()).then_some(flat)
}

fn flatten(parts: &mut Vec<Value>) {
    let texts: Vec<&str> = parts
        .iter()
        .filter_map(|part| part["text"].as_str())
        .filter(|text| !text.is_empty())
        .collect();
    let joined = json!({"type": "text", "text": texts.join("\n")});
    parts.retain(|part| part.get("text").is_none());
    parts.push(joined);
}

/// `request`, with `edit` applied to each message that is a list of parts.
pub fn edit_parts(request: &RequestJson, edit: impl Fn(&mut Vec<Value>)) -> RequestJson {
    let mut messages: Vec<Value> = request.get("messages").unwrap_or_default();
    messages
        .iter_mut()
        .filter_map(|message| message.get_mut("content")?.as_array_mut())
        .for_each(edit);
    let mut edited = request.clone();
    edited.set("messages", messages);
    edited
}

pub fn finding(context: CheckContext<'_>, checked: &CheckedRequest) -> Option<Finding> {
    let observed =
        checked.observed.as_ref().filter(|it| it.matching.is_some_and(|it| !it.agrees()))?;
    let owner =
        context.model.format().map_or("Hugging Face".into(), |it| format!("the {it} format"));
    let ours = &checked.prompt.token_ids;
    let mut finding = Finding::default();
    finding.kind = Stage::Prompt;
    finding.reproduce = context.curl(&probe::answer_request(context.backend, &checked.request, 1));
    match &observed.reported {
        Reported::Count(count) => {
            finding.summary = format!(
                "The backend counts {count} prompt tokens, where {owner}'s prompt has {}.",
                ours.len()
            )
        }
        Reported::Ids(theirs) => {
            let at = ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
            let what = if observed.matching == Some(PromptMatch::Placeholders) {
                "An image's placeholders differ"
            } else {
                "The prompt differs"
            };
            finding.summary = format!(
                "{what} at token {at}: the backend has {} tokens, and {owner} {}.",
                theirs.len(),
                ours.len()
            );
            let cell = |ids: &[u32], at: usize| {
                ids.get(at).map_or_else(String::new, |&id| format!("{id} {}", context.spell(id)))
            };
            let rows = (at.saturating_sub(ROWS_BEFORE)..ours.len().max(theirs.len())).take(ROWS);
            finding.tokens = rows
                .map(|at| SideBySide {
                    at: at.to_string(),
                    reference: cell(ours, at),
                    backend: cell(theirs, at),
                })
                .collect();
            finding.position = Some(at);
        }
    }
    finding.cause = cause(context, checked, observed).to_owned();
    Some(finding)
}

fn cause(context: CheckContext<'_>, checked: &CheckedRequest, observed: &Observed) -> &'static str {
    let visible = |ids: &[u32]| -> Vec<u8> {
        ids.iter()
            .flat_map(|&id| context.model.spelling(id))
            .copied()
            .filter(|byte| !byte.is_ascii_whitespace())
            .collect()
    };
    match &observed.reported {
        _ if observed.is_inferred => {
            "The server joins a message's text parts with newlines and moves its images to the front (its ids are inferred from its token count); `plumbline serve` sends it the right ids."
        }
        _ if observed.matching == Some(PromptMatch::Placeholders) => {
            "The server sizes images in another way: compare its pixel limits with the model's preprocessor_config.json."
        }
        _ if context.model.format().is_some() => {
            "The server writes the maker's format in another way than vLLM 0.32, or has other default template variables: give those as model.template_kwargs."
        }
        Reported::Ids(theirs) if visible(theirs) == visible(&checked.prompt.token_ids) => {
            "The server's chat template differs from the model's in whitespace."
        }
        _ if checked.prompt.media > 0 => {
            "The server lays out images and text in another way than the model's template and processor."
        }
        _ if checked.request.uses("tools") => {
            "The server rewrites tool definitions, or has another chat template for tools."
        }
        _ => {
            "The server uses another chat template, or other template variables, than the model ships."
        }
    }
}
