//! How the servers' releases differ, from each one's source.

use super::Dialect::{Trtllm, Vllm};
use super::MockBackend;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    Vllm0_11,
    Vllm0_19,
    Vllm0_32,
    /// Without `--enable-prompt-token-ids`.
    Vllm0_36,
    Trtllm1_2_1,
    TrtllmNewest,
}

/// What a server does with the three penalties.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Penalties {
    Honoured,
    Ignored,
    Refused,
}

impl Release {
    pub const ALL: [Self; 6] = [
        Self::Vllm0_11,
        Self::Vllm0_19,
        Self::Vllm0_32,
        Self::Vllm0_36,
        Self::Trtllm1_2_1,
        Self::TrtllmNewest,
    ];

    pub fn backend(self) -> MockBackend {
        let is_trtllm = matches!(self, Self::Trtllm1_2_1 | Self::TrtllmNewest);
        MockBackend::new(if is_trtllm { Trtllm } else { Vllm }).with(|server| match self {
            Self::Vllm0_11 => {
                (server.ignores_ids, server.parser_is_blind) = (true, true);
                (server.writes_reasoning_as, server.reads_reasoning_as) =
                    ("reasoning_content", &[]);
                (server.missing_routes, server.crash_code) = (&["/v1/messages"], 400);
            }
            Self::Vllm0_19 => {
                (server.ignores_ids, server.reads_reasoning_as) = (true, &["reasoning"])
            }
            Self::Vllm0_32 => {}
            Self::Vllm0_36 => (server.ignores_ids, server.ends_with_incomplete) = (true, true),
            Self::Trtllm1_2_1 => {
                server.penalties = Penalties::Ignored;
                server.missing_routes = &["/_internal/tokenize"];
            }
            Self::TrtllmNewest => {
                (server.serves_only_chat, server.ends_with_incomplete) = (false, true)
            }
        })
    }
}
