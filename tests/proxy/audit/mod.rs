//! Exams, the shadow's verdicts, rollouts, incidents, `check` and `replay`.

mod admission;
mod agent_text;
mod bad_upgrade_audio;
mod baseline;
mod broken;
mod check;
mod field_failures;
mod incidents;
mod pages;
mod replay;
mod rollout;
mod shadow;
mod unsupported;
mod verdicts;
