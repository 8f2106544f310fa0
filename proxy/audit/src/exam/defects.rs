//! The questions that show whether a server makes sound calls and JSON of its model's tokens.

use futures_util::future::join_all;
use plumbline_config::OnBroken;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::health::State;
use plumbline_protocol::defect::{Context, Defect, Expected, Inspector};
use plumbline_protocol::event::{Delta, Finish};
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::RequestInfo;
use serde_json::json;

use super::Question;
use crate::context::Audit;
use crate::scoring::probe;

/// Room for a short thought and a call.
pub const ANSWER_TOKENS: u64 = 256;
/// Models break calls too, and two servers can round one answer differently.
const FAILING_ANSWERS: usize = 2;
const MAX_PEERS: usize = 3;

pub fn questions(model: &str) -> Vec<Question> {
    let ask = |text: &str| json!([{"role": "user", "content": text}]);
    let tool = |name: &str, description: &str, field: &str| {
        let parameters = json!({"type": "object", "properties": {field: {"type": "string"}}, "required": [field]});
        json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
    };
    let tools = json!([
        tool("get_weather", "Gives the current weather in a city.", "city"),
        tool("read_file", "Gives the contents of a file.", "path"),
    ]);
    let call = |text| json!({"messages": ask(text), "tools": tools});
    let schema = json!({"type": "object", "properties": {"capital": {"type": "string", "maxLength": 20}}, "required": ["capital"], "additionalProperties": false});
    let format =
        json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    let bodies = [
        ("weather call", call("What is the weather in Oslo right now?")),
        ("file call", call("Read the file notes.txt.")),
        (
            "json",
            json!({"messages": ask("Give the capital of Peru as JSON."), "response_format": format}),
        ),
        ("greeting", json!({"messages": ask("Say hello in three words.")})),
    ];
    bodies.into_iter().map(|(name, body)| Question::new(name, model, body)).collect()
}

/// The answer of `backend`, and what is broken in it. The error says what came instead.
pub async fn inspect(
    audit: &Audit,
    backend: &Backend,
    request: &RequestJson,
    max_tokens: u64,
) -> Result<(Delta, Option<Defect>), String> {
    audit.metrics.probes.count([backend.name()]);
    let answer = probe::whole_answer(backend, request, max_tokens).await?;
    let model = audit.generation.model.as_deref();
    let text = RequestInfo::from_chat(request).map(|(_, text)| text);
    let context = Context {
        expected: &Expected::new(request.clone()),
        checks: &audit.config().guard.checks,
        prompt: &text.unwrap_or_default().into_prompt(),
        is_special: &|word| model.is_some_and(|model| model.is_control_token(word)),
    };
    let defect = Inspector::default().read(context, &answer);
    Ok((answer, defect.filter(|it| it.kind.handling(context.checks) == OnBroken::Retry)))
}

/// Whether `backend` breaks several answers that a peer gets right. Without a peer nothing is asked.
pub async fn fails_beside_peers(audit: &Audit, backend: &Backend) -> bool {
    // A pool may lead back to the backend itself.
    let peers = audit.fleet().all().iter().filter(|it| it.id != backend.id && !it.config.pool);
    let is_up = |state| matches!(state, State::Healthy | State::Probing | State::Draining);
    let peers = peers.filter(|peer| is_up(peer.state()) && !peer.down.is_set());
    let peers: &Vec<_> = &peers.take(MAX_PEERS).collect();
    if peers.is_empty() {
        return false;
    }
    let compare = |Question { mut request, .. }| async move {
        if !matches!(inspect(audit, backend, &request, ANSWER_TOKENS).await, Ok((_, Some(_)))) {
            return false;
        }
        for peer in peers {
            request.set("model", audit.generation.name_at(peer));
            let theirs = inspect(audit, peer, &request, ANSWER_TOKENS).await;
            if matches!(theirs, Ok((answer, None)) if answer.finish == Some(Finish::Stop)) {
                return true;
            }
        }
        false
    };
    let failures = async |asked: Vec<Question>| {
        join_all(asked.into_iter().map(compare)).await.into_iter().filter(|&fails| fails).count()
    };
    // NaN logits under a grammar crash llama-server, so those are asked only if they can decide.
    let (under_grammar, free): (Vec<_>, _) = (questions(&audit.generation.name_at(backend)))
        .into_iter()
        .partition(|it| it.request.uses("response_format"));
    let failed = failures(free).await;
    let is_open = (failed..=failed + under_grammar.len()).contains(&FAILING_ANSWERS);
    failed >= FAILING_ANSWERS
        || (is_open && failed + failures(under_grammar).await >= FAILING_ANSWERS)
}
