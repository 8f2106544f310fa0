//! Plumbline's configuration: the file's schema, its validation, and the rules that adjust it
//! per request.
//!
//! [`Config::load`] reads a file, flags may then change it, and [`Config::validate`] checks what
//! no single value can show. [`Config::plan`] gives the settings for one request.

mod backend;
mod file;
mod limits;
mod rollout;
mod rules;
mod schema;
mod tls;
mod values;

pub use backend::{Backend, BackendPrecision, Dialect, Role, Sampling};
pub use file::Error;
pub use limits::{Limits, Shutdown};
pub use rollout::Rollout;
pub use rules::{Plan, RequestFacts};
pub use schema::{
    Admission, Canonicalize, CanonicalizeMode, Config, Device, Guard, Incidents, Mode, Model,
    OnLoop, Precision, Shadow,
};
pub use tls::{ClientTls, ServerTls};
pub use values::{BaseUrl, Fraction, ListenAddress, Secret};
