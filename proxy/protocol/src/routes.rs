//! Which API a path belongs to.

use http::Method;

use crate::api::Api;
use crate::{chat, completions, messages, responses, speech, transcript};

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
