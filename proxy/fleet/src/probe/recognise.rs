//! Finds out which server a backend is, and which models it has.

use std::time::Duration;

use http::StatusCode;
use http::header::SERVER;
use plumbline_config::Dialect;
use plumbline_net::client::{Reply, SendError};
use serde_json::Value;

use crate::backend::{Backend, Credentials};
use crate::profile::Profile;

const TIMEOUT: Duration = Duration::from_secs(5);

pub async fn recognise(backend: &Backend) -> Profile {
    let reply = match backend.call(Credentials::Probe, "/v1/models", None, TIMEOUT).await {
        Err(SendError::Exhausted(_)) => return Profile::clone(&backend.profile()),
        reply => reply.ok(),
    };
    let is_silent = reply.as_ref().is_none_or(|reply| reply.status.is_server_error());
    let listing = reply.as_ref().and_then(Reply::json).unwrap_or_default();
    let models = listing["data"].as_array().map(Vec::as_slice).unwrap_or_default();

    let refused = [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN];
    let needs_key = reply.as_ref().is_some_and(|reply| refused.contains(&reply.status));
    if needs_key {
        tracing::warn!(
            backend = backend.name(),
            "the backend refuses probes: set its probe_key, or prompts and logits go unchecked"
        );
    }
    let says_llamacpp = reply
        .is_some_and(|reply| reply.headers.get(SERVER).is_some_and(|server| server == "llama.cpp"));
    let mut dialect = (backend.config.dialect)
        .or_else(|| by_owner(models.first()?["owned_by"].as_str()?))
        .or(says_llamacpp.then_some(Dialect::Llamacpp));
    if dialect.is_none() && needs_key {
        dialect = by_metrics(backend).await;
    }
    if dialect.is_none() && models.is_empty() {
        dialect = by_cluster_info(backend).await;
    }
    let known = backend.profile();
    // A server that is too busy to answer is still the one that it was.
    let dialect = dialect.or(known.dialect.filter(|_| is_silent)).unwrap_or(Dialect::Openai);
    let is_known = known.dialect == Some(dialect) && !known.engine.is_empty();
    let known = if is_known { Profile::clone(&known) } else { Profile::assumed_of(dialect) };
    if is_silent {
        return known;
    }

    // vLLM lists each `--served-model-name` with the same root, and each adapter with a parent.
    let is_base = |model: &Value| {
        let first = models.first().unwrap_or(model);
        let shares_root = model["root"].is_string() && model["root"] == first["root"];
        model["parent"].is_null() && (model["id"] == first["id"] || shares_root)
    };
    let names = |keep: &dyn Fn(&Value) -> bool| {
        let kept = models.iter().filter(|model| keep(model));
        kept.filter_map(|model| Some(model["id"].as_str()?.to_owned())).collect()
    };
    Profile {
        needs_key,
        base_names: names(&is_base),
        adapters: names(&|model| !is_base(model)),
        ..known
    }
}

fn by_owner(owner: &str) -> Option<Dialect> {
    Some(match owner {
        "vllm" => Dialect::Vllm,
        "tensorrt_llm" => Dialect::Trtllm,
        "sglang" => Dialect::Sglang,
        "llamacpp" => Dialect::Llamacpp,
        "tensorrt-edgellm" => Dialect::Edgellm,
        "plumbline" => Dialect::Plumbline,
        _ => return None,
    })
}

/// trtllm-serve's front server for disaggregated serving lists no models.
async fn by_cluster_info(backend: &Backend) -> Option<Dialect> {
    let reply = backend.call(Credentials::Probe, "/cluster_info", None, TIMEOUT).await.ok()?;
    reply.json()?.is_object().then_some(Dialect::Trtllm)
}

/// An API key doesn't cover `/metrics`.
async fn by_metrics(backend: &Backend) -> Option<Dialect> {
    let reply = backend.call(Credentials::Probe, "/metrics", None, TIMEOUT).await.ok()?;
    let prefixes = [("vllm:", Dialect::Vllm), ("sglang:", Dialect::Sglang)];
    prefixes.into_iter().find_map(|(prefix, dialect)| reply.mentions(prefix).then_some(dialect))
}
