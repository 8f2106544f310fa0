//! Writes and sends the requests that one exchange makes of its backends.

use std::sync::Arc;

use http::{Method, Request, Uri};
use plumbline_fleet::backend::Backend;
use plumbline_net::client::{NewConnection, Received, SendError};
use plumbline_net::headers;
use plumbline_net::offload::offload;
use plumbline_protocol::api::Choice;
use plumbline_protocol::chat::{self, Chat};
use plumbline_protocol::dialect::{self, DialectTable};
use plumbline_protocol::event::Reader;
use plumbline_protocol::format::Format;
use plumbline_protocol::request::{Content, Resume};
use serde_json::json;

use super::{CannotMove, Exchange, force};

/// How a request is to differ from the client's.
#[derive(Clone, Copy, Default)]
pub struct Overrides {
    /// A stream that ends with its usage.
    pub as_stream: bool,
    /// On the chat route, if it is of another API and has an equivalent there.
    pub as_chat: bool,
    /// With a repetition penalty.
    pub is_nudged: bool,
    /// For this choice of a stream alone.
    pub choice: Option<Choice>,
}

/// A request for one backend.
pub struct Outgoing {
    pub content: Content,
    /// `as_chat` is set only if the chat equivalent takes the place of the client's request.
    pub overrides: Overrides,
}

impl Exchange {
    /// Whether it is of another API, and a chat request would mean the same.
    pub fn has_chat_equivalent(&self) -> bool {
        self.request.original.is_some() && self.request.info.resume == Resume::AsChat
    }

    pub fn can_be_nudged(&self) -> bool {
        self.has_chat_equivalent() || self.api.takes_penalties()
    }

    pub fn as_it_came(&self) -> Outgoing {
        let content = self
            .request
            .original
            .clone()
            .unwrap_or_else(|| Content::Json(self.request.chat.clone()));
        Outgoing { content, overrides: Overrides::default() }
    }

    /// The request for `backend`, with the canonical ids if the plan calls for them.
    pub async fn outgoing(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        overrides: Overrides,
    ) -> Result<Outgoing, CannotMove> {
        let mut outgoing = self.restate(backend, overrides).await?;
        if let Content::Json(request) = &mut outgoing.content {
            force::enforce(self, backend, request).await;
        }
        Ok(outgoing)
    }

    /// The request in the words of `backend`.
    pub async fn restate(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        overrides: Overrides,
    ) -> Result<Outgoing, CannotMove> {
        let (exchange, backend) = (Arc::clone(self), Arc::clone(backend));
        offload(self.request.size(), move || exchange.write_for(&backend, overrides)).await
    }

    fn write_for(
        &self,
        backend: &Backend,
        mut overrides: Overrides,
    ) -> Result<Outgoing, CannotMove> {
        overrides.as_chat =
            self.has_chat_equivalent() && (overrides.as_chat || overrides.is_nudged);
        let narrowed = |mut request| {
            if let Some(choice) = overrides.choice.filter(|_| !overrides.as_chat) {
                self.api.narrow(
                    self.generation.fleet.written_for().dialect(),
                    &mut request,
                    choice,
                );
            }
            request
        };
        let mut request = match self.request.original.as_ref().filter(|_| !overrides.as_chat) {
            None => {
                let mut request = self.translate(narrowed(self.request.chat.clone()), backend)?;
                if overrides.as_stream || (overrides.as_chat && self.request.info.stream) {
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
                if overrides.as_stream {
                    request.set("stream", true);
                }
                request
            }
            Some(Content::Raw(_)) if overrides.is_nudged => return Err(CannotMove),
            Some(Content::Raw(body)) => {
                let body = match self.alias_at(backend)? {
                    Some(alias) => self.api.with_model(&self.headers, body, &alias),
                    None => Some(body.clone()),
                };
                return Ok(Outgoing { content: Content::Raw(body.ok_or(CannotMove)?), overrides });
            }
        };
        if overrides.is_nudged && !(self.can_be_nudged() && backend.dialect().nudge(&mut request)) {
            return Err(CannotMove);
        }
        Ok(Outgoing { content: Content::Json(request), overrides })
    }

    /// The model's name at `backend`, if that is another. Fails if the request can't go there.
    fn alias_at(&self, backend: &Backend) -> Result<Option<String>, CannotMove> {
        let name = self.translate(self.request.chat.clone(), backend)?.get::<String>("model");
        Ok(name.filter(|name| *name != self.request.info.model))
    }

    /// The format of the response to a request that was sent with `overrides`.
    pub fn format_of(&self, overrides: Overrides) -> &'static dyn Format {
        if overrides.as_chat { &Chat } else { self.api.format() }
    }

    pub fn reader(&self, sent: &Outgoing) -> Box<dyn Reader> {
        self.format_of(sent.overrides).reader(&self.request.info, &sent.content)
    }

    pub fn uri_of(&self, sent: &Outgoing) -> Uri {
        if sent.overrides.as_chat { Uri::from_static(chat::PATH) } else { self.uri.clone() }
    }

    /// Sends a request with the client's headers.
    pub(crate) async fn send(
        &self,
        backend: &Backend,
        outgoing: &Outgoing,
    ) -> Result<http::Response<Received>, SendError> {
        let (mut content, mut headers) = (outgoing.content.clone(), self.headers.clone());
        let earlier = self.note_sending(backend);
        // The earlier request may still be running, and a server may refuse an id that is in use.
        if earlier > 0 {
            if let Content::Json(request) = &mut content {
                request.retain(|field| !dialect::REQUEST_ID_FIELDS.contains(&field));
            }
            if headers.remove(headers::REQUEST_ID).is_some()
                && let Ok(id) = format!("{}-{earlier}", self.id).try_into()
            {
                headers.insert(headers::REQUEST_ID, id);
            }
        }
        let mut request = Request::new(offload(content.size(), move || content.to_bytes()).await);
        // One that an old connection fails is sent again on a new one, which these must never be.
        if self.request.info.has_side_effects {
            request.extensions_mut().insert(NewConnection);
        }
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri_of(outgoing);
        *request.headers_mut() = headers;
        backend.forward_whole(request).await
    }

    /// Returns how many requests `backend` has had before.
    fn note_sending(&self, backend: &Backend) -> usize {
        let mut sent_to = self.sent_to.lock();
        let earlier = sent_to.iter().filter(|&&id| id == backend.id).count();
        if sent_to.is_empty() {
            let waited = self.arrived.elapsed().as_secs_f64();
            self.metrics().of_process().request_delay.observe(waited);
        }
        sent_to.push(backend.id);
        earlier
    }
}
