//! The `damper` binary's code. What is public is so only for the simulation and the tests, and promises nothing.
#![doc(hidden)]

pub mod actions;
mod admin;
#[deny(clippy::disallowed_methods)]
pub mod amqp;
pub mod broker;
mod commands;
pub mod config;
mod console;
#[deny(clippy::disallowed_methods)]
mod frameworks;
#[deny(clippy::disallowed_methods)]
pub mod mover;
pub mod net;
#[deny(clippy::disallowed_methods)]
pub mod relay;
mod server;
#[deny(clippy::disallowed_methods)]
pub mod session;
#[deny(clippy::disallowed_methods)]
pub mod shared;
#[deny(clippy::disallowed_methods)]
pub mod stored;
mod system;
mod trace;

pub use commands::cli::run;
