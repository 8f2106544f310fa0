//! The series that every request touches, looked up once instead of by their labels each time.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use prometheus::{Histogram, IntCounter};

use super::Metrics;
use crate::family::{Counter, Values};

#[derive(Default)]
pub struct Resolved {
    process: OnceLock<OfProcess>,
    backends: ArcSwap<BTreeMap<String, Arc<OfBackend>>>,
}

pub struct OfProcess {
    pub requests: Row,
    pub request_delay: Histogram,
    pub hold_delay: Histogram,
    pub rescue_delay: Histogram,
}

pub struct OfBackend {
    pub answers: Row,
    pub first_attempts: Row,
    pub time_to_first_token: Histogram,
    pub answer_duration: Histogram,
    pub first_turn_latency: Histogram,
    pub time_between_tokens: Histogram,
}

/// A counter's series for each value of its last label.
pub struct Row(Vec<(&'static str, IntCounter)>);

impl Row {
    fn new<const N: usize>(counter: &Counter<N>, backend: Option<&str>) -> Self {
        let Some((_, Values::OneOf(values))) = counter.definition.labels.last() else {
            return Self(Vec::new());
        };
        let series = |value| {
            let labels: Vec<&str> = backend.into_iter().chain([value]).collect();
            counter.series.with_label_values(&labels)
        };
        Self(values.iter().map(|&value| (value, series(value))).collect())
    }

    pub fn count(&self, value: &'static str) {
        let series = self.0.iter().find(|(known, _)| *known == value);
        debug_assert!(series.is_some(), "{value} is missing from the catalog");
        series.inspect(|(_, counter)| counter.inc());
    }
}

impl Metrics {
    pub fn of_process(&self) -> &OfProcess {
        let delay = |stage| self.added_delay.series.with_label_values(&[stage]);
        self.resolved.process.get_or_init(|| OfProcess {
            requests: Row::new(&self.requests, None),
            request_delay: delay("request"),
            hold_delay: delay("hold"),
            rescue_delay: delay("rescue"),
        })
    }

    pub fn of_backend(&self, name: &str) -> Arc<OfBackend> {
        if let Some(series) = self.resolved.backends.load().get(name) {
            return Arc::clone(series);
        }
        // Or a scrape could drop these series, and leave us counting into ones that it never shows.
        let _scraping = self.scraping.lock();
        let series = Arc::new(OfBackend {
            answers: Row::new(&self.answers, Some(name)),
            first_attempts: Row::new(&self.first_attempts, Some(name)),
            time_to_first_token: self.time_to_first_token.series.with_label_values(&[name]),
            first_turn_latency: self.first_turn_latency.series.with_label_values(&[name]),
            time_between_tokens: self.time_between_tokens.series.with_label_values(&[name]),
            answer_duration: self.answer_duration.series.with_label_values(&[name]),
        });
        self.resolved.change(|backends| drop(backends.insert(name.into(), Arc::clone(&series))));
        series
    }
}

impl Resolved {
    /// Forgets any other backends.
    pub(crate) fn follow(&self, names: &[&str]) {
        self.change(|backends| backends.retain(|name, _| names.contains(&name.as_str())));
    }

    /// Only while scrapes are paused, so there is one writer.
    fn change(&self, edit: impl FnOnce(&mut BTreeMap<String, Arc<OfBackend>>)) {
        let mut backends = BTreeMap::clone(&self.backends.load());
        edit(&mut backends);
        self.backends.store(Arc::new(backends));
    }
}
