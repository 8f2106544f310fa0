//! Plumbline's configuration: the file's schema, its validation, and the rules that adjust it
//! per request.
//!
//! [`Config::load`] reads a file, flags may then change it, and [`Config::validate`] checks what
//! no single value can show. [`Config::plan`] gives the settings for one request, and
//! [`Config::plan_unread`] for one whose body can't be read.

mod backend;
mod checks;
mod client_key;
mod condition;
mod file;
mod limits;
mod plan;
mod read;
mod rollout;
mod rules;
mod schema;
mod shape;
mod suggest;
mod tls;
mod validate;
mod values;

pub use backend::{Backend, BackendPrecision, Dialect, Role, Sampling};
pub use checks::{Checks, OnBroken};
pub use client_key::ClientKey;
pub use condition::RequestFacts;
pub use file::Error;
pub use limits::{Limits, Shutdown};
pub use plan::Plan;
pub use rollout::{Margins, Rollout};
pub use schema::{
    Admission, Canonicalize, CanonicalizeMode, Config, Device, Guard, Incidents, Mode, Model,
    OnLoop, Precision, Shadow,
};
pub use tls::{ClientTls, ServerTls};
pub use values::{BaseUrl, Fraction, ListenAddress, Secret};
