//! Finds out whether backends answer rightly, and acts on it. No request ever waits for it.
//!
//! ```text
//! finished answer ─▶ prompts: compared with the canonical one
//!                 └▶ sampling ─▶ scoring, by the reference ─▶ evidence ─▶ ejection, rollout
//! ```
//!
//! It learns of answers through an [`auditor::Auditor`], and knows nothing of how they are relayed.

#![expect(missing_docs, reason = "only the proxy's own crates use it")]

pub mod auditor;
pub mod baseline;
pub mod check;
pub mod context;
mod curl;
mod defect_rates;
pub mod ejection;
pub mod evidence;
mod exam;
mod failed_requests;
pub mod history;
pub mod incidents;
mod live_answer;
pub mod noise;
pub mod prompts;
mod queue;
mod recheck;
pub mod reference;
pub mod replay;
pub mod rollout;
mod sampling;
mod scoring;
