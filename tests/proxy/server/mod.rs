//! The process as a whole: its start, admin routes, reloads, log and shutdown.

mod admin_access;
mod confinement;
mod drained;
mod logs;
mod pool;
mod released;
mod reload;
mod rules;
mod secrets;
mod shutdown;
mod soak;
mod startup;
