//! Exams, the shadow's verdicts, rollouts and `check`.

mod admission;
mod bad_upgrade_audio;
mod broken;
mod check;
mod field_failures;
mod rollout;
mod shadow;
mod unsupported;
