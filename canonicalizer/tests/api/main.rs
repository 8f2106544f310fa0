//! The crate through its public API, on tiny models written by the tests.

#![allow(clippy::unwrap_used, reason = "helpers of tests may panic too")]

mod corpus;
mod formats;
mod images;
mod limits;
mod loading;
mod model;
mod profiles;
mod reshaping;
mod templates;
mod tokens;
