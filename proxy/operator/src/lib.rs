//! The operator's tools: what can be done to a queue, and the commands and the console that do it.
//!
//! This crate is internal to the `damper` binary. Its items carry no compatibility promise.
#![doc(hidden)]

pub mod actions;
mod commands;
mod console;

pub use commands::{Check, Command};
