//! The status page in a real browser, and the rules and the dashboard in a real Prometheus.

mod page;
mod prometheus;
