//! What damper keeps in the broker: the names and arguments of its queues, and the headers on its copies.
//!
//! Everything here outlives a release, so a change must still read what earlier ones wrote.

pub mod deaths;
mod envelope;
mod topology;

pub use envelope::{ATTEMPTS, DELIVERY_COUNT, Envelope, Expiry, UserClaim, is_ours, is_queue_count};
pub use topology::{Names, Route, SHARED_FAILED_QUEUE};
