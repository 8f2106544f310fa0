//! Finds out how a backend takes up a half-written answer.

use plumbline_protocol::chat::{self, Chat};
use plumbline_protocol::dialect::{DialectTable, LastAssistant, ReasoningPrefill};
use plumbline_protocol::event::Event;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::sse::Splitter;
use plumbline_protocol::think::{self, Tags};
use serde_json::json;

use super::prober::{self, Prober};
use crate::backend::Credentials;
use crate::model::Model;
use crate::profile::{ParserStart, Profile};
use crate::tokenize;

const QUESTION: &str = "Count from one to twenty in words.";
/// Each stops where any model has more to say.
const THOUGHT: &str = "The user wants me to count, so I will begin with one and";
const CONTENT: &str = "One, two, three,";
const PARSED_TOKENS: u64 = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    Reasoning,
    Content,
    Nothing,
}

pub(super) async fn probe(model: Option<&Model>, prober: &Prober<'_>, profile: &mut Profile) {
    profile.takes_prefill = takes_prefill(prober).await.unwrap_or(profile.takes_prefill);
    let turns =
        ["system", "user", "system", "user"].map(|role| json!({"role": role, "content": "Hi."}));
    if let Some(answered) = prober.chat(&prober.request(turns.into())).await {
        profile.takes_inline_system = answered.is_ok();
    }
    let Some(tags) = profile.think_tags else { return };
    if profile.takes_prefill {
        let requests = ["", CONTENT].map(|content| prefilled(prober, tags, content));
        let start = parser_start(prober, requests).await;
        profile.parser_after_prefill = start.unwrap_or(profile.parser_after_prefill);
    }
    if profile.takes_ids
        && let Some(in_thought) = forced(model, prober, tags, "").await
        && let Some(past_it) = forced(model, prober, tags, CONTENT).await
    {
        let start = parser_start(prober, [in_thought, past_it]).await;
        profile.parser_after_ids = start.unwrap_or(profile.parser_after_ids);
    }
}

/// A message that is left open lacks its end-of-turn token, so its prompt is shorter.
async fn takes_prefill(prober: &Prober<'_>) -> Option<bool> {
    let dialect = prober.backend.dialect();
    let mut closed = prober.request(json!([
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": CONTENT},
    ]));
    closed.set("add_generation_prompt", false);
    let mut open = closed.clone();
    dialect.mark_prefill(&mut open, false);
    let Ok(open) = prober.chat(&open).await? else { return Some(false) };
    if dialect.last_assistant() == LastAssistant::Prefill {
        return Some(true);
    }
    let (open, closed) = (prober::prompt_tokens(&open)?, prober.prompt_tokens(&closed).await?);
    // A count that no message changes shows nothing.
    let bare = prober.prompt_tokens(&prober.asking(QUESTION)).await?;
    (closed != bare).then_some(open < closed)
}

fn prefilled(prober: &Prober<'_>, tags: Tags, content: &str) -> RequestJson {
    let (dialect, in_reasoning) = (prober.backend.dialect(), content.is_empty());
    let message = match dialect.reasoning_prefill() {
        ReasoningPrefill::Tags => {
            json!({"role": "assistant", "content": tags.put_back("", THOUGHT, content)})
        }
        ReasoningPrefill::ByTemplate if in_reasoning => {
            json!({"role": "assistant", "content": tags.put_back("", THOUGHT, "")})
        }
        _ => json!({"role": "assistant", "reasoning_content": THOUGHT, "content": content}),
    };
    let mut request = prober.request(json!([{"role": "user", "content": QUESTION}, message]));
    dialect.mark_prefill(&mut request, in_reasoning);
    request
}

async fn forced(
    model: Option<&Model>,
    prober: &Prober<'_>,
    tags: Tags,
    content: &str,
) -> Option<RequestJson> {
    let (backend, mut request) = (prober.backend, prober.asking(QUESTION));
    let written = |prompt| tags.stretches(prompt, THOUGHT, content, !content.is_empty());
    let ids = match model {
        Some(model) => {
            let prompt = model.render(&request).await.ok()?;
            let added = model.encode_answer(written(&prompt.text)).await?;
            [prompt.unexpanded_ids, added].concat()
        }
        None => {
            let prompt = tokenize::prompt_ids(backend, &request, false).await?;
            let text = think::joined(&written(""));
            let added = tokenize::text_ids(backend, Credentials::Probe, &prober.model, &text);
            [prompt, added.await?].concat()
        }
    };
    backend.dialect().force_ids(&mut request, &ids);
    Some(request)
}

/// The requests go on inside a thought, and in the content after one.
async fn parser_start(prober: &Prober<'_>, requests: [RequestJson; 2]) -> Option<ParserStart> {
    let [in_thought, past_it] = requests;
    Some(match (label(prober, in_thought).await?, label(prober, past_it).await?) {
        (Label::Reasoning, Label::Content) => ParserStart::Follows,
        (Label::Nothing, Label::Nothing) => ParserStart::Swallows,
        _ => ParserStart::Fixed,
    })
}

/// What a stream calls its first text. A parser reads a whole answer in another way.
async fn label(prober: &Prober<'_>, mut request: RequestJson) -> Option<Label> {
    request.set("stream", true);
    request.set_max_tokens(PARSED_TOKENS);
    let reply = prober.send(chat::PATH, &request).await.filter(|it| it.status.is_success())?;
    let (mut events, mut has_finish) = (Splitter::default(), false);
    events.push(&reply.body);
    while let Some(raw) = events.next_event() {
        for delta in Event::read(raw, &mut Chat).deltas() {
            if !delta.reasoning.is_empty() {
                return Some(Label::Reasoning);
            } else if !delta.content.is_empty() {
                return Some(Label::Content);
            }
            has_finish |= delta.finish.is_some();
        }
    }
    has_finish.then_some(Label::Nothing)
}
