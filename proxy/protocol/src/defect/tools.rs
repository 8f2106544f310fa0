//! A request's tools, in the words of chat, responses or messages.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use foldhash::quality::RandomState;
use serde::Deserialize;
use serde_json::value::RawValue;

/// Agents send the same tools with every request, so what is read of them is kept, up to this weight.
const MAX_CACHED_BYTES: usize = 2 << 20;

pub struct Tool {
    pub name: String,
    pub input: Input,
    pub is_strict: bool,
    /// It stands for tools that the request doesn't name, as an MCP server does.
    pub is_open_ended: bool,
    /// A server may put its namespace before its name.
    pub is_in_namespace: bool,
}

pub enum Input {
    /// Where in the list its schema stands.
    Schema(Range<usize>),
    AnyObject,
    /// It is not JSON, or it is the server that knows its form.
    Unknown,
}

#[derive(Deserialize)]
struct WireTool<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Cow<'a, str>>,
    name: Option<String>,
    #[serde(borrow, alias = "input_schema")]
    parameters: Option<&'a RawValue>,
    strict: Option<bool>,
    /// Chat wraps each tool in a field that is named after its kind.
    #[serde(alias = "custom")]
    function: Option<Box<WireTool<'a>>>,
    /// Those of a namespace.
    tools: Option<Vec<WireTool<'a>>>,
}

/// By the hash and the length of each list, so that none of its descriptions is kept.
#[derive(Default)]
struct Cache {
    lists: HashMap<(u64, usize), Arc<[Tool]>>,
    bytes: usize,
}

/// Empty if the list can't be read.
pub fn read(list: &[u8]) -> Arc<[Tool]> {
    static CACHE: LazyLock<(RandomState, Mutex<Cache>)> = LazyLock::new(Default::default);
    let cache = || CACHE.1.lock().unwrap_or_else(PoisonError::into_inner);
    let key = (CACHE.0.hash_one(list), list.len());
    if let Some(known) = cache().lists.get(&key) {
        return Arc::clone(known);
    }
    let (listed, mut tools): (Vec<WireTool>, _) =
        (serde_json::from_slice(list).unwrap_or_default(), Vec::new());
    listed.into_iter().for_each(|tool| tool.add_to(&mut tools, list, false));
    let weight = size_of::<Tool>() * (tools.len() + 1)
        + tools.iter().map(|tool| tool.name.len()).sum::<usize>();
    let (tools, mut cache) = (Arc::from(tools), cache());
    if cache.bytes + weight > MAX_CACHED_BYTES {
        *cache = Cache::default();
    }
    if weight <= MAX_CACHED_BYTES {
        cache.bytes += weight;
        cache.lists.insert(key, Arc::clone(&tools));
    }
    tools
}

impl WireTool<'_> {
    fn add_to(self, tools: &mut Vec<Tool>, list: &[u8], is_in_namespace: bool) {
        if let Some(inner) = self.tools {
            return inner.into_iter().for_each(|tool| tool.add_to(tools, list, true));
        }
        let kind = self.kind.as_deref().unwrap_or("function");
        let WireTool { name, parameters, strict, .. } = self.function.as_deref().unwrap_or(&self);
        let input = match parameters.map(RawValue::get) {
            Some(schema) => {
                let start = schema.as_ptr().addr() - list.as_ptr().addr();
                Input::Schema(start..start + schema.len())
            }
            None if kind == "function" => Input::AnyObject,
            None => Input::Unknown,
        };
        tools.push(Tool {
            name: name.clone().unwrap_or_else(|| kind.to_owned()),
            input,
            is_strict: strict.or(self.strict) == Some(true),
            is_open_ended: name.is_none() && !kind.starts_with("web_search"),
            is_in_namespace,
        });
    }
}
