//! Where stored responses are, so that a request that refers to one reaches it.
//!
//! Most are in the backend that wrote them, and only that is remembered. A response that the proxy
//! put together or cut short is in no backend as the client knows it. Without it, a false alarm
//! would break the conversation's next turn, so the proxy keeps it, and writes it into the `input`
//! of a request that follows it.

mod recent;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method, Request, StatusCode};
use parking_lot::Mutex;
use plumbline_config::Mode;
use plumbline_fleet::backend::Backend;
use plumbline_net::body::{self, Body, Response};
use plumbline_net::headers::API_KEY;
use plumbline_protocol::json::RequestJson;
use plumbline_request::exchange::Exchange;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::passthrough;
use plumbline_fleet::generation::Generation;
use plumbline_metrics::Metrics;
use plumbline_protocol::event::{Chunk, Frame};
use plumbline_protocol::request::ParsedRequest;
use plumbline_protocol::{responses, sse};
use plumbline_request::upstream::Upstream;
use recent::Recent;

/// Of responses and their items. Twice as many take 9 MiB.
const IDS: usize = 200_000;
const KEPT_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct ResponseStore {
    /// Keyed at random, so that no client can make two ids collide.
    hasher: RandomState,
    /// For each id, the hash of its backend's URL, which a reload leaves as it is.
    places: Mutex<Recent<u64, IDS>>,
    kept: Mutex<Recent<Arc<KeptResponse>, KEPT_BYTES>>,
}

/// A response or an item of the proxy's own.
#[derive(Default)]
struct KeptResponse {
    json: String,
    /// A response's input and then its output.
    history: Vec<Box<RawValue>>,
    /// The response in some backend that its history follows.
    previous: Option<String>,
    item_ids: Vec<String>,
}

impl KeptResponse {
    fn weight(self: &Arc<Self>) -> usize {
        let history = self.history.iter().map(|item| item.get().len() + size_of_val(item));
        size_of::<Self>() + self.json.len() + history.sum::<usize>()
    }
}

impl ResponseStore {
    fn place_of(&self, backend: &Backend) -> u64 {
        self.hasher.hash_one(backend.config.url.to_string())
    }

    /// No backend checks who asks for what is kept here, so the credentials are part of its key.
    fn key(&self, headers: &HeaderMap, id: &str) -> u64 {
        self.hasher.hash_one((id, headers.get(AUTHORIZATION), headers.get(API_KEY)))
    }

    fn kept(&self, headers: &HeaderMap, id: &str) -> Option<Arc<KeptResponse>> {
        self.kept.lock().get(self.key(headers, id), KeptResponse::weight)
    }

    /// The backend that has `id`. One that is unknown can only be looked for at the first that serves.
    fn backend_with(&self, generation: &Generation, id: &str) -> Arc<Backend> {
        let place = self.places.lock().get(self.hasher.hash_one(id), |_| 1);
        let found =
            generation.fleet.all().iter().find(|backend| Some(self.place_of(backend)) == place);
        Arc::clone(found.unwrap_or(generation.fleet.primary()))
    }

    /// Notes what one chunk, which came as `raw`, says of a response that its backend stores.
    pub(crate) fn note(&self, exchange: &Exchange, upstream: &Upstream, chunk: &Chunk, raw: &[u8]) {
        let backend = upstream.backend();
        for id in &chunk.stored_ids {
            self.places.lock().insert(self.hasher.hash_one(id), self.place_of(backend), 1);
        }
        // A pool's next request may reach another of its servers. Keeping the response alters that
        // request, which observing must not.
        let may_alter = exchange.generation.config.mode == Mode::Guard
            && !exchange.request.info.is_watched_only;
        let is_clients = !upstream.overrides.as_chat && upstream.overrides.choice.is_none();
        if !(backend.config.pool && may_alter && is_clients) {
            return;
        }
        if !upstream.is_event_stream() {
            self.keep(exchange, &serde_json::from_slice(raw).unwrap_or_default());
        } else if chunk.frame == Frame::Last {
            let event: Value =
                serde_json::from_slice(&sse::data(raw).unwrap_or_default()).unwrap_or_default();
            self.keep(exchange, &event["response"]);
        }
    }

    /// Keeps a response that no backend has, unless the client asked for it not to be self.
    pub(crate) fn keep(&self, exchange: &Exchange, response: &Value) {
        let request = exchange.request.original_json();
        let (Some(request), Some(id)) =
            (request.filter(|_| exchange.request.info.is_stored), response["id"].as_str())
        else {
            return;
        };

        let insert = |id: &str, kept: KeptResponse| {
            let kept = Arc::new(kept);
            let weight = kept.weight();
            self.kept.lock().insert(self.key(exchange.headers(), id), kept, weight);
        };
        let mut kept = KeptResponse {
            json: response.to_string(),
            history: input_of(request),
            previous: request.get("previous_response_id"),
            item_ids: Vec::new(),
        };
        for item in response["output"].as_array().into_iter().flatten() {
            kept.history.extend(serde_json::value::to_raw_value(item));
            if let Some(id) = item["id"].as_str() {
                insert(id, KeptResponse { json: item.to_string(), ..KeptResponse::default() });
                kept.item_ids.push(id.to_owned());
            }
        }
        insert(id, kept);
    }

    /// Writes into a Responses request what it refers to here, and gives the backend that has the rest.
    pub fn resolve(
        &self,
        generation: &Generation,
        headers: &HeaderMap,
        parsed: ParsedRequest,
    ) -> Option<(ParsedRequest, Option<Arc<Backend>>)> {
        let mut original = parsed.original_json()?.clone();
        let pinned_to = self.inline_history(generation, headers, &mut original);
        Some((
            if original.is_edited() { responses::read_request(original)? } else { parsed },
            pinned_to,
        ))
    }

    fn inline_history(
        &self,
        generation: &Generation,
        headers: &HeaderMap,
        request: &mut RequestJson,
    ) -> Option<Arc<Backend>> {
        let previous = request.get::<String>("previous_response_id");
        if let Some(kept) = previous.and_then(|id| self.kept(headers, &id)) {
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
            match self.kept(headers, &id).filter(|_| bytes < KEPT_BYTES) {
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
            return Some(Arc::clone(generation.fleet.primary()));
        }
        needed.map(|id| self.backend_with(generation, &id))
    }

    /// Answers a request to read, cancel or delete a stored response.
    pub async fn answer(
        &self,
        generation: &Generation,
        metrics: &Metrics,
        request: Request<Body>,
    ) -> Response {
        let (limits, headers) = (&generation.config.limits, request.headers());
        let (id, rest) = named_in(request.uri().path()).unwrap_or_default();
        let backend = self.backend_with(generation, id);
        let Some(kept) = self.kept(headers, id).filter(|_| rest.is_empty()) else {
            return passthrough::forward_to(limits, metrics, &backend, request).await;
        };
        let reply = |json: String| body::reply(StatusCode::OK, body::JSON, Bytes::from(json));
        match *request.method() {
            Method::GET => reply(kept.json.clone()),
            Method::DELETE => {
                for id in kept.item_ids.iter().map(String::as_str).chain([id]) {
                    self.kept.lock().remove(self.key(headers, id));
                }
                let deleted = json!({"id": id, "object": "response", "deleted": true});
                // The backend may have its own version, of the answer before it was cut.
                passthrough::forward_to(limits, metrics, &backend, request).await;
                reply(deleted.to_string())
            }
            _ => passthrough::forward_to(limits, metrics, &backend, request).await,
        }
    }
}

fn input_of(request: &RequestJson) -> Vec<Box<RawValue>> {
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

/// The response that a path is about, and what follows its id.
pub fn named_in(path: &str) -> Option<(&str, &str)> {
    let rest = path.strip_prefix("/v1").unwrap_or(path).strip_prefix("/responses/")?;
    Some(rest.split_once('/').unwrap_or((rest, "")))
}
