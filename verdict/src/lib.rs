//! The scoring protocol, and the statistics that compare a backend with the reference.
//!
//! Nothing here does I/O: `proxy` and `shadow` both use these types and meet nowhere else.

mod first_token;
pub mod protocol;

pub use first_token::{Candidate, Divergence};
