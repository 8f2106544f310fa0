//! What the guard has made of a whole answer so far.

use std::collections::{BTreeMap, BTreeSet};

use plumbline_guard::Level;

use crate::api::{Chunk, Finish, Usage};
use crate::backend::Lease;
use crate::exchange::Exchange;
use crate::failover::ledger::Ledger;
use crate::failover::lookout::{Lookout, Loop};

pub struct Reading {
    /// Its number in the ledger.
    part: usize,
    lookout: Lookout,
    pub unfinished: BTreeSet<usize>,
    /// The strongest alarm on each choice.
    pub loops: BTreeMap<usize, Loop>,
    /// How the server gave up on a choice by itself.
    pub gave_up: Option<Finish>,
    pub tokens: BTreeMap<usize, u64>,
    pub usage: Option<Usage>,
}

impl Reading {
    pub fn new(exchange: &Exchange, part: usize) -> Self {
        Self {
            part,
            lookout: Lookout::new(exchange),
            unfinished: (0..exchange.asked.choices).collect(),
            loops: BTreeMap::new(),
            gave_up: None,
            tokens: BTreeMap::new(),
            usage: None,
        }
    }

    pub fn read(&mut self, ledger: &mut Ledger, lease: &Lease, chunk: &Chunk) {
        self.usage = chunk.usage.or(self.usage);
        for delta in chunk.deltas.iter().filter(|delta| self.unfinished.contains(&delta.choice)) {
            let tokens = self.tokens.entry(delta.choice).or_default();
            // Capped so that no reported count can overflow a sum.
            *tokens = tokens.saturating_add(delta.tokens).min(u32::MAX.into());
            let (_, found) = self.lookout.read(delta);
            ledger.heard(self.part, delta, found.is_some());
            if let Some(found) = found {
                ledger.backend_looped(lease, &found);
                self.loops.insert(delta.choice, found);
            }
            self.gave_up = delta
                .finish
                .filter(|finish| matches!(finish, Finish::Repetition | Finish::Abort))
                .or(self.gave_up);
        }
        for delta in chunk.deltas.iter().filter(|delta| delta.finish.is_some()) {
            self.unfinished.remove(&delta.choice);
        }
    }

    pub fn level(&self) -> Option<Level> {
        let own = (self.gave_up == Some(Finish::Repetition)).then_some(Level::Certain);
        self.loops.values().map(|found| found.level).chain(own).max()
    }

    pub fn is_certain(&self, choice: usize) -> bool {
        self.loops.get(&choice).is_some_and(|found| found.level == Level::Certain)
    }
}
