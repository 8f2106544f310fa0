//! `rollout.json` in the state folder: how far the latest canary got.

use std::time::SystemTime;

use plumbline_fleet::backend::Identity;
use plumbline_fleet::phase::Phase;
use plumbline_fleet::state_file::Contents;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    pub canary: Identity,
    pub state: Phase,
    /// Counted from 1.
    pub step: usize,
    /// Why it was promoted or rolled back.
    pub reason: Option<String>,
    /// When the state or the step last changed.
    pub since: String,
}

impl Contents for Progress {
    const FILE_NAME: &str = "rollout.json";
    const FORMAT_VERSION: u64 = 1;
    const SUBJECT: &str = "the rollout";
}

impl Progress {
    pub fn new(canary: Identity) -> Self {
        Self { canary, state: Phase::Running, step: 1, reason: None, since: now() }
    }
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}
