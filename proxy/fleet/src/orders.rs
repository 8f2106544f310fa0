//! `orders.json` in the state folder: which backends the operator has drained or ejected.
//!
//! The orders in force are in each backend's health, and the file follows them.

use parking_lot::{Mutex, MutexGuard};
use plumbline_config::Config;
use serde::{Deserialize, Serialize};

use crate::backend::Identity;
use crate::health::Order;
use crate::ranking::Fleet;
use crate::state_file::{Contents, StateFile};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Saved {
    orders: Vec<SavedOrder>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct SavedOrder {
    backend: Identity,
    order: Order,
}

impl Contents for Saved {
    const FILE_NAME: &str = "orders.json";
    const FORMAT_VERSION: u64 = 1;
    const SUBJECT: &str = "the operator's orders";
}

pub struct Orders {
    file: StateFile<Saved>,
    known: Mutex<Known>,
}

/// What is known of the file.
enum Known {
    NotRead,
    /// It is left alone until the operator gives an order.
    Unreadable(String),
    Holds(Saved),
}

/// Held while an order is given or the fleet is replaced, so that neither misses the other.
pub struct LockedOrders<'a> {
    file: &'a StateFile<Saved>,
    known: MutexGuard<'a, Known>,
}

impl Orders {
    pub fn new(config: &Config) -> Self {
        Self { file: StateFile::new(config), known: Mutex::new(Known::NotRead) }
    }

    pub fn lock(&self) -> LockedOrders<'_> {
        LockedOrders { file: &self.file, known: self.known.lock() }
    }

    /// Whether a restart would find the orders that are in force.
    pub fn are_saved(&self) -> bool {
        matches!(*self.known.lock(), Known::Holds(_)) && self.file.is_saved()
    }

    /// What is wrong with the file, if anything is.
    pub fn error(&self) -> Option<String> {
        match &*self.known.lock() {
            Known::Unreadable(error) => Some(error.clone()),
            Known::NotRead | Known::Holds(_) => self.file.write_error(),
        }
    }

    pub async fn flush(&self) {
        self.file.flush().await;
    }

    /// Keeps the file up to date, for ever.
    pub async fn run(&self) {
        self.file.run().await;
    }
}

impl LockedOrders<'_> {
    /// Takes in a fleet before any request sees it. The file is read until that has once worked.
    pub fn adopt(&mut self, fleet: &Fleet) {
        if !matches!(*self.known, Known::Holds(_)) {
            match self.file.recall() {
                Ok(saved) => *self.known = Known::Holds(restore(saved.unwrap_or_default(), fleet)),
                Err(error) => {
                    tracing::error!(
                        "no earlier order to drain or eject is in force, because {error}. \
                         Give the orders again, or mend or remove the file and reload"
                    );
                    *self.known = Known::Unreadable(error);
                    return;
                }
            }
        }
        self.save(fleet);
    }

    /// Has the file follow the orders that are in force in `fleet`.
    pub fn save(&mut self, fleet: &Fleet) {
        let orders = fleet.all().iter().filter_map(|backend| {
            Some(SavedOrder { order: backend.health().order?, backend: backend.identity() })
        });
        let now = Saved { orders: orders.collect() };
        if !matches!(&*self.known, Known::Holds(saved) if *saved == now) {
            self.file.keep(&now);
            *self.known = Known::Holds(now);
        }
    }
}

fn restore(saved: Saved, fleet: &Fleet) -> Saved {
    for SavedOrder { backend: given_to, order } in &saved.orders {
        if fleet.all().iter().any(|backend| backend.inherit(*order, given_to)) {
            tracing::warn!(
                backend = given_to.name,
                order = order.name(),
                "an order from before the restart stands, until the backend is re-admitted"
            );
        }
    }
    saved
}
