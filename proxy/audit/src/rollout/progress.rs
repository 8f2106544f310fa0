//! `rollout.json` in the state folder: how far the latest canary got, on any replica.

use std::time::SystemTime;

use plumbline_fleet::backend::Identity;
use plumbline_fleet::phase::Phase;
use plumbline_fleet::state_file::{Contents, Snapshot};
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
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

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    #[serde(flatten)]
    latest: Progress,
    /// The canaries of replicas that still have an earlier configuration.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    others: Vec<Progress>,
}

impl Contents for Saved {
    const FILE_NAME: &str = "rollout.json";
    const FORMAT_VERSION: u64 = 1;
    const SUBJECT: &str = "the rollout";
}

impl Saved {
    pub fn of(&self, canary: &Identity) -> Option<&Progress> {
        self.others.iter().chain([&self.latest]).find(|it| it.canary == *canary)
    }
}

/// One replica's view.
pub struct View {
    pub own: Progress,
    /// What it last knew the file to say of its canary. `None` if that is new.
    pub seen: Option<Progress>,
}

impl View {
    /// A decision stands unless it is reversed by someone who knew of it. Otherwise a rollback wins.
    pub fn prevailing<'a>(&'a self, theirs: &'a Progress) -> &'a Progress {
        let Self { own, seen } = self;
        let is_own = match (own.state, theirs.state) {
            (Phase::Running, Phase::Running) => own.step > theirs.step,
            (Phase::Running, _) => false,
            (_, Phase::Running) => true,
            _ if seen.as_ref() == Some(own) => false,
            _ if seen.as_ref() == Some(theirs) => true,
            (own, theirs) => (own, theirs) == (Phase::RolledBack, Phase::Promoted),
        };
        if is_own { own } else { theirs }
    }
}

impl Snapshot for View {
    type Contents = Saved;

    fn merge(&self, file: Option<Saved>) -> Option<Saved> {
        let alone = || Saved { latest: self.own.clone(), others: Vec::new() };
        let mut saved = file.unwrap_or_else(alone);
        let is_own = |it: &&mut Progress| it.canary == self.own.canary;
        let entry = saved.others.iter_mut().chain([&mut saved.latest]).find(is_own);
        match entry {
            Some(entry) => *entry = self.prevailing(entry).clone(),
            // Replicas that still run another canary put theirs back.
            None if self.seen.is_none() => saved = alone(),
            None => saved.others.push(self.own.clone()),
        }
        Some(saved)
    }
}

impl Progress {
    pub fn new(canary: Identity) -> Self {
        Self { canary, state: Phase::Running, step: 1, reason: None, since: now() }
    }
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

#[cfg(test)]
mod tests {
    use super::Phase::{Promoted, RolledBack, Running};
    use super::*;

    #[test]
    fn a_rollback_wins_unless_it_was_known_to_whoever_promotes() {
        let canary = serde_json::from_str(r#"{"name": "new", "url": "u"}"#).unwrap();
        let begun = Progress::new(canary);
        let at = |state| Progress { state, ..begun.clone() };
        #[rustfmt::skip]
        let table = [
            // own      seen        the file's
            (Promoted,   Running,    RolledBack, RolledBack),
            (RolledBack, Running,    Promoted,   RolledBack),
            (Running,    Running,    Promoted,   Promoted),
            (Promoted,   Promoted,   RolledBack, RolledBack),
            (Promoted,   RolledBack, RolledBack, Promoted),
            (RolledBack, RolledBack, Promoted,   Promoted),
            (RolledBack, RolledBack, Running,    RolledBack),
        ];
        for (own, seen, theirs, expected) in table {
            let view = View { own: at(own), seen: Some(at(seen)) };
            assert_eq!(view.prevailing(&at(theirs)).state, expected, "{own:?} {seen:?} {theirs:?}");
        }
    }
}
