//! What a Responses request refers to: turns that the proxy keeps, which are written into its
//! `input`, and state in a backend, which ties it to that backend.

use std::sync::Arc;

use http::HeaderMap;
use plumbline_net::memory::Reservation;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::ParsedRequest;
use plumbline_protocol::responses;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{KEPT_BYTES, KeptResponse, ResponseStore, input_of};

const PREVIOUS: &str = "previous_response_id";

/// What a request needs that only one backend has.
pub enum Needs {
    Nothing,
    /// A response, or an item of one.
    Id(String),
    /// A conversation or a prompt, made on a route that is only relayed.
    OtherState,
}

impl Needs {
    fn of(request: &RequestJson, references: Vec<(usize, String)>) -> Self {
        if request.uses("conversation") || request.uses("prompt") {
            return Self::OtherState;
        }
        let previous = request.get::<String>(PREVIOUS).filter(|id| !id.is_empty());
        previous.or(references.into_iter().next().map(|(_, id)| id)).map_or(Self::Nothing, Self::Id)
    }
}

/// What the proxy keeps of all that one request refers to.
pub struct History {
    previous: Option<Arc<KeptResponse>>,
    /// Each with the place in `input` of the reference to it.
    items: Vec<(usize, Arc<KeptResponse>)>,
}

impl ResponseStore {
    /// What a request needs as it stands, and its history if any of that is kept here.
    pub fn look_up(&self, headers: &HeaderMap, request: &RequestJson) -> (Needs, Option<History>) {
        let previous = request.get::<String>(PREVIOUS).and_then(|id| self.kept(headers, &id));
        let (references, mut items, mut bytes) = (references_in(request), Vec::new(), 0);
        for (at, id) in &references {
            // One id many times over must not make a small request huge.
            if let Some(kept) = self.kept(headers, id).filter(|_| bytes < KEPT_BYTES) {
                bytes += kept.json.len();
                items.push((*at, kept));
            }
        }
        let is_found = previous.is_some() || !items.is_empty();
        (Needs::of(request, references), is_found.then_some(History { previous, items }))
    }
}

impl History {
    fn earlier_turns(&self) -> impl Iterator<Item = &RawValue> {
        self.previous.iter().flat_map(|kept| &kept.history).map(|item| &**item)
    }

    /// How many bytes it adds to its request.
    pub fn size(&self) -> usize {
        let items = self.items.iter().map(|(_, kept)| kept.json.len());
        self.earlier_turns().map(|item| item.get().len() + 1).chain(items).sum()
    }

    /// The request with its history, which holds `reservation` for as long as it lives.
    pub fn write_into(
        self,
        parsed: ParsedRequest,
        reservation: Reservation,
    ) -> Option<(ParsedRequest, Needs)> {
        let mut request = parsed.original_json()?.clone();
        drop(parsed);
        let own = input_of(&request);
        let mut input: Vec<&RawValue> = own.iter().map(|item| &**item).collect();
        for (at, kept) in &self.items {
            *input.get_mut(*at)? = serde_json::from_str(&kept.json).ok()?;
        }
        request.set("input", self.earlier_turns().chain(input).collect::<Vec<_>>());
        match self.previous.as_ref().map(|kept| &kept.previous) {
            Some(Some(id)) => request.set(PREVIOUS, id),
            Some(None) => request.remove(PREVIOUS),
            None => {}
        }
        request = RequestJson::parse(reservation.attach(request.to_bytes()))?;
        let needs = Needs::of(&request, references_in(&request));
        Some((responses::read_request(request)?, needs))
    }
}

/// The ids that `input` has in place of items, each with its place.
fn references_in(request: &RequestJson) -> Vec<(usize, String)> {
    #[derive(Deserialize)]
    struct Item {
        #[serde(rename = "type")]
        kind: Option<String>,
        role: Option<String>,
        id: Option<String>,
    }
    let id_in = |item: &RawValue| {
        let Item { kind, role, id } = serde_json::from_str(item.get()).ok()?;
        id.filter(|_| kind.map_or(role.is_none(), |kind| kind == "item_reference"))
    };
    let input: Vec<&RawValue> = request.get("input").unwrap_or_default();
    input.into_iter().enumerate().filter_map(|(at, item)| Some((at, id_in(item)?))).collect()
}
