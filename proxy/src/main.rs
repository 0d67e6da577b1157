//! The `damper` binary: the command line, the sockets that drive the engine, and the admin port.

mod admin;
mod cli;
mod server;
mod trace;

fn main() -> std::process::ExitCode {
    cli::run()
}
