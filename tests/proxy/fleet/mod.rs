//! Backends: their health, which one is chosen, and the operator's orders.

mod health;
mod orders;
mod releases;
mod saved_orders;
mod selection;
