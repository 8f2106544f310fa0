//! One guarded request, from its plan to its last byte.

mod outgoing;
mod trace;

use std::sync::{Arc, Mutex};

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, EXPECT, HOST};
use http::request::Parts;
use http::{HeaderMap, Uri};
use plumbline_config::{Plan, Role};
use tokio::time::Instant;

pub use outgoing::{Outgoing, Wish};

use crate::api::{Api, Asked, Content, Understood};
use crate::backend::{Backend, Profile, Sender};
use crate::canonical::{self, Canonical};
use crate::chat::ChatRequest;
use crate::dialect::Ways;
use crate::rollout::Ticket;
use crate::shared::Shared;
use crate::{dialect, headers};

/// A longer `x-request-id` is not taken into the logs.
const MAX_ID_BYTES: usize = 128;

pub struct Exchange {
    pub shared: Arc<Shared>,
    /// The client's `x-request-id`, or one made up for the logs.
    pub id: String,
    /// When the whole request had been read.
    pub arrived: Instant,
    pub api: &'static dyn Api,
    /// The request in the chat API's words.
    pub request: ChatRequest,
    /// What the client sent, where that is not `request` itself.
    pub original: Option<Content>,
    pub asked: Asked,
    pub plan: Plan,
    pub ticket: Ticket,
    /// What the guard may find repeated in the answer.
    pub prompt_text: plumbline_guard::Prompt,
    /// Set by the canonicalize stage, if this request can be rendered.
    pub canonical: Option<Canonical>,
    uri: Uri,
    headers: HeaderMap,
    /// The backend of each request that has been sent.
    sent_to: Mutex<Vec<usize>>,
}

/// A request would lose its meaning on some backend.
pub struct CannotMove;

impl Exchange {
    pub fn new(
        shared: Arc<Shared>,
        arrived: Instant,
        head: Parts,
        api: &'static dyn Api,
        Understood { asked, text, request, original }: Understood,
        plan: Plan,
    ) -> Self {
        let Parts { uri, mut headers, .. } = head;
        headers::remove_hop_by_hop(&mut headers);
        // The body may be edited, and the guard can't read a compressed answer.
        for name in [HOST, CONTENT_LENGTH, EXPECT, ACCEPT_ENCODING] {
            headers.remove(name);
        }
        let given = headers.get(headers::REQUEST_ID).and_then(|id| id.to_str().ok());
        let id = (given.filter(|id| id.len() <= MAX_ID_BYTES))
            .map_or_else(|| format!("{:016x}", fastrand::u64(..)), str::to_owned);
        let prompt_text = plumbline_guard::Prompt::new(text);
        Self {
            ticket: match asked.pinned_to {
                Some(_) => Ticket::default(),
                None => Ticket::draw(&shared, &plan),
            },
            shared,
            id,
            arrived,
            api,
            request,
            original,
            asked,
            plan,
            prompt_text,
            canonical: None,
            uri,
            headers,
            sent_to: Mutex::default(),
        }
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// For requests that help to answer this one, and so carry the client's credentials.
    pub fn sender(&self) -> Sender<'_> {
        Sender::Client(&self.headers)
    }

    /// `request`, which is the client's or derived from it, in the words of `backend`.
    pub fn translate(
        &self,
        mut request: ChatRequest,
        backend: &Backend,
    ) -> Result<ChatRequest, CannotMove> {
        let home = self.shared.fleet.home();
        let (ours, theirs) = (home.profile(), backend.profile());
        let cannot_move = |field: &str| {
            tracing::debug!(
                request_id = self.id,
                trace_id = self.trace_id(),
                backend = backend.name(),
                field,
                "cannot move"
            );
            CannotMove
        };
        let name = &self.asked.model;
        let is_listed_adapter = ours.adapters.contains(name);
        let is_adapter = is_listed_adapter
            || (home.dialect().may_name_adapter(name)
                && home.config.model.is_none()
                && !ours.base_names.is_empty()
                && !self.shared.is_our_model(name));
        // A server that doesn't know an adapter's name may answer with the bare model.
        let judges_name = theirs.adapters.contains(name)
            || theirs.base_names.contains(name)
            || (!is_listed_adapter && (backend.dialect().checks_names() || backend.id == home.id));
        if is_adapter && !judges_name {
            return Err(cannot_move("model"));
        }
        let reading = |profile: &Profile| profile.dialect.map(Ways::last_assistant);
        if self.has_unmarked_assistant()
            && reading(&ours).zip(reading(&theirs)).is_some_and(|(ours, theirs)| ours != theirs)
        {
            return Err(cannot_move("messages"));
        }
        let is_peer = self.shared.fleet.role_of(backend) == Role::Serve && ours.dialect.is_none();
        if ours.dialect != theirs.dialect && !is_peer {
            dialect::translate(&mut request, backend.dialect()).map_err(cannot_move)?;
        } else if self.original.is_some() {
            // A twin is in no server's dialect. What binds it was meant for this one.
            let _ = dialect::translate(&mut request, backend.dialect());
        }
        if let Some(alias) = backend.config.model.as_ref().filter(|&alias| alias != name)
            && self.may_use_alias(is_adapter)
        {
            request.set("model", alias);
        }
        Ok(request)
    }

    /// Whether it ends in the assistant's message without saying that this is to be continued.
    /// Servers disagree on what that means.
    pub fn has_unmarked_assistant(&self) -> bool {
        self.asked.ends_with_assistant && !self.request.uses("continue_final_message")
    }

    /// An alias names the guarded model. A request for another model keeps its name, and its 404.
    fn may_use_alias(&self, is_adapter: bool) -> bool {
        let shared = &self.shared;
        let home = shared.fleet.home();
        let name_is_unknown = shared.config.model.is_none()
            && (home.config.model.is_some() || home.profile().base_names.is_empty());
        shared.config.mode == plumbline_config::Mode::Guard
            && !is_adapter
            && (name_is_unknown
                || self.asked.model.is_empty()
                || shared.is_our_model(&self.asked.model))
    }

    /// The request in chat's words as `backend` should get it: translated, and with the canonical
    /// ids if the plan calls for them.
    pub async fn request_for(&self, backend: &Backend) -> Result<ChatRequest, CannotMove> {
        let mut request = self.translate(self.request.clone(), backend)?;
        canonical::enforce(self, backend, &mut request).await;
        Ok(request)
    }

    /// About how many bytes of the request it holds.
    pub fn size(&self) -> usize {
        self.request.size() + self.original.as_ref().map_or(0, Content::size)
    }
}
