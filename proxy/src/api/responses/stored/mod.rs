//! Where stored responses are, so that a request that refers to one reaches it.
//!
//! Most are in the backend that wrote them, and only that is remembered. A response that the proxy
//! put together or cut short is in no backend as the client knows it. Without it, a false alarm
//! would break the conversation's next turn, so the proxy keeps it, and writes it into the `input`
//! of a request that follows it.

mod recent;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method, Request, StatusCode};
use plumbline_config::Mode;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::api::Content;
use crate::backend::Backend;
use crate::body::{self, Body, Response};
use crate::chat::ChatRequest;
use crate::exchange::Exchange;
use crate::headers::API_KEY;
use crate::lock::lock;
use crate::shared::Shared;
use crate::stack::passthrough;
use recent::Recent;

/// Of responses and their items. Twice as many take 9 MiB.
const IDS: usize = 200_000;
const KEPT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Stored {
    /// Keyed at random, so that no client can make two ids collide.
    hasher: RandomState,
    /// For each id, the hash of its backend's URL, which a reload leaves as it is.
    places: Mutex<Recent<u64, IDS>>,
    kept: Mutex<Recent<Arc<Kept>, KEPT_BYTES>>,
}

/// A response or an item of the proxy's own.
#[derive(Default)]
struct Kept {
    json: String,
    /// A response's input and then its output.
    history: Vec<Box<RawValue>>,
    /// The response in some backend that its history follows.
    previous: Option<String>,
    item_ids: Vec<String>,
}

impl Kept {
    fn weight(self: &Arc<Self>) -> usize {
        let history = self.history.iter().map(|item| item.get().len() + size_of_val(item));
        size_of::<Self>() + self.json.len() + history.sum::<usize>()
    }
}

impl Stored {
    fn place_of(&self, backend: &Backend) -> u64 {
        self.hasher.hash_one(backend.config.url.to_string())
    }

    /// No backend checks who asks for what is kept here, so the credentials are part of its key.
    fn key(&self, headers: &HeaderMap, id: &str) -> u64 {
        self.hasher.hash_one((id, headers.get(AUTHORIZATION), headers.get(API_KEY)))
    }

    fn kept(&self, headers: &HeaderMap, id: &str) -> Option<Arc<Kept>> {
        lock(&self.kept).get(self.key(headers, id), Kept::weight)
    }
}

/// The backend that has `id`. One that is unknown can only be looked for at the first that serves.
fn backend_with(shared: &Shared, id: &str) -> Arc<Backend> {
    let stored = &shared.stored;
    let place = lock(&stored.places).get(stored.hasher.hash_one(id), |_| 1);
    let found = shared.fleet.all().iter().find(|backend| Some(stored.place_of(backend)) == place);
    Arc::clone(found.unwrap_or(shared.fleet.home()))
}

fn is_stored(request: &ChatRequest) -> bool {
    request.get("store") != Some(false)
}

/// Notes the ids of one backend's response.
pub struct Registrar {
    exchange: Arc<Exchange>,
    place: u64,
    is_pool: bool,
}

impl Registrar {
    pub fn new(exchange: &Arc<Exchange>, backend: &Backend, sent: &Content) -> Option<Self> {
        sent.json().is_some_and(is_stored).then(|| Self {
            exchange: Arc::clone(exchange),
            place: exchange.shared.stored.place_of(backend),
            is_pool: backend.config.pool,
        })
    }

    pub fn note(&self, id: &str) {
        let stored = &self.exchange.shared.stored;
        lock(&stored.places).insert(stored.hasher.hash_one(id), self.place, 1);
    }

    /// A pool's next request may reach another of its servers. Keeping the response alters that
    /// request, which observing must not.
    pub fn note_whole(&self, response: &[u8]) {
        let Exchange { shared, asked, .. } = &*self.exchange;
        if self.is_pool && shared.config.mode == Mode::Guard && !asked.is_watched_only {
            keep(&self.exchange, &serde_json::from_slice(response).unwrap_or_default());
        }
    }
}

/// Keeps a response that no backend has, unless the client asked for it not to be stored.
pub fn keep(exchange: &Exchange, response: &Value) {
    let request = exchange.original.as_ref().and_then(Content::json);
    let (Some(request), Some(id)) = (request.filter(|it| is_stored(it)), response["id"].as_str())
    else {
        return;
    };
    let stored = &exchange.shared.stored;
    let insert = |id: &str, kept: Kept| {
        let kept = Arc::new(kept);
        let weight = kept.weight();
        lock(&stored.kept).insert(stored.key(exchange.headers(), id), kept, weight);
    };
    let mut kept = Kept {
        json: response.to_string(),
        history: input_of(request),
        previous: request.get("previous_response_id"),
        item_ids: Vec::new(),
    };
    for item in response["output"].as_array().into_iter().flatten() {
        kept.history.extend(serde_json::value::to_raw_value(item));
        if let Some(id) = item["id"].as_str() {
            insert(id, Kept { json: item.to_string(), ..Kept::default() });
            kept.item_ids.push(id.to_owned());
        }
    }
    insert(id, kept);
}

fn input_of(request: &ChatRequest) -> Vec<Box<RawValue>> {
    match request.get::<String>("input") {
        Some(text) => {
            let message = json!({"role": "user", "content": text});
            serde_json::value::to_raw_value(&message).into_iter().collect()
        }
        None => request.get("input").unwrap_or_default(),
    }
}

#[derive(Deserialize)]
struct Reference {
    #[serde(rename = "type")]
    kind: Option<String>,
    role: Option<String>,
    id: Option<String>,
}

impl Reference {
    fn id_in(item: &RawValue) -> Option<String> {
        let Self { kind, role, id } = serde_json::from_str(item.get()).ok()?;
        id.filter(|_| kind.map_or(role.is_none(), |kind| kind == "item_reference"))
    }
}

/// Writes into a request what it refers to here, and gives the backend that has the rest.
pub fn resolve(
    shared: &Shared,
    headers: &HeaderMap,
    request: &mut ChatRequest,
) -> Option<Arc<Backend>> {
    let stored = &shared.stored;
    let previous = request.get::<String>("previous_response_id");
    if let Some(kept) = previous.and_then(|id| stored.kept(headers, &id)) {
        let input = input_of(request);
        request.set("input", kept.history.iter().chain(&input).collect::<Vec<_>>());
        match &kept.previous {
            Some(id) => request.set("previous_response_id", id),
            None => request.remove("previous_response_id"),
        }
    }

    let mut needed = request.get::<String>("previous_response_id").filter(|id| !id.is_empty());
    let input: Vec<&RawValue> = request.get("input").unwrap_or_default();
    let (mut found, mut bytes) = (Vec::new(), 0);
    for (at, item) in input.iter().enumerate() {
        let Some(id) = Reference::id_in(item) else { continue };
        // One id many times over must not make a small request huge.
        match stored.kept(headers, &id).filter(|_| bytes < KEPT_BYTES) {
            Some(kept) => {
                bytes += kept.json.len();
                found.push((at, kept));
            }
            None => needed = needed.or(Some(id)),
        }
    }
    if !found.is_empty() {
        let mut input = input;
        for (at, kept) in &found {
            input[*at] = serde_json::from_str(&kept.json).unwrap_or(input[*at]);
        }
        let input = serde_json::value::to_raw_value(&input).ok();
        request.set("input", input);
    }

    // Conversations and prompts are made on routes that only the first serving backend gets.
    if request.uses("conversation") || request.uses("prompt") {
        return Some(Arc::clone(shared.fleet.home()));
    }
    needed.map(|id| backend_with(shared, &id))
}

/// The response that a path is about, and what follows its id.
pub fn named_in(path: &str) -> Option<(&str, &str)> {
    let rest = path.strip_prefix("/v1").unwrap_or(path).strip_prefix("/responses/")?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}

/// Answers a request to read, cancel or delete a stored response.
pub async fn answer(shared: &Shared, request: Request<Body>) -> Response {
    let (stored, headers) = (&shared.stored, request.headers());
    let (id, rest) = named_in(request.uri().path()).unwrap_or_default();
    let backend = backend_with(shared, id);
    let Some(kept) = stored.kept(headers, id).filter(|_| rest.is_empty()) else {
        return passthrough::forward_to(shared, &backend, request).await;
    };
    let reply = |json: String| body::reply(StatusCode::OK, body::JSON, Bytes::from(json));
    match *request.method() {
        Method::GET => reply(kept.json.clone()),
        Method::DELETE => {
            for id in kept.item_ids.iter().map(String::as_str).chain([id]) {
                lock(&stored.kept).remove(stored.key(headers, id));
            }
            let deleted = json!({"id": id, "object": "response", "deleted": true});
            // The backend may have its own version, of the answer before it was cut.
            passthrough::forward_to(shared, &backend, request).await;
            reply(deleted.to_string())
        }
        _ => passthrough::forward_to(shared, &backend, request).await,
    }
}
