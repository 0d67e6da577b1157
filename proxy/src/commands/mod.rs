//! The command line. A command parses its arguments, calls an action and prints the result.

mod args;
mod audit;
mod check;
pub mod cli;
mod console;
mod failed;
mod interrupt;
mod pause;
mod pipes;
mod question;
mod queues;
mod ready;
mod release;
mod retry;
mod status;
mod terminal;
