//! A queue's counters, under a bounded set of labels.

use std::cell::RefCell;
use std::collections::BTreeSet;

use damper_policy::Reason;
use metrics::{Counter, Label, counter};

/// Queues with a label of their own. The rest share one.
const MAX_LABELLED_QUEUES: usize = 1000;

/// The vhosts and queues that have a label of their own.
#[derive(Default)]
pub struct Labels(RefCell<BTreeSet<(String, String)>>);

impl Labels {
    pub fn metrics_for(&self, vhost: &str, queue: &str, temporary: bool) -> QueueMetrics {
        // Temporary queues have a new name each time, and would soon use up the labels.
        let mut pair = (vhost.to_owned(), if temporary { "(temporary)" } else { queue }.to_owned());
        let mut labelled = self.0.borrow_mut();
        if labelled.len() < MAX_LABELLED_QUEUES {
            labelled.insert(pair.clone());
        } else if !labelled.contains(&pair) {
            pair = ("(other)".to_owned(), "(other)".to_owned());
        }
        // The exporter takes a backslash for an escape that has already been made.
        let label = |key, value: String| Label::new(key, value.replace('\\', "\\\\"));
        QueueMetrics::new(vec![label("vhost", pair.0), label("queue", pair.1)])
    }
}

/// The counters that each message touches are resolved once.
pub struct QueueMetrics {
    /// `vhost` and `queue`.
    pub labels: Vec<Label>,
    pub deliveries: Counter,
    pub acks: Counter,
}

impl QueueMetrics {
    fn new(labels: Vec<Label>) -> Self {
        let metrics = Self {
            deliveries: counter!("damper_deliveries_total", labels.iter()),
            acks: counter!("damper_acks_total", labels.iter()),
            labels,
        };
        // A series that first appears at 1 shows no increase, so an alert would miss the first parked message.
        for reason in Reason::ALL {
            metrics.counter_with("damper_parked_total", "reason", reason.name()).increment(0);
        }
        for name in ["damper_retries_total", "damper_hold_fallbacks_total"] {
            metrics.counter(name).increment(0);
        }
        metrics
    }

    pub fn counter(&self, name: &'static str) -> Counter {
        counter!(name, self.labels.iter())
    }

    pub fn counter_with(&self, name: &'static str, key: &'static str, value: &'static str) -> Counter {
        counter!(name, self.labels.iter().cloned().chain([Label::from_static_parts(key, value)]).collect::<Vec<_>>())
    }

    /// How many deliveries a message took that failed at least once and is now acked or parked.
    pub fn record_attempts(&self, attempts: u32) {
        metrics::histogram!("damper_attempts", self.labels.iter()).record(attempts);
    }
}
