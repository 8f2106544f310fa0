//! A request as a condition sees it. Only what a condition names is looked at.

use std::borrow::Cow;
use std::collections::HashMap;

use cel::common::types::{CelBool, CelDouble, CelInt, CelMap, CelMapKey, CelString};
use cel::common::value::{CowVal, Val};
use cel::context::VariableResolver;
use http::HeaderMap;

use super::types::{Scalar, Type};

/// How much of a model's name or a header a condition reads, so that clients can't raise its cost.
const MAX_TEXT_BYTES: usize = 8 << 10;

/// Put before a header's name, these make variables for its value and its presence. No condition
/// can spell them.
pub(super) const HEADER: &str = "@header ";
pub(super) const HAS_HEADER: &str = "@has ";

pub(super) const VARIABLES: [(&str, Type); 9] = [
    ("model", Type::One(Scalar::Text)),
    ("route", Type::One(Scalar::Text)),
    ("headers", Type::Headers),
    ("client", Type::One(Scalar::Text)),
    ("stream", Type::One(Scalar::Bool)),
    ("images", Type::One(Scalar::Int)),
    ("tools", Type::One(Scalar::Int)),
    ("temperature", Type::One(Scalar::Double)),
    ("prompt_bytes", Type::One(Scalar::Int)),
];

/// Whether a variable is one that only the request's body can give.
pub(super) fn is_from_body(name: &str) -> bool {
    !matches!(name, "route" | "headers" | "client")
        && VARIABLES.iter().any(|(known, _)| *known == name)
}

/// What a rule's condition can ask about a request. Each field is a variable of the same name.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestFacts<'a> {
    /// The model that it names.
    pub model: &'a str,
    /// Its path, decoded and without doubled or final slashes.
    pub route: &'a str,
    /// Its headers, by lower-case name.
    pub headers: Option<&'a HeaderMap>,
    /// The name of its key, which the configuration finds out from the headers.
    pub client: &'a str,
    /// Whether it streams.
    pub stream: bool,
    /// How many images it has.
    pub images: usize,
    /// How many tools it offers.
    pub tools: usize,
    /// Its temperature, or 1 if it gives none.
    pub temperature: f64,
    /// The size of its messages' text.
    pub prompt_bytes: usize,
}

/// Gives all but `headers`, which is built once, and only for a condition that needs it whole.
pub(super) struct Variables<'a>(pub &'a RequestFacts<'a>);

impl VariableResolver for Variables<'_> {
    fn resolve<'b>(&'b self, name: &str) -> Option<CowVal<'b, 'b>> {
        let request = self.0;
        let text = |text: &'b str| {
            CowVal::owned(CelString::from(&text[..text.floor_char_boundary(MAX_TEXT_BYTES)]))
        };
        let truth = |is| CowVal::Borrowed(if is { &CelBool::TRUE } else { &CelBool::FALSE });
        let count = |count| CowVal::owned(CelInt::from(i64::try_from(count).unwrap_or(i64::MAX)));
        Some(match name {
            "model" => text(request.model),
            "route" => text(request.route),
            "client" => text(request.client),
            "stream" => truth(request.stream),
            "images" => count(request.images),
            "tools" => count(request.tools),
            "temperature" => CowVal::owned(CelDouble::from(request.temperature)),
            "prompt_bytes" => count(request.prompt_bytes),
            _ => match name.strip_prefix(HAS_HEADER) {
                Some(name) => truth(request.headers.is_some_and(|all| all.contains_key(name))),
                None => CowVal::owned(header(request.headers?, name.strip_prefix(HEADER)?)?),
            },
        })
    }
}

/// A repeated header means what its values mean with commas between them (RFC 9110, 5.3).
fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<CelString<'a>> {
    let mut values = headers.get_all(name).into_iter().map(|value| value.as_bytes());
    let read =
        |bytes: &'a [u8], room: usize| String::from_utf8_lossy(&bytes[..bytes.len().min(room)]);
    let mut joined: Cow<str> = read(values.next()?, MAX_TEXT_BYTES);
    for value in values {
        let Some(room) = MAX_TEXT_BYTES.checked_sub(joined.len() + 2) else { break };
        joined.to_mut().extend([", ", &read(value, room)]);
    }
    Some(joined.into())
}

pub(super) fn all_headers(headers: Option<&HeaderMap>) -> CelMap<'_> {
    let entries = headers.into_iter().flat_map(|headers| {
        headers.keys().filter_map(|name| {
            let value: Box<dyn Val> = Box::new(header(headers, name.as_str())?);
            Some((CelMapKey::from(name.as_str()), value))
        })
    });
    entries.collect::<HashMap<_, _>>().into()
}
