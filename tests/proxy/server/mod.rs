//! The process as a whole: its start, admin routes, reloads, log and shutdown.

mod admin_access;
mod drained;
mod logs;
mod released;
mod reload;
mod secrets;
mod shutdown;
mod soak;
mod startup;
