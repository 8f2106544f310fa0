//! The shadow's verdicts, admission and `check`, with `plumbline reference` as the backends.

mod admission;
mod check;
mod field_failures;
mod live;
pub mod rig;
