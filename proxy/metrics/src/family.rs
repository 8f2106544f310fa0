//! Metrics with `N` labels, so that a wrong number of values doesn't compile.

use std::collections::HashMap;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, Result};

pub struct Definition {
    /// Without the prefix.
    pub name: &'static str,
    pub help: &'static str,
    pub labels: &'static [(&'static str, Values)],
    /// A histogram's upper bounds.
    pub buckets: &'static [f64],
}

/// What a label can be.
pub enum Values {
    /// The name of a configured backend.
    Backend,
    OneOf(&'static [&'static str]),
    /// One of these, in too many combinations to show each at zero.
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual lists them"))]
    Rarely(&'static [&'static str]),
    /// Text from the configuration, the build or a server. Never a client's.
    Text,
}

/// What a scrape does to every metric, whatever its kind.
pub trait Family {
    /// Drops the series of any other backends, and starts counting for these.
    fn follow(&self, backends: &[&str]);
}

pub struct Labelled<V, const N: usize> {
    pub(super) series: V,
    pub(super) definition: &'static Definition,
}

pub type Counter<const N: usize> = Labelled<IntCounterVec, N>;
pub type Gauge<const N: usize> = Labelled<GaugeVec, N>;
pub type Histogram<const N: usize> = Labelled<HistogramVec, N>;
/// A counter that something else keeps, and a scrape copies.
pub type Total<const N: usize> = Labelled<prometheus::CounterVec, N>;

impl<const N: usize> Counter<N> {
    pub fn count(&self, labels: [&str; N]) {
        self.add(labels, 1);
    }

    pub fn get(&self, labels: [&str; N]) -> u64 {
        self.series.with_label_values(&labels).get()
    }

    pub fn add(&self, labels: [&str; N], amount: u64) {
        self.series.with_label_values(&labels).inc_by(amount);
    }
}

impl<const N: usize> Gauge<N> {
    pub fn set(&self, labels: [&str; N], value: impl Into<f64>) {
        self.series.with_label_values(&labels).set(value.into());
    }

    /// Removes every series, until it is set again.
    pub fn clear(&self) {
        self.series.reset();
    }
}

impl<const N: usize> Histogram<N> {
    pub fn observe(&self, labels: [&str; N], value: f64) {
        self.series.with_label_values(&labels).observe(value);
    }
}

impl<const N: usize> Total<N> {
    pub fn raise(&self, labels: [&str; N], total: f64) {
        let counter = self.series.with_label_values(&labels);
        counter.inc_by((total - counter.get()).max(0.0));
    }
}

/// One of the library's kinds of metric.
pub trait Kind: Collector + Clone + 'static {
    /// A gauge has no value until it is set.
    const STARTS_AT_ZERO: bool = true;

    fn create(options: Opts, labels: &[&str], buckets: &[f64]) -> Result<Self>;
}

impl Kind for IntCounterVec {
    fn create(options: Opts, labels: &[&str], _: &[f64]) -> Result<Self> {
        Self::new(options, labels)
    }
}

impl Kind for prometheus::CounterVec {
    const STARTS_AT_ZERO: bool = false;

    fn create(options: Opts, labels: &[&str], _: &[f64]) -> Result<Self> {
        Self::new(options, labels)
    }
}

impl Kind for GaugeVec {
    const STARTS_AT_ZERO: bool = false;

    fn create(options: Opts, labels: &[&str], _: &[f64]) -> Result<Self> {
        Self::new(options, labels)
    }
}

impl Kind for HistogramVec {
    fn create(options: Opts, labels: &[&str], buckets: &[f64]) -> Result<Self> {
        Self::new(HistogramOpts::from(options).buckets(buckets.to_vec()), labels)
    }
}

impl<V: Kind, const N: usize> Labelled<V, N> {
    pub(super) fn register(registry: &Registry, definition: &'static Definition) -> Result<Self> {
        let options = Opts::new(format!("plumbline_{}", definition.name), definition.help.trim());
        let names: Vec<&str> = definition.labels.iter().map(|(name, _)| *name).collect();
        let series = V::create(options, &names, definition.buckets)?;
        registry.register(Box::new(series.clone()))?;
        Ok(Self { series, definition })
    }
}

impl<B: MetricVecBuilder, const N: usize> Family for Labelled<MetricVec<B>, N>
where
    MetricVec<B>: Kind,
{
    fn follow(&self, backends: &[&str]) {
        let labels = self.definition.labels;
        let names_backend = |label: &str| {
            labels.iter().any(|(name, values)| *name == label && matches!(values, Values::Backend))
        };
        for series in self.series.collect().iter().flat_map(|family| family.get_metric()) {
            let pairs = series.get_label().iter().map(|pair| (pair.name(), pair.value()));
            if pairs.clone().any(|(name, value)| names_backend(name) && !backends.contains(&value))
            {
                let _ = self.series.remove(&pairs.collect::<HashMap<_, _>>());
            }
        }
        if <MetricVec<B>>::STARTS_AT_ZERO {
            for values in combinations(labels, backends) {
                self.series.with_label_values(&values);
            }
        }
    }
}

fn combinations<'a>(labels: &[(&str, Values)], backends: &[&'a str]) -> Vec<Vec<&'a str>> {
    labels.iter().fold(vec![Vec::new()], |starts, (_, values)| {
        let values = match values {
            Values::Backend => backends,
            Values::OneOf(values) => values,
            Values::Rarely(_) | Values::Text => &[],
        };
        let extend = |start: &Vec<&'a str>, value| [start.as_slice(), &[value]].concat();
        starts
            .iter()
            .flat_map(|start| values.iter().map(move |&value| extend(start, value)))
            .collect()
    })
}
