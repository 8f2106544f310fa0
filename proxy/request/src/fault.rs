//! What can go wrong with a response.

use http::StatusCode;
use plumbline_guard::{Channel, Level, LoopKind};
use plumbline_net::body::ApiError;
use plumbline_net::client::Shortage;
use plumbline_protocol::defect::Defect;
use plumbline_protocol::event::Finish;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// No connection was made, so the server did no work.
    Unreachable,
    /// The response ended, or its connection broke, before the answer was complete.
    Cut,
    /// A 5xx, or an error in place of the rest of the answer.
    Error,
    /// It was silent for longer than the operator allows.
    Stall,
    /// It is silent, and its backend is down. It may yet go on, since a busy server can look down.
    Frozen,
    /// The server blames the request, or sent something else that isn't an answer.
    Refused,
    /// The server finished a choice by giving up on it.
    Aborted,
    /// The server has no room for the request just now, which is no failure of its.
    Busy,
    /// The server's own loop detector finished a choice.
    EndedAsLoop,
    Loop(LoopAlarm),
    /// The answer came, and is of no use as it is.
    Broken(Defect),
    /// The proxy is stopping, and can wait no longer.
    Shutdown,
    /// The proxy has waited in vain for what a connection needs.
    Exhausted(Shortage),
}

/// The guard's alarm on one choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoopAlarm {
    pub choice: usize,
    pub level: Level,
    pub kind: LoopKind,
    pub channel: Channel,
    /// Where the repetition began, in code points of the channel.
    pub onset: usize,
    pub period: Option<usize>,
    /// It repeats words or signs verbatim, or tokens without text.
    pub is_senseless: bool,
    /// Numbers the choice's stretches of repetition.
    pub stretch: usize,
    /// The highest level that has been reported of this stretch.
    pub reported: Option<Level>,
    /// How the choice ended, if it has.
    pub finish: Option<Finish>,
}

impl LoopAlarm {
    /// For a fault that only the wire shows, and so is senseless.
    pub const fn on_the_wire(choice: usize, level: Level, kind: LoopKind) -> Self {
        Self {
            choice,
            level,
            kind,
            channel: Channel::Content,
            onset: 0,
            period: None,
            is_senseless: true,
            stretch: 0,
            reported: None,
            finish: None,
        }
    }

    /// Whether the answer would not have finished. One that did is never proven.
    pub fn is_proven(self) -> bool {
        self.level == Level::Proven && self.finish != Some(Finish::Stop)
    }

    /// Whether another backend's answer is better, even if this one were to finish.
    pub fn is_replaceable(self) -> bool {
        self.is_senseless && self.level >= Level::Certain
    }
}

/// Why an answer leaves a backend, as clients and metrics are told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Down,
    Cut,
    Error,
    Stall,
    Loop,
    Broken,
}

impl Fault {
    pub fn cause(self) -> Cause {
        match self {
            Self::Unreachable | Self::Frozen => Cause::Down,
            Self::Cut | Self::Shutdown | Self::Exhausted(_) => Cause::Cut,
            Self::Error | Self::Refused | Self::Aborted | Self::Busy => Cause::Error,
            Self::Stall => Cause::Stall,
            Self::Loop(_) | Self::EndedAsLoop => Cause::Loop,
            Self::Broken(_) => Cause::Broken,
        }
    }

    /// Whether nothing more can come of the response.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Unreachable | Self::Cut | Self::Error | Self::Stall | Self::Busy)
            || self.is_ours()
    }

    /// Whether it is the proxy's own, so that no backend is to blame and no other would do better.
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Shutdown | Self::Exhausted(_))
    }

    /// What the client is told when no rescue worked.
    pub fn to_api_error(self) -> ApiError {
        if let Self::Exhausted(shortage) = self {
            return shortage.to_api_error();
        }
        let (status, code, what) = match self.cause() {
            _ if self == Self::Shutdown => {
                let message = "the proxy stopped before the answer was finished (shutdown.timeout)";
                return ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", message);
            }
            Cause::Down => (StatusCode::BAD_GATEWAY, "backend_down", "the backend is down"),
            Cause::Cut => (StatusCode::BAD_GATEWAY, "backend_cut", "the backend broke off"),
            Cause::Error | Cause::Broken => {
                (StatusCode::BAD_GATEWAY, "backend_error", "the backend failed")
            }
            Cause::Stall => (StatusCode::GATEWAY_TIMEOUT, "backend_stalled", "the backend stalled"),
            Cause::Loop => (StatusCode::BAD_GATEWAY, "loop", "the answer loops"),
        };
        ApiError::new(status, code, format!("{what}, and no backend could finish the answer"))
    }
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Down => "down",
            Self::Cut => "cut",
            Self::Error => "error",
            Self::Stall => "stall",
            Self::Loop => "loop",
            Self::Broken => "broken",
        }
    }
}
