//! The settings for one request, once the rules have been applied.

use std::sync::Arc;

use http::HeaderMap;
use serde::{Serialize, Serializer};

use crate::{Backend, CanonicalizeMode, Config, Guard, Mode, OnLoop, values};

/// The settings for one request. It serializes with the file's keys.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// The rules that it meets, by their places in the file, counted from 0.
    pub rules: Vec<usize>,
    /// The name of its client's key.
    pub client: Option<Arc<str>>,
    /// How much may be done to it.
    pub mode: Mode,
    /// Loop detection and rescue.
    pub guard: Guard,
    /// What `guard.on_loop` would be if the mode were `guard`.
    pub on_loop_in_guard: OnLoop,
    /// When the canonical ids are sent.
    pub canonicalize: CanonicalizeMode,
    /// Whether log lines may quote its prompt or its answer.
    pub log_text: bool,
    /// Whether an incident may hold it and its answers.
    pub keep_requests: bool,
    /// The chance that the shadow checks it.
    pub sample: f64,
    /// How many of its answer's tokens are scored.
    pub max_answer_tokens: usize,
    pub(crate) backends: Option<Arc<[String]>>,
}

impl Plan {
    /// Before any rule.
    pub(crate) fn new(config: &Config, headers: Option<&HeaderMap>) -> Self {
        Self {
            rules: Vec::new(),
            client: config.client_name(headers).cloned(),
            mode: config.mode,
            guard: config.guard,
            on_loop_in_guard: config.guard.on_loop,
            canonicalize: config.canonicalize.mode,
            log_text: config.canonicalize.log_text,
            keep_requests: config.incidents.keep_requests,
            sample: config.shadow.sample.get(),
            max_answer_tokens: config.shadow.max_answer_tokens,
            backends: None,
        }
    }

    /// Whether the request may be sent to the backend of this name.
    pub fn allows(&self, backend: &str) -> bool {
        self.backends.as_ref().is_none_or(|names| names.iter().any(|name| name == backend))
    }

    /// Of the backends that it allows, leaves those that `keep` accepts.
    pub fn confine(&mut self, config: &Config, keep: impl Fn(&Backend) -> bool) {
        let left = config.backends.iter().filter(|it| self.allows(it.name()) && keep(it));
        self.backends = Some(left.map(|backend| backend.name().to_owned()).collect());
    }

    /// Turns off whatever would alter, hold or end an answer.
    pub fn only_observe(&mut self) {
        self.mode = Mode::Observe;
        if self.guard.on_loop != OnLoop::Off {
            self.guard.on_loop = OnLoop::Observe;
        }
        (self.guard.first_token_timeout, self.guard.stall_timeout) = (None, None);
        if self.canonicalize != CanonicalizeMode::Off {
            self.canonicalize = CanonicalizeMode::Verify;
        }
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let guard = &self.guard;
        let settings = serde_json::json!({
            "backends": self.backends.as_deref(),
            "mode": self.mode,
            "guard": {
                "on_loop": guard.on_loop,
                "max_hold": guard.max_hold.map(values::time_text),
                "nudge": guard.nudge,
                "max_call_hold": values::time_text(guard.max_call_hold),
                "checks": guard.checks,
                "stream_upstream": guard.stream_upstream,
                "first_token_timeout": guard.first_token_timeout.map(values::time_text),
                "stall_timeout": guard.stall_timeout.map(values::time_text),
            },
            "canonicalize": { "mode": self.canonicalize, "log_text": self.log_text },
            "shadow": { "sample": self.sample, "max_answer_tokens": self.max_answer_tokens },
            "incidents": { "keep_requests": self.keep_requests },
        });
        settings.serialize(output)
    }
}
