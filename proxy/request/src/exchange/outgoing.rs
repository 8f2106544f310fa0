//! Writes and sends the requests that one exchange makes of its backends.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Uri};
use plumbline_fleet::backend::{Backend, Change};
use plumbline_net::client::{NewConnection, Received, Reply, SendError};
use plumbline_net::headers;
use plumbline_net::offload::offload;
use plumbline_protocol::api::Choice;
use plumbline_protocol::chat::{self, Chat};
use plumbline_protocol::dialect::{self, DialectTable, Support};
use plumbline_protocol::event::Reader;
use plumbline_protocol::format::Format;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::{Content, Resume};
use plumbline_protocol::responses::alias_reader::AliasReader;
use serde_json::json;

use super::{CannotMove, Exchange, force};
use crate::span::Span;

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
    /// The same without what Plumbline has added of its own accord, for if this is refused.
    pub unchanged: Option<Box<Outgoing>>,
    /// That includes ids.
    has_ids: bool,
}

impl Outgoing {
    fn new(content: Content, overrides: Overrides) -> Self {
        Self { content, overrides, unchanged: None, has_ids: false }
    }

    pub fn changes(&self) -> impl Iterator<Item = Change> + use<> {
        let is_streamed = self
            .unchanged
            .as_ref()
            .is_some_and(|it| it.overrides.as_stream != self.overrides.as_stream);
        [(self.has_ids, Change::Ids), (is_streamed, Change::Stream)]
            .into_iter()
            .filter_map(|(has, change)| has.then_some(change))
    }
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
        Outgoing::new(content, Overrides::default())
    }

    /// The request for `backend`, with the canonical ids if the plan calls for them.
    pub async fn outgoing(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        mut overrides: Overrides,
    ) -> Result<Outgoing, CannotMove> {
        let would_leak_stop =
            !self.request.info.stop.is_empty() && !backend.dialect().holds_back_stop_strings();
        overrides.as_stream &= !(would_leak_stop || backend.refuses(Change::Stream, &self.request));
        let mut outgoing = self.restate(backend, overrides).await?;
        if overrides.as_stream && !self.request.info.stream {
            let whole = self.restate(backend, Overrides { as_stream: false, ..overrides });
            outgoing.unchanged = Some(Box::new(whole.await?));
        }
        self.enforce(backend, &mut outgoing).await;
        Ok(outgoing)
    }

    /// Adds what the plan wants forced, in a way that can be taken back.
    pub async fn enforce(&self, backend: &Backend, outgoing: &mut Outgoing) {
        let Content::Json(request) = &mut outgoing.content else { return };
        let before = request.clone();
        outgoing.has_ids = force::enforce(self, backend, request).await;
        if outgoing.has_ids && outgoing.unchanged.is_none() {
            outgoing.unchanged =
                Some(Box::new(Outgoing::new(Content::Json(before), outgoing.overrides)));
        }
    }

    /// For a `change` that `backend` has refused, in a request that it then took as it came.
    pub(crate) fn note_refusal(&self, backend: &Backend, change: Change) {
        backend.note_refusal(change, &self.request);
        let what = match change {
            Change::Ids => "token ids",
            Change::Stream => "a stream",
        };
        tracing::warn!(
            request_id = self.id,
            trace_id = self.trace_id(),
            backend = backend.name(),
            "the backend refuses {what} in requests like this one, which now go to it as they come"
        );
    }

    /// The reply to the request for its first token alone, not streamed.
    pub async fn ask_one_token(
        self: &Arc<Self>,
        backend: &Arc<Backend>,
        as_chat: bool,
        timeout: Duration,
    ) -> Option<Reply> {
        if self.request.info.has_side_effects {
            return None;
        }
        let mut sent =
            self.outgoing(backend, Overrides { as_chat, ..Overrides::default() }).await.ok()?;
        let Content::Json(request) = &mut sent.content else { return None };
        if as_chat {
            request.ask_one_token()
        } else {
            self.api.ask_one_token(request)
        }
        // NaN logprobs would turn the answer into an error.
        request.retain(|field| {
            !field.contains("logprobs") && !dialect::REQUEST_ID_FIELDS.contains(&field)
        });
        let uri = self.uri_of(&sent);
        backend.call(self.credentials(), uri.path(), sent.content.json(), timeout).await.ok()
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
                self.adapt(&mut request, backend);
                if overrides.as_stream || (overrides.as_chat && self.request.info.stream) {
                    request.set("stream", true);
                    request.set("stream_options", json!({"include_usage": true}));
                }
                request
            }
            Some(Content::Json(original)) => {
                let mut request = narrowed(original.clone());
                self.drop_what_is_spent(&mut request);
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
                return Ok(Outgoing::new(Content::Raw(body.ok_or(CannotMove)?), overrides));
            }
        };
        let refuses_penalties = backend.profile().sampler.penalties == Support::Refused;
        if overrides.is_nudged
            && !(self.can_be_nudged()
                && (refuses_penalties || backend.dialect().nudge(&mut request)))
        {
            return Err(CannotMove);
        }
        Ok(Outgoing::new(Content::Json(request), overrides))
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
        match sent.overrides.as_chat {
            true => Box::new(self.chat_reader()),
            false => self.api.format().reader(&self.request.info, &sent.content),
        }
    }

    /// For the answer to its chat equivalent.
    pub fn chat_reader(&self) -> AliasReader {
        AliasReader::new(&self.request.info.aliases)
    }

    /// Takes out what can be used only once, if some backend has had the request.
    pub(super) fn drop_what_is_spent(&self, request: &mut RequestJson) {
        if !self.sent_to.lock().is_empty() {
            dialect::drop_remote_blocks(request);
        }
    }

    pub fn uri_of(&self, sent: &Outgoing) -> Uri {
        if sent.overrides.as_chat { Uri::from_static(chat::PATH) } else { self.uri.clone() }
    }

    /// Sends a request with the client's headers.
    pub(crate) async fn send(
        &self,
        backend: &Backend,
        outgoing: &Outgoing,
        span: &Span,
    ) -> Result<http::Response<Received>, SendError> {
        let (mut content, mut headers) = (outgoing.content.clone(), self.headers.clone());
        let earlier = self.note_sending(backend);
        span.pass_on(&mut headers);
        if backend.profile().dialect.is_some_and(DialectTable::takes_request_id)
            && let Ok(id) = self.id.as_str().try_into()
        {
            headers.entry(headers::REQUEST_ID).or_insert(id);
        }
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
