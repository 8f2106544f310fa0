//! Which API a path belongs to, and what is known of the routes that are only relayed.

use std::borrow::Cow;

use http::Method;
use percent_encoding::percent_decode_str;

use crate::api::Api;
use crate::{chat, completions, messages, responses, speech, transcript};

/// Routes that take JSON with a model's input and change nothing. Here and in the lists below, a
/// path has no version before it.
const QUERIES: [&str; 14] = [
    "/embeddings",
    "/embedding",
    "/embed",
    "/pooling",
    "/classify",
    "/score",
    "/rerank",
    "/reranking",
    "/moderations",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/messages/count_tokens",
    "/invocations",
];

/// The first segments of the routes that make or read what a server stores for its clients.
const STORED: [&str; 8] = [
    "responses",
    "conversations",
    "prompts",
    "files",
    "uploads",
    "batches",
    "vector_stores",
    "videos",
];

/// The first segments of the routes that operate or measure one server.
const CONTROLS: [&str; 19] = [
    "metrics",
    "sleep",
    "wake_up",
    "is_sleeping",
    "pause",
    "resume",
    "load_lora_adapter",
    "unload_lora_adapter",
    "lora-adapters",
    "slots",
    "reset_prefix_cache",
    "flush_cache",
    "start_profile",
    "stop_profile",
    "collective_rpc",
    "update_weights",
    "update_weights_from_disk",
    "release_memory_occupation",
    "resume_memory_occupation",
];

/// The API that a request is for, if it is one that the proxy guards.
pub fn api_of(method: &Method, path: &str) -> Option<&'static dyn Api> {
    Some(match path {
        _ if method != Method::POST => return None,
        chat::PATH | "/chat/completions" => &chat::Chat,
        completions::Completions::PATH => &completions::Completions,
        "/v1/responses" | "/responses" => &responses::Responses,
        "/v1/messages" => &messages::Messages,
        transcript::PATH | "/v1/audio/translations" => &transcript::Transcriptions,
        speech::PATH => &speech::Speech,
        _ => return None,
    })
}

/// The one spelling of a path that servers may take in many: decoded, with `.` and `..` resolved,
/// and without doubled or final slashes.
pub fn normalize(path: &str) -> Cow<'_, str> {
    let is_plain = |segment: &str| !matches!(segment, "" | "." | "..") && !segment.contains('%');
    if path.split('/').skip(1).all(is_plain) {
        return path.into();
    }
    let (decoded, mut segments) = (percent_decode_str(path).decode_utf8_lossy(), Vec::new());
    for segment in decoded.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    format!("/{}", segments.join("/")).into()
}

/// How closely a relayed request is tied to the first serving backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// The least busy backend takes it.
    None,
    /// The first backend takes it while that is fit. Servers differ on these routes, or may keep state.
    WhileFit,
    /// As `WhileFit`, but it asks about this instance, which another member of its pool can't speak for.
    Local,
    /// It needs what the first backend stores, so it stays while that is up.
    WhileUp,
    /// It would mean something else to any other backend.
    Always,
}

/// A request's method and normalized path.
#[derive(Clone)]
pub struct Route {
    method: Method,
    path: String,
}

impl Route {
    pub fn new(method: &Method, path: &str) -> Self {
        Self { method: method.clone(), path: normalize(path).into_owned() }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    /// The API that a server may take it for, however its path was spelt.
    pub fn api(&self) -> Option<&'static dyn Api> {
        api_of(&self.method, &self.path)
    }

    /// The API whose requests its body is written as.
    pub(crate) fn body_api(&self) -> Option<&'static dyn Api> {
        match self.unversioned() {
            "/messages/count_tokens" => Some(&messages::Messages),
            "/responses/input_tokens" | "/responses/compact" => Some(&responses::Responses),
            _ => self.api(),
        }
    }

    /// Whether the proxy knows how its body names a model and holds a prompt.
    pub fn has_known_body(&self) -> bool {
        self.method == Method::POST
            && (self.body_api().is_some() || QUERIES.contains(&self.unversioned()))
    }

    /// Whether a server can get it twice without harm, whatever its body says.
    pub fn is_repeatable(&self) -> bool {
        let path = self.unversioned();
        // Requests of these two APIs can have the server run tools.
        let may_run_tools = path == "/messages" || path.starts_with("/responses");
        self.method.is_safe() || (self.has_known_body() && !may_run_tools)
    }

    pub fn affinity(&self) -> Affinity {
        let path = self.unversioned();
        match path.split('/').nth(1).unwrap_or_default() {
            "health" | "health_generate" | "ping" => Affinity::Local,
            first if CONTROLS.contains(&first) => Affinity::Always,
            first if STORED.contains(&first) => Affinity::WhileUp,
            _ if self.api().is_some() || path == "/embeddings" => Affinity::None,
            _ => Affinity::WhileFit,
        }
    }

    /// The stored response that it is about, and what follows the id.
    pub fn stored_response(&self) -> Option<(&str, &str)> {
        let rest = self.unversioned().strip_prefix("/responses/")?;
        self.body_api().is_none().then(|| rest.split_once('/').unwrap_or((rest, "")))
    }

    fn unversioned(&self) -> &str {
        let rest = ["/v1", "/v2"].iter().find_map(|version| self.path.strip_prefix(version));
        rest.filter(|rest| rest.starts_with('/')).unwrap_or(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_path_comes_to_one() {
        for path in
            ["/v1/a", "/v1/a/", "//v1//a", "/v1%2F%61", "/v1/./b/../a", "/../v1/b/%2e%2E/a//"]
        {
            assert_eq!(normalize(path), "/v1/a");
        }
        assert_eq!(["/", "*", "/%", "/%ff"].map(normalize), ["/", "*", "/%", "/\u{fffd}"]);
    }
}
