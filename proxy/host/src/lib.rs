//! What the sidecar and the operator's tools both have of their machine: the settings, sockets, the clock and the terminal.
//!
//! This crate is internal to the `damper` binary. Its items carry no compatibility promise.
#![doc(hidden)]

pub mod clock;
pub mod config;
pub mod logging;
pub mod management;
pub mod net;
pub mod terminal;
