//! Fleets, canaries, and the operator's orders.

mod access;
mod bad_upgrade;
mod canary;
mod fleet;
mod memory;
mod rig;
mod with_a_model;
