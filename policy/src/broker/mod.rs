//! Whether the broker is taking publishes. `BrokerHealth` answers that for a connection, from all that is known of the
//! connection, of the publish's destination and of the node. `callers` says who could pass a refusal on.

mod backlog;
mod callers;
mod health;
mod limit;
mod meter;
mod node;
mod wait_clock;

pub use backlog::SLACK_BYTES;
pub use callers::Habit;
pub use health::{BrokerHealth, InFlight, Lateness, ShedReason};
pub use meter::patience_for;
pub use node::{AlarmId, Destination, NodeHealth};
pub use wait_clock::Listening;
