//! One queue's metrics, and the two counts that every healthy message adds to.

use std::cell::{Cell, OnceCell};

use crate::shared::labels::QueueMetrics;

#[derive(Default)]
pub(super) struct Counters {
    /// These two count since the last flush. The exporter's own counters are each three pointers away, which is too far
    /// to go for each message.
    deliveries: Cell<u64>,
    acks: Cell<u64>,
    /// A queue takes up a set of labels only once it has something to count.
    metrics: OnceCell<QueueMetrics>,
}

impl Counters {
    #[inline]
    pub fn count_delivery(&self) {
        self.deliveries.update(|count| count + 1);
    }

    #[inline]
    pub fn count_ack(&self) {
        self.acks.update(|count| count + 1);
    }

    /// Only the first call runs `register`.
    pub fn metrics(&self, register: impl FnOnce() -> QueueMetrics) -> &QueueMetrics {
        self.metrics.get_or_init(register)
    }

    pub fn metrics_if_registered(&self) -> Option<&QueueMetrics> {
        self.metrics.get()
    }

    /// Hands the counts on to the exporter.
    pub fn flush(&self, register: impl FnOnce() -> QueueMetrics) {
        let deliveries = self.deliveries.replace(0);
        let acks = self.acks.replace(0);
        if deliveries + acks > 0 {
            let metrics = self.metrics(register);
            metrics.deliveries.increment(deliveries);
            metrics.acks.increment(acks);
        }
    }
}
