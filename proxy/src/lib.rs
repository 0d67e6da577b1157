//! The `damper` binary's code. This library carries no compatibility promise.
#![doc(hidden)]

mod admin;
pub mod calls;
mod cli;
pub mod clock;
mod commands;
pub mod config;
pub mod logging;
pub mod login;
pub mod mover;
pub mod net;
pub mod outbox;
pub mod request;
mod server;
pub mod session;
pub mod shared;
pub mod stored;

pub use cli::run;
