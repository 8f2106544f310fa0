//! `orders.json` in the state folder: which backends the operator has drained or ejected.
//!
//! The orders in force are in each backend's health. An order is written as a change to the file, and
//! never as the whole of it, so that no replica undoes another's. The latest for a backend holds.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use plumbline_config::Config;
use serde::{Deserialize, Serialize};

use crate::backend::{Backend, Identity};
use crate::health::{Event, Order};
use crate::ranking::Fleet;
use crate::state_file::{Contents, Snapshot, StateFile, Synced};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    orders: Vec<SavedOrder>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    readmissions: Vec<Readmission>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct SavedOrder {
    backend: Identity,
    order: Order,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Readmission {
    backend: Identity,
    /// Tells it from the one before, so that each replica carries it out once.
    id: u32,
    /// It lifted no order, and so overrules a failed exam.
    overrules_exam: bool,
}

impl Contents for Saved {
    const FILE_NAME: &str = "orders.json";
    const FORMAT_VERSION: u64 = 1;
    const SUBJECT: &str = "the operator's orders";
}

#[derive(Clone)]
enum Change {
    Order(SavedOrder),
    Readmit(Readmission),
    /// Only these backends are left. A replica that still has another puts its order back.
    Keep(Vec<Arc<Backend>>),
}

/// What one replica has to say.
pub struct Changes {
    unsaved: Vec<Change>,
    in_force: Vec<SavedOrder>,
}

impl Snapshot for Changes {
    type Contents = Saved;

    fn merge(&self, file: Option<Saved>) -> Option<Saved> {
        let (existed, mut saved) = (file.is_some(), file.unwrap_or_default());
        for change in self.unsaved.iter().cloned() {
            match change {
                Change::Order(order) => {
                    saved.retain(|it| it.name != order.backend.name);
                    saved.orders.push(order);
                }
                Change::Readmit(readmission) => {
                    saved.retain(|it| it.name != readmission.backend.name);
                    saved.readmissions.push(readmission);
                }
                Change::Keep(left) => {
                    saved.retain(|named| left.iter().any(|it| it.is_meant_by(named)))
                }
            }
        }
        for order in &self.in_force {
            if !saved.names().any(|name| name == order.backend.name) {
                saved.orders.push(order.clone());
            }
        }
        (existed || saved != Saved::default()).then_some(saved)
    }
}

impl Saved {
    fn retain(&mut self, keep: impl Fn(&Identity) -> bool) {
        self.orders.retain(|it| keep(&it.backend));
        self.readmissions.retain(|it| keep(&it.backend));
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        let readmitted = self.readmissions.iter().map(|it| &it.backend);
        self.orders.iter().map(|it| &it.backend).chain(readmitted).map(|it| it.name.as_str())
    }
}

pub struct Orders {
    pub file: StateFile,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    is_read: bool,
    /// Why the file can't be read. It is left alone until the operator gives an order.
    error: Option<String>,
    unsaved: Vec<Change>,
    /// The readmissions that need no carrying out any more.
    done: Vec<u32>,
}

/// Held while an order is given or the fleet is replaced, so that neither misses the other.
pub struct LockedOrders<'a> {
    file: &'a StateFile,
    known: MutexGuard<'a, Known>,
}

impl Orders {
    pub fn new(config: &Config) -> Self {
        Self { file: StateFile::new::<Saved>(config), known: Mutex::default() }
    }

    pub fn lock(&self) -> LockedOrders<'_> {
        LockedOrders { file: &self.file, known: self.known.lock() }
    }

    /// Whether a restart would find the orders that are in force.
    pub fn are_saved(&self) -> bool {
        self.known.lock().is_read && self.file.is_saved()
    }

    /// What is wrong with the file, if anything is.
    pub fn error(&self) -> Option<String> {
        self.known.lock().error.clone().or_else(|| self.file.write_error())
    }
}

impl LockedOrders<'_> {
    /// Takes in a fleet before any request sees it. The file is read until that has once worked.
    pub fn adopt(&mut self, fleet: &Fleet) {
        if !self.known.is_read {
            match self.file.recall::<Saved>() {
                Ok(saved) => self.restore(saved.unwrap_or_default(), fleet),
                Err(error) => {
                    tracing::error!(
                        "no earlier order to drain or eject is in force, because {error}. \
                         Give the orders again, or mend or remove the file and reload"
                    );
                    self.known.error = Some(error);
                    return;
                }
            }
        }
        self.change(Change::Keep(fleet.all().to_vec()));
    }

    fn restore(&mut self, saved: Saved, fleet: &Fleet) {
        self.known.done = saved.readmissions.iter().map(|it| it.id).collect();
        for SavedOrder { backend: given_to, order } in &saved.orders {
            if fleet.all().iter().any(|backend| backend.inherit(*order, given_to)) {
                tracing::warn!(
                    backend = given_to.name,
                    order = order.name(),
                    "an order from before the restart stands, until the backend is re-admitted"
                );
            }
        }
    }

    /// Gives an order, and passes it on.
    pub fn give(&mut self, backend: &Backend, order: Order) {
        backend.apply(Event::Ordered(order));
        self.change(Change::Order(SavedOrder { backend: backend.identity(), order }));
    }

    /// Passes on that `backend` is about to be re-admitted.
    pub fn note_readmission(&mut self, backend: &Backend) {
        let (id, overrules_exam) = (fastrand::u32(..), backend.health().order.is_none());
        self.change(Change::Readmit(Readmission {
            backend: backend.identity(),
            id,
            overrules_exam,
        }));
        if self.file.has_folder() {
            self.known.done.push(id);
        }
    }

    fn change(&mut self, change: Change) {
        (self.known.is_read, self.known.error) = (true, None);
        if self.file.has_folder() {
            self.known.unsaved.push(change);
            self.file.note_change();
        }
    }

    pub fn snapshot(&self, fleet: &Fleet) -> Option<Changes> {
        let in_force = fleet.all().iter().filter_map(|backend| {
            Some(SavedOrder { order: backend.health().order?, backend: backend.identity() })
        });
        let unsaved = self.known.unsaved.clone();
        self.known.is_read.then(|| Changes { unsaved, in_force: in_force.collect() })
    }

    /// Carries out the other replicas' orders.
    pub fn take_in(&mut self, synced: Synced<Changes>, fleet: &Fleet, readmit: impl Fn(&Backend)) {
        let merged = synced.snapshot.unsaved.len();
        let is_outdated = self.known.unsaved.len() > merged;
        if synced.is_saved {
            self.known.unsaved.drain(..merged);
        }
        let Some(saved) = synced.merged.filter(|_| !is_outdated) else { return };
        for backend in fleet.all() {
            let (before, name) = (backend.health().order, backend.name());
            let ordered = saved.orders.iter().find(|it| backend.is_meant_by(&it.backend));
            if let Some(&SavedOrder { order, .. }) = ordered.filter(|it| before != Some(it.order)) {
                backend.apply(Event::Ordered(order));
                tracing::info!(
                    backend = name,
                    order = order.name(),
                    "another replica was given an order"
                );
            }
            let readmitted = saved.readmissions.iter().find(|it| backend.is_meant_by(&it.backend));
            let Some(readmission) = readmitted else { continue };
            let overrules_exam =
                readmission.overrules_exam && !self.known.done.contains(&readmission.id);
            for _ in 0..usize::from(before.is_some()) + usize::from(overrules_exam) {
                readmit(backend);
                tracing::info!(
                    backend = name,
                    order = "readmit",
                    "another replica was given an order"
                );
            }
        }
        self.known.done = saved.readmissions.iter().map(|it| it.id).collect();
    }
}
