//! What the operator's rules can ask about a request's body.

use bytes::Bytes;
use http::HeaderMap;
use plumbline_config::RequestFacts;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::api::Api;
use crate::bulk;
use crate::chat::Chat;
use crate::json::RequestJson;
use crate::request::{ParsedRequest, RequestInfo};
use crate::routes::Route;

/// Where a request without messages has its input, in any server's spelling.
const INPUTS: &str = "input inputs prompt content text texts text_1 text_2 data_1 data_2 query \
    queries documents items";

pub struct BodyFacts {
    model: String,
    stream: bool,
    images: usize,
    tools: usize,
    temperature: f64,
    prompt_bytes: usize,
}

impl BodyFacts {
    /// Those of a request that has no body.
    pub fn none() -> Self {
        Self::of(&ParsedRequest::default())
    }

    pub fn of(ParsedRequest { info, text, .. }: &ParsedRequest) -> Self {
        Self {
            model: info.model.clone(),
            stream: info.stream,
            images: info.images,
            tools: info.tools,
            temperature: info.temperature.unwrap_or(1.0),
            prompt_bytes: text.read().len(),
        }
    }

    /// Reads the body of a request that is only relayed. `None` if a server may see more in it.
    pub fn read(route: &Route, headers: &HeaderMap, body: Bytes) -> Option<Self> {
        let api = match route.body_api() {
            Some(api) => api,
            None if !route.has_known_body() => return None,
            None => {
                let request = bulk::parse(body.clone(), bulk::MAX_VALUES_WITH_EQUIVALENT)?;
                if !request.uses("messages") {
                    return Self::of_inputs(&request).filter(|_| is_unambiguous(&request));
                }
                &Chat as &dyn Api
            }
        };
        api.read(headers, body).filter(is_fully_read).as_ref().map(Self::of)
    }

    fn of_inputs(request: &RequestJson) -> Option<Self> {
        let tools = request.get::<Vec<IgnoredAny>>("tools").map_or(0, |tools| tools.len());
        let info = RequestInfo { tools, ..RequestInfo::from_settings(request) };
        let mut facts = Self::of(&ParsedRequest { info, ..ParsedRequest::default() });
        for field in INPUTS.split(' ').filter(|field| request.uses(field)) {
            facts.count(&request.get(field)?);
        }
        Some(facts)
    }

    /// The parser has limited its depth to 128.
    fn count(&mut self, input: &Value) {
        match input {
            Value::String(text) => self.prompt_bytes += text.len(),
            Value::Array(items) => items.iter().for_each(|item| self.count(item)),
            Value::Object(part) if part.keys().any(|key| key.contains("image")) => self.images += 1,
            Value::Object(part) => {
                part.iter().filter(|(key, _)| *key != "type").for_each(|(_, it)| self.count(it));
            }
            _ => {}
        }
    }

    pub fn with<'a>(&'a self, route: &'a str, headers: &'a HeaderMap) -> RequestFacts<'a> {
        let Self { ref model, stream, images, tools, temperature, prompt_bytes } = *self;
        let headers = Some(headers);
        RequestFacts {
            model,
            route,
            headers,
            client: "",
            stream,
            images,
            tools,
            temperature,
            prompt_bytes,
        }
    }
}

/// Whether its facts are sure to be what a server finds. The codecs pass over what they can't
/// decode, so a message with half an emoji counts as having no text.
pub fn is_fully_read(request: &ParsedRequest) -> bool {
    is_unambiguous(request.original_json().unwrap_or(&request.chat))
}

/// Python's servers take `"0.5"` for a number, and half an emoji for text.
fn is_unambiguous(request: &RequestJson) -> bool {
    let is_absent = |field| request.raw(field).is_none();
    (is_absent("model") || request.get::<String>("model").is_some())
        && (is_absent("stream") || request.get_exact::<bool>("stream").is_some())
        && (is_absent("temperature") || request.get_exact::<f64>("temperature").is_some())
        && !request.names().filter_map(|name| request.raw(name)).any(|it| has_lone_surrogate(it))
}

fn has_lone_surrogate(mut json: &[u8]) -> bool {
    let unit = |json: &[u8]| {
        let digits = json.strip_prefix(b"\\u")?.get(..4)?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    while let Some(at) = memchr::memchr(b'\\', json) {
        let length = match (unit(&json[at..]), json.get(at + 6..).and_then(unit)) {
            (Some(0xD800..=0xDBFF), Some(0xDC00..=0xDFFF)) => 12,
            (Some(0xD800..=0xDFFF), _) => return true,
            _ => 2,
        };
        json = json.get(at + length..).unwrap_or_default();
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_half_of_a_pair_is_a_lone_surrogate() {
        for whole in [r"\ud83d\uDE00", r"\\ud83d", r"\u00e9\n", r"\ud8", "\\"] {
            assert!(!has_lone_surrogate(whole.as_bytes()), "{whole}");
        }
        for half in [r"\ud83d", r"a\ude00", r"\ud83d\ud83d\ude00", r"\\\ud83d\n"] {
            assert!(has_lone_surrogate(half.as_bytes()), "{half}");
        }
    }
}
