//! Gets a request answered: by its first backend if all goes well, else by another.
//!
//! ```text
//! source (upstream + guard) ── fault ──▶ decide ──▶ attempt ──▶ the next source
//!    └── events ──▶ sink: stream | buffer | tap
//! ```
//!
//! `open` finds the backend that accepts a request. A `source` reads its response, `decide` says
//! what a fault leads to, and `attempt` is the one loop over other backends. The sinks differ only in
//! when bytes leave: a `stream` holds what repeats, a `buffer` holds everything, and a `tap` nothing.
//! A `continuation` has another backend go on from the very text that there is. `speech` is a buffer up to its first bytes.

#![expect(missing_docs, reason = "only the proxy's own crates use it")]

mod attempt;
mod buffer;
mod continuation;
mod control_tokens;
mod decide;
mod defect_monitor;
mod delivered;
mod leg;
mod log;
mod loop_monitor;
mod onset;
mod open;
pub mod passthrough;
mod per_choice;
mod relay;
mod retry_budget;
mod seam;
mod source;
mod speech;
pub mod stored;
mod stream;
mod tap;
mod usage;

pub use relay::Relay;
