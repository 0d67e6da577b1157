//! The `damper` binary's code. This library carries no compatibility promise.
#![doc(hidden)]

pub mod calls;
mod cli;
pub mod clock;
mod commands;
pub mod config;
pub mod logging;
pub mod login;
pub mod net;
pub mod stored;

pub use cli::run;
