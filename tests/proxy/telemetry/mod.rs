//! Metrics, logs and trace context. tests/operate puts a real Prometheus before them.

mod logs;
mod metrics;
mod rig;
mod timing;
mod traces;
