//! Writes and sends the requests that one exchange makes of its backends.

use std::sync::Arc;

use http::{Method, Request, Uri};
use serde_json::json;

use super::{CannotMove, Exchange};
use crate::api::{Chat, Choice, Content, Format, Reader, Resume};
use crate::backend::{Backend, Received, SendError};
use crate::dialect::{self, Ways};
use crate::lock::lock;
use crate::{canonical, chat, headers};

/// How a request is to differ from the client's.
#[derive(Clone, Copy, Default)]
pub struct Wish {
    /// A stream that ends with its usage.
    pub as_stream: bool,
    /// On the chat route, if it is of another API and has a twin there.
    pub as_chat: bool,
    /// With a repetition penalty.
    pub is_nudged: bool,
    /// For this choice of a stream alone.
    pub choice: Option<Choice>,
}

/// A request for one backend.
pub struct Outgoing {
    pub content: Content,
    /// `as_chat` is set only if the twin takes the place of the client's request.
    pub wish: Wish,
}

impl Exchange {
    /// Whether it is of another API, and a chat request would mean the same.
    pub fn has_twin(&self) -> bool {
        self.original.is_some() && self.asked.resume == Resume::AsChat
    }

    pub fn can_be_nudged(&self) -> bool {
        self.has_twin() || self.api.takes_penalties()
    }

    pub fn as_it_came(&self) -> Outgoing {
        let content = self.original.clone().unwrap_or_else(|| Content::Json(self.request.clone()));
        Outgoing { content, wish: Wish::default() }
    }

    /// The request for `backend`, with the canonical ids if the plan calls for them.
    pub async fn outgoing(&self, backend: &Backend, wish: Wish) -> Result<Outgoing, CannotMove> {
        let mut outgoing = self.restate(backend, wish)?;
        if let Content::Json(request) = &mut outgoing.content {
            canonical::enforce(self, backend, request).await;
        }
        Ok(outgoing)
    }

    /// The request in the words of `backend`.
    pub fn restate(&self, backend: &Backend, mut wish: Wish) -> Result<Outgoing, CannotMove> {
        wish.as_chat = self.has_twin() && (wish.as_chat || wish.is_nudged);
        let narrowed = |mut request| {
            if let Some(choice) = wish.choice.filter(|_| !wish.as_chat) {
                self.api.narrow(self, &mut request, choice);
            }
            request
        };
        let mut request = match self.original.as_ref().filter(|_| !wish.as_chat) {
            None => {
                let mut request = self.translate(narrowed(self.request.clone()), backend)?;
                if wish.as_stream || (wish.as_chat && self.asked.stream) {
                    request.set("stream", true);
                    request.set("stream_options", json!({"include_usage": true}));
                }
                request
            }
            Some(Content::Json(original)) => {
                let mut request = narrowed(original.clone());
                if let Some(alias) = self.alias_at(backend)? {
                    request.set("model", alias);
                }
                if wish.as_stream {
                    request.set("stream", true);
                }
                request
            }
            Some(Content::Raw(_)) if wish.is_nudged => return Err(CannotMove),
            Some(Content::Raw(body)) => {
                let body = match self.alias_at(backend)? {
                    Some(alias) => self.api.with_model(&self.headers, body, &alias),
                    None => Some(body.clone()),
                };
                return Ok(Outgoing { content: Content::Raw(body.ok_or(CannotMove)?), wish });
            }
        };
        if wish.is_nudged && !(self.can_be_nudged() && backend.dialect().nudge(&mut request)) {
            return Err(CannotMove);
        }
        Ok(Outgoing { content: Content::Json(request), wish })
    }

    /// The model's name at `backend`, if that is another. Fails if the request can't go there.
    fn alias_at(&self, backend: &Backend) -> Result<Option<String>, CannotMove> {
        let name = self.translate(self.request.clone(), backend)?.get::<String>("model");
        Ok(name.filter(|name| *name != self.asked.model))
    }

    /// The format that the response to `sent` will have.
    pub fn format_of(&self, sent: &Outgoing) -> &'static dyn Format {
        if sent.wish.as_chat { &Chat } else { self.api.format() }
    }

    pub fn reader(self: &Arc<Self>, backend: &Backend, sent: &Outgoing) -> Box<dyn Reader> {
        self.format_of(sent).reader(self, backend, &sent.content)
    }

    pub fn uri_of(&self, sent: &Outgoing) -> Uri {
        if sent.wish.as_chat { Uri::from_static(chat::PATH) } else { self.uri.clone() }
    }

    /// Sends a request with the client's headers.
    pub async fn send(
        &self,
        backend: &Backend,
        outgoing: &Outgoing,
    ) -> Result<http::Response<Received>, SendError> {
        let (mut body, mut headers) = (outgoing.content.to_bytes(), self.headers.clone());
        let earlier = self.note_sending(backend);
        // The earlier request may still be running, and a server may refuse an id that is in use.
        if earlier > 0 {
            if let Some(mut request) = outgoing.content.json().cloned() {
                request.retain(|field| !dialect::REQUEST_ID_FIELDS.contains(&field));
                body = request.to_bytes();
            }
            if headers.remove(headers::REQUEST_ID).is_some()
                && let Ok(id) = format!("{}-{earlier}", self.id).try_into()
            {
                headers.insert(headers::REQUEST_ID, id);
            }
        }
        let mut request = Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri_of(outgoing);
        *request.headers_mut() = headers;
        backend.forward_whole(request).await
    }

    /// Returns how many requests `backend` has had before.
    fn note_sending(&self, backend: &Backend) -> usize {
        let mut sent_to = lock(&self.sent_to);
        let earlier = sent_to.iter().filter(|&&id| id == backend.id).count();
        if sent_to.is_empty() {
            let waited = self.arrived.elapsed().as_secs_f64();
            self.shared.metrics.of_process().request_delay.observe(waited);
        }
        sent_to.push(backend.id);
        earlier
    }
}
