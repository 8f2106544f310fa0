//! Decides when a backend is sent the canonical ids, and sends them.

use plumbline_canonicalizer::Prompt;
use plumbline_config::{CanonicalizeMode, Dialect};
use plumbline_fleet::backend::{Backend, Change};
use plumbline_protocol::dialect::DialectTable;
use plumbline_protocol::json::RequestJson;
use serde_json::Value;

use super::Exchange;

/// Adds to `request` what the plan wants forced: the prompt's ids, and the ids that end a turn.
/// False if that is nothing.
pub async fn enforce(exchange: &Exchange, backend: &Backend, request: &mut RequestJson) -> bool {
    if exchange.request.original.is_some() {
        return false;
    }
    let is_forced = is_forced(exchange, backend).await;
    if is_forced && let Some(prompt) = exchange.prompt().await {
        backend.dialect().force_ids(request, &prompt.unexpanded_ids);
        let tags = backend.profile().think_tags;
        let tags = tags.filter(|it| it.is_open(&prompt.text) || it.is_skipped(&prompt.text));
        if let Some(tags) = tags {
            start_parser(exchange, backend, request, tags.is_open(&prompt.text));
        }
    }
    add_stop_ids(exchange, backend, request).await || is_forced
}

/// For a request with forced ids, which a reasoning parser may not look at.
pub fn start_parser(
    exchange: &Exchange,
    backend: &Backend,
    request: &mut RequestJson,
    in_reasoning: bool,
) {
    if exchange.generation.model.as_ref().is_some_and(|model| model.has_thinking_switch()) {
        backend.dialect().start_parser(request, in_reasoning);
    }
}

/// Whatever is added has to be taken back if it is refused, and these requests are sent only once.
fn may_change(exchange: &Exchange, backend: &Backend) -> bool {
    !exchange.request.info.has_side_effects && !backend.refuses(Change::Ids, &exchange.request)
}

/// Only chat's prompts are forced: the probes show that ids are honoured on that route alone.
pub async fn is_forced(exchange: &Exchange, backend: &Backend) -> bool {
    exchange.request.original.is_none()
        && reason_to_force(exchange, backend).is_some()
        && forcible(exchange, backend).await.is_some()
}

/// The prompt to put before a half-written answer, if ids would keep the request's meaning.
///
/// They wouldn't on a backend whose operator gave it another template.
pub async fn ids_for_continuing<'a>(
    exchange: &'a Exchange,
    backend: &Backend,
) -> Option<&'a Prompt> {
    let is_allowed = exchange.plan.canonicalize != CanonicalizeMode::Off;
    let is_same = template_agrees(exchange, backend) || is_forced(exchange, backend).await;
    if is_allowed && is_same { forcible(exchange, backend).await } else { None }
}

pub async fn add_stop_ids(
    exchange: &Exchange,
    backend: &Backend,
    request: &mut RequestJson,
) -> bool {
    let Some(model) = &exchange.generation.model else { return false };
    let is_wanted = match exchange.plan.canonicalize {
        CanonicalizeMode::Enforce => true,
        CanonicalizeMode::Auto => {
            model.has_undeclared_stop_ids || backend.profile().misses_stop_ids
        }
        CanonicalizeMode::Verify | CanonicalizeMode::Off => false,
    };
    let is_possible = backend.dialect().takes_stop_ids() && !model.stop_ids().is_empty();
    let is_added = is_wanted
        && is_possible
        && !request.uses("ignore_eos")
        && may_change(exchange, backend)
        && exchange.prompt().await.is_some();
    if is_added {
        let mut ids: Vec<u32> = request.get("stop_token_ids").unwrap_or_default();
        ids.extend(model.stop_ids());
        ids.sort_unstable();
        ids.dedup();
        request.set("stop_token_ids", ids);
    }
    is_added
}

pub fn reason_to_force(exchange: &Exchange, backend: &Backend) -> Option<&'static str> {
    let model = exchange.generation.model.as_ref()?;
    match exchange.plan.canonicalize {
        CanonicalizeMode::Enforce => Some("enforce"),
        CanonicalizeMode::Auto if model.has_profile() => Some("profile"),
        CanonicalizeMode::Auto => known_fault(exchange, backend),
        CanonicalizeMode::Verify | CanonicalizeMode::Off => None,
    }
}

/// A fault of this server that this request runs into, and that alone explains a difference.
///
/// It is predicted rather than observed: moved images leave the token count as it was, and the
/// count is all that trtllm-serve reports.
pub fn known_fault(exchange: &Exchange, backend: &Backend) -> Option<&'static str> {
    let (info, dialect) = (&exchange.request.info, backend.dialect());
    // These are faults against a template. A maker's format has its own rule for each case.
    let has_format = exchange.generation.model.as_ref().is_some_and(|it| it.format().is_some());
    if has_format || !template_agrees(exchange, backend) {
        None
    } else if info.media > 0 && dialect.moves_images() {
        Some("moved_images")
    } else if dialect.joins_parts(info) {
        Some("joined_parts")
    } else if info.has_developer && dialect.passes_developer_role() {
        Some("developer_role")
    } else if backend.profile().adds_null_keys
        && lacks_tool_keys(exchange, dialect.adds_strict_key())
    {
        Some("null_keys")
    } else {
        None
    }
}

/// The prompt, if a probe showed that this backend honours ids for this kind of request.
async fn forcible<'a>(exchange: &'a Exchange, backend: &Backend) -> Option<&'a Prompt> {
    let (info, profile) = (&exchange.request.info, backend.profile());
    let takes_ids = if info.media == 0 { profile.takes_ids } else { profile.takes_ids_with_images };
    let is_possible = takes_ids && may_change(exchange, backend) && ids_arrive(exchange, backend);
    if is_possible { exchange.prompt().await } else { None }
}

/// vLLM takes ids in `kv_transfer_params`. llm-d's routing sidecar replaces that field in a request
/// whose header names a prefill pod, which no probe's does.
pub fn ids_arrive(exchange: &Exchange, backend: &Backend) -> bool {
    !(exchange.has_prefill_pod && backend.dialect() == Dialect::Vllm)
}

pub fn template_agrees(exchange: &Exchange, backend: &Backend) -> bool {
    let profile = backend.profile();
    let picks_tools =
        || exchange.request.chat.get::<Value>("tool_choice").is_some_and(|choice| choice != "auto");
    let tools_agree = || profile.tools_agree && !(backend.dialect().hides_tools() && picks_tools());
    profile.template_agrees && (exchange.request.info.tools == 0 || tools_agree())
}

fn lacks_tool_keys(exchange: &Exchange, including_strict: bool) -> bool {
    let tools: Vec<Value> = exchange.request.chat.get("tools").unwrap_or_default();
    let keys =
        ["description", "parameters"].into_iter().chain(including_strict.then_some("strict"));
    tools.iter().any(|tool| keys.clone().any(|key| tool["function"].get(key).is_none()))
}
