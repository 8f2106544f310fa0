//! What `/metrics` shows. tests/operate puts a real Prometheus before it.

mod delays;
mod series;
