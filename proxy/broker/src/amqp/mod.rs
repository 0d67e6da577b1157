//! What every connection of damper's to a broker needs. No I/O and no clock.

pub mod calls;
pub mod client;
pub mod login;
pub mod outbox;
pub mod refusal;
