//! Where stored responses are, so that a request that refers to one reaches it.
//!
//! Most are in the backend that wrote them, and only that is remembered. A response that the proxy
//! put together or cut short is in no backend as the client knows it. Without it, a false alarm
//! would break the conversation's next turn, so the proxy keeps it, and writes it into the `input`
//! of a request that follows it.

mod history;
mod recent;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use plumbline_config::Mode;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::ranking::Fleet;
use plumbline_net::body::{self, Response};
use plumbline_net::headers::API_KEY;
use plumbline_protocol::event::{Chunk, Frame};
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::sse;
use plumbline_request::exchange::Exchange;
use plumbline_request::upstream::Upstream;
use serde_json::value::RawValue;
use serde_json::{Value, json};

pub use history::{History, Needs};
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

    /// The backend that has `id`, if that is known.
    pub fn backend_with<'a>(&self, fleet: &'a Fleet, id: &str) -> Option<&'a Arc<Backend>> {
        let place = self.places.lock().get(self.hasher.hash_one(id), |_| 1)?;
        fleet.all().iter().find(|backend| self.place_of(backend) == place)
    }

    /// Notes what one chunk, which came as `raw`, says of a response that its backend stores.
    pub(crate) fn note(&self, exchange: &Exchange, upstream: &Upstream, chunk: &Chunk, raw: &[u8]) {
        let backend = upstream.backend();
        for id in &chunk.stored_ids {
            self.places.lock().insert(self.hasher.hash_one(id), self.place_of(backend), 1);
        }
        // A pool's next request may reach another of its servers. Keeping the response alters that
        // request, which observing must not.
        let may_alter = exchange.plan.mode == Mode::Guard && !exchange.request.info.is_watched_only;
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

    /// Keeps a response that no backend has, unless the client asked for it not to be stored.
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

    /// Reads or deletes a response that is kept here. `rest` is what follows the id in the path.
    pub fn answer(
        &self,
        method: &Method,
        headers: &HeaderMap,
        id: &str,
        rest: &str,
    ) -> Option<Response> {
        let kept = self.kept(headers, id).filter(|_| rest.is_empty())?;
        let json = match *method {
            Method::GET => kept.json.clone(),
            Method::DELETE => {
                for id in kept.item_ids.iter().map(String::as_str).chain([id]) {
                    self.kept.lock().remove(self.key(headers, id));
                }
                json!({"id": id, "object": "response", "deleted": true}).to_string()
            }
            _ => return None,
        };
        Some(body::reply(StatusCode::OK, body::JSON, json))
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
