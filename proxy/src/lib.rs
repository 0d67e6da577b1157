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
#[deny(clippy::disallowed_methods)]
pub mod mover;
pub mod net;
pub mod outbox;
pub mod request;
mod server;
#[deny(clippy::disallowed_methods)]
pub mod session;
#[deny(clippy::disallowed_methods)]
pub mod shared;
#[deny(clippy::disallowed_methods)]
pub mod stored;
mod trace;

pub use cli::run;
