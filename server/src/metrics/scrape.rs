//! Collects the metrics of one scrape.

use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

/// A registry that lives for one scrape, and prefixes each name with `tensortier_`.
pub struct Scrape(Registry);

impl Scrape {
    pub fn new() -> Self {
        Self(Registry::new_custom(Some("tensortier".into()), None).expect("the prefix is valid"))
    }

    /// Adds a metric that is kept up to date between scrapes.
    pub fn add<M: Collector + Clone + 'static>(&self, metric: &M) {
        self.0.register(Box::new(metric.clone())).expect("each name is used once");
    }

    /// Like [`Self::add_samples`], for a metric without labels.
    pub fn add_value(&self, name: &str, help: &str, value: u64) {
        self.add_samples(name, help, [], [([], value as f64)]);
    }

    /// Adds a counter if `name` ends in `_total`, and otherwise a gauge. Each sample has a value
    /// for each of `labels`, and the metric's value.
    pub fn add_samples<'a, const LABELS: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; LABELS],
        samples: impl IntoIterator<Item = ([&'a str; LABELS], f64)>,
    ) {
        let options = Opts::new(name, help);
        if name.ends_with("_total") {
            let counters = CounterVec::new(options, &labels).expect("the names are valid");
            for (labels, value) in samples {
                counters.with_label_values(&labels).inc_by(value);
            }
            self.add(&counters);
        } else {
            let gauges = GaugeVec::new(options, &labels).expect("the names are valid");
            for (labels, value) in samples {
                gauges.with_label_values(&labels).set(value);
            }
            self.add(&gauges);
        }
    }

    pub fn encode(&self) -> String {
        TextEncoder::new().encode_to_string(&self.0.gather()).expect("a String takes any write")
    }
}
