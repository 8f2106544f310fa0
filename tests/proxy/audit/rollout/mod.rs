//! Canaries, and the evidence that promotes them or rolls them back.

mod bad_upgrade;
mod canary;
mod latency;
mod promotion;
mod replicas;
mod saved_state;
mod with_a_model;
