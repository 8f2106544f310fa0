//! Requests and answers as people save them: bare, in OpenAI's batch files, or in incidents.

mod answers;

use bytes::Bytes;
use http::Method;
use serde_json::Value;

pub use answers::{SavedAnswer, answers_in, answers_in_stream};

use crate::api::Api;
use crate::json::RequestJson;
use crate::request::ParsedRequest;
use crate::{chat, completions, routes, speech};

pub struct SavedRequest {
    /// What its file calls it.
    pub id: Option<String>,
    pub route: String,
    pub body: RequestJson,
}

/// Why a row gives no request.
#[derive(Debug, PartialEq, Eq)]
pub enum NoRequest {
    /// It is an incident without its request.
    NotKept,
    /// The row is wrong, in this way.
    Bad(String),
}

impl SavedRequest {
    pub fn read(json: &str) -> Result<Self, NoRequest> {
        let row = object(json).map_err(NoRequest::Bad)?;
        let (mut body, mut route) = (row.clone(), None);
        // A batch's row may itself stand under `request`, as in a log.
        for wrapper in ["request", "body"] {
            if let Some(inner) = body.raw(wrapper).cloned().and_then(RequestJson::parse) {
                route = body.get::<String>("route").or(body.get("url")).or(route);
                body = inner;
            }
        }
        let Some(evident) = route_of(&body) else {
            return Err(match is_incident(&row) {
                true => NoRequest::NotKept,
                false => NoRequest::Bad("it has no `messages`, `input` or `prompt`".into()),
            });
        };
        let path = route.and_then(|url| Some(url.parse::<http::Uri>().ok()?.path().to_owned()));
        Ok(Self { id: id_of(&row), route: path.unwrap_or(evident.into()), body })
    }

    /// `None` if its route is not one that the proxy guards.
    pub fn api(&self) -> Option<&'static dyn Api> {
        routes::api_of(&Method::POST, &self.route)
    }

    pub fn parse(&self) -> Option<ParsedRequest> {
        self.api()?.read(&Default::default(), self.body.to_bytes())
    }
}

fn object(json: &str) -> Result<RequestJson, String> {
    let json = json.trim();
    RequestJson::parse(Bytes::copy_from_slice(json.as_bytes())).ok_or_else(|| {
        match serde_json::from_str::<serde::de::IgnoredAny>(json) {
            Ok(_) => "it is not a JSON object".into(),
            Err(error) => format!(
                "it is not JSON: {}",
                error.to_string().replace("at line 1 column", "at column")
            ),
        }
    })
}

fn is_incident(row: &RequestJson) -> bool {
    row.raw("version").is_some() && row.raw("kind").is_some()
}

fn id_of(row: &RequestJson) -> Option<String> {
    let raw = ["custom_id", "id", "request_id"].iter().find_map(|name| row.raw(name))?;
    Some(serde_json::from_slice(raw).unwrap_or_else(|_| String::from_utf8_lossy(raw).into_owned()))
}

/// The route that a body's own fields show.
fn route_of(body: &RequestJson) -> Option<&'static str> {
    let has = |name| body.raw(name).is_some();
    Some(match () {
        () if has("messages") && is_anthropics(body) => "/v1/messages",
        () if has("messages") => chat::PATH,
        () if has("input") && has("voice") => speech::PATH,
        () if has("input") && (has("encoding_format") || has("dimensions")) => "/v1/embeddings",
        () if has("input") => "/v1/responses",
        () if has("prompt") => completions::Completions::PATH,
        () if has("query") => "/v1/rerank",
        () => return None,
    })
}

/// Without any of these signs it means the same as a chat request.
fn is_anthropics(body: &RequestJson) -> bool {
    let list = |name| body.get::<Vec<Value>>(name).unwrap_or_default();
    let is_own_block = |block: &Value| {
        ["tool_use", "tool_result", "thinking"].iter().any(|it| block["type"] == *it)
            || block["source"].is_object()
    };
    ["system", "stop_sequences", "mcp_servers", "container"].iter().any(|name| body.uses(name))
        || list("tools").iter().any(|tool| tool["name"].is_string())
        || list("messages")
            .iter()
            .filter_map(|it| it["content"].as_array())
            .flatten()
            .any(is_own_block)
}
