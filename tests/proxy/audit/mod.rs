//! Exams, the shadow's verdicts, rollouts and `check`.

mod admission;
mod agent_text;
mod bad_upgrade_audio;
mod baseline;
mod broken;
mod check;
mod field_failures;
mod rollout;
mod shadow;
mod unsupported;
mod verdicts;
