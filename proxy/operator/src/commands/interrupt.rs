//! Ctrl-C and SIGTERM cancel the action.

use std::time::Duration;

use damper_host::config::Config;
use damper_host::terminal::note;
use tokio::signal::unix::{SignalKind, signal};

use super::args::Context;
use super::progress::listener;
use crate::actions::caller::Caller;
use crate::actions::error::Result;

/// For a command that has very much to hand back.
const GRACE: Duration = Duration::from_secs(20);
/// For the messages that it holds then.
const LAST_GRACE: Duration = Duration::from_secs(3);

/// Runs `command` on its own thread.
pub async fn supervise<A: Send + 'static>(config: Config, arguments: A, command: fn(A, &Context) -> Result) -> Result {
    let listen = |kind| signal(kind).map_err(|error| format!("cannot listen for signals: {error}"));
    let mut interrupts = listen(SignalKind::interrupt())?;
    let mut terminations = listen(SignalKind::terminate())?;
    let mut next_signal = async || tokio::select! { _ = interrupts.recv() => {}, _ = terminations.recv() => {} };
    let caller = Caller::new(listener());
    let context = Context { config, caller: caller.clone() };
    let signals = async {
        next_signal().await;
        caller.cancel();
        note("Stopping. Interrupt again to quit within 3 s, even if that changes the order of messages.");
        let _ = tokio::time::timeout(GRACE, next_signal()).await;
        caller.quit();
        tokio::time::sleep(LAST_GRACE).await;
    };
    let running = tokio::task::spawn_blocking(move || command(arguments, &context));
    tokio::select! {
        outcome = running => outcome.map_err(|error| error.to_string())?,
        () = signals => Err("interrupted; the broker takes back what was held".to_owned()),
    }
}
