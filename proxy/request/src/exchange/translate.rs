//! Puts a request into the words of another server than it was written for.

use plumbline_config::{Mode, Role};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::profile::Profile;
use plumbline_protocol::dialect::{self, DialectTable};
use plumbline_protocol::json::RequestJson;

use super::{Exchange, force};

/// A request would lose its meaning on some backend, or must not be sent again.
pub struct CannotMove;

impl Exchange {
    /// `request`, which is the client's or derived from it, in the words of `backend`.
    pub fn translate(
        &self,
        mut request: RequestJson,
        backend: &Backend,
    ) -> Result<RequestJson, CannotMove> {
        let first = self.generation.fleet.written_for();
        let (ours, theirs) = (first.profile(), backend.profile());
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
        self.drop_what_is_spent(&mut request);
        if backend.id != first.id && request.uses("cache_salt") && theirs.may_drop_salt() {
            return Err(cannot_move("cache_salt"));
        }
        let name = &self.request.info.model;
        let is_adapter = self.names_adapter();
        if is_adapter && !self.keeps_adapter(backend) {
            return Err(cannot_move("model"));
        }
        let meaning = |profile: &Profile| profile.dialect.map(DialectTable::last_assistant);
        if self.has_unmarked_assistant()
            && meaning(&ours).zip(meaning(&theirs)).is_some_and(|(ours, theirs)| ours != theirs)
        {
            return Err(cannot_move("messages"));
        }
        // Until the first server has been seen, one that serves beside it is taken to be its like.
        let is_presumed_alike =
            ours.dialect.is_none() && self.generation.fleet.role_of(backend) == Role::Serve;
        let is_promoted = backend.config.role == Role::Canary;
        if ours.dialect != theirs.dialect && !is_presumed_alike {
            dialect::translate(&mut request, backend.dialect()).map_err(cannot_move)?;
        } else if self.request.original.is_some() || (is_presumed_alike && is_promoted) {
            // It may be in another dialect, but what binds it was meant for this server.
            let _ = dialect::translate(&mut request, backend.dialect());
        }
        if let Some(alias) = backend.config.model.as_ref().filter(|&alias| alias != name)
            && !is_adapter
            && self.plan.mode == Mode::Guard
            && self.generation.may_use_alias(name)
        {
            request.set("model", alias);
        }
        Ok(request)
    }

    /// What [`Exchange::translate`] leaves out, since it takes rewriting the messages.
    pub(super) fn adapt(&self, request: &mut RequestJson, backend: &Backend) {
        let (info, first) = (&self.request.info, self.generation.fleet.written_for());
        let (ours, theirs) = (first.profile(), backend.profile());
        let is_equivalent = self.request.original.is_some();
        if is_equivalent && info.has_inline_system && !theirs.takes_inline_system {
            dialect::hoist_system(request, "");
        }
        if self.api.refers_to_stored_responses() {
            request.retain(|field| !first.dialect().ignores_on_responses().contains(&field));
        }
        let is_presumed_alike = ours.dialect.is_none() && backend.config.role == Role::Serve;
        if is_equivalent || (ours.dialect != theirs.dialect && !is_presumed_alike) {
            dialect::adapt(request, info, backend.dialect());
        }
    }

    /// Whether it ends in the assistant's message without saying that this is to be continued.
    /// Servers disagree on what that means.
    pub fn has_unmarked_assistant(&self) -> bool {
        self.request.info.ends_with_assistant && !self.request.chat.uses("continue_final_message")
    }

    /// The servers whose names for models a client may use. They are one, until a promotion.
    fn naming_servers(&self) -> impl Iterator<Item = &Backend> {
        let fleet = &self.generation.fleet;
        let (first, primary) = (&**fleet.written_for(), &**fleet.primary());
        std::iter::once(first).chain((primary.id != first.id).then_some(primary))
    }

    fn names_adapter(&self) -> bool {
        self.names_listed_adapter()
            || self.naming_servers().any(|server| self.may_name_unlisted_adapter(server))
    }

    fn names_listed_adapter(&self) -> bool {
        let name = &self.request.info.model;
        self.naming_servers().any(|server| server.profile().adapters.contains(name))
    }

    /// An adapter can be loaded at any time.
    fn may_name_unlisted_adapter(&self, server: &Backend) -> bool {
        let name = &self.request.info.model;
        server.dialect().may_name_adapter(name)
            && server.config.model.is_none()
            && !server.profile().base_names.is_empty()
            && !self.generation.is_our_model(name)
    }

    /// Whether `backend` uses the adapter or refuses its name. Others answer with the bare model.
    fn keeps_adapter(&self, backend: &Backend) -> bool {
        let (name, theirs) = (&self.request.info.model, backend.profile());
        let may_have_it = || {
            self.naming_servers()
                .any(|server| server.id == backend.id && self.may_name_unlisted_adapter(server))
        };
        theirs.adapters.contains(name)
            || theirs.base_names.contains(name)
            || (!self.names_listed_adapter() && (backend.dialect().checks_names() || may_have_it()))
    }

    /// The request in chat's words, for a check to send to `backend` again: translated, and with the
    /// canonical ids if the plan calls for them.
    pub async fn request_for(&self, backend: &Backend) -> Result<RequestJson, CannotMove> {
        if self.request.info.has_side_effects {
            return Err(CannotMove);
        }
        let mut request = self.translate(self.request.chat.clone(), backend)?;
        dialect::drop_remote_blocks(&mut request);
        self.adapt(&mut request, backend);
        force::enforce(self, backend, &mut request).await;
        Ok(request)
    }
}
