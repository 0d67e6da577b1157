//! The sidecar as state machines: bytes and the time go in, and bytes come out. No I/O and no clock.
//!
//! This crate is internal to the `damper` binary. Its items carry no compatibility promise.
#![doc(hidden)]
#![deny(clippy::disallowed_methods)]

pub mod mover;
pub mod relay;
pub mod session;
mod settings;
pub mod shared;

pub use settings::Settings;
