//! How an action talks to the broker.

mod broker;
mod capacity;
mod connection;
mod facts;
mod publisher;
mod questions;
mod socket;

pub use damper_broker::amqp::refusal::Refusal;

pub use self::broker::Broker;
pub use self::capacity::Capacity;
pub use self::connection::{CONTROL, Client, Event, PATIENCE, out_of_reach};
pub use self::publisher::{Confirms, Publisher};
pub use self::questions::{Depth, Presence, unbind};
