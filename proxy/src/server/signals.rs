//! Waiting for the signal to stop, and reloading at each SIGHUP meanwhile.

use damper_host::config::Sources;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::state::Server;

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    pub fn new() -> std::io::Result<Self> {
        let terminate = signal(SignalKind::terminate())?;
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self { terminate, interrupt, hang_up: signal(SignalKind::hangup())? })
    }

    pub async fn until_stop(&mut self, server: &Server, sources: &Sources) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hang_up.recv() => {}
            }
            let config = sources.load().map_err(|error| error.to_string());
            let outcome = match config.and_then(|config| server.reload(config)) {
                Ok(()) => {
                    tracing::info!("reloaded the rules and certificates");
                    "ok"
                }
                Err(cause) => {
                    tracing::error!(cause, "the reload failed, so the old settings stay");
                    "failed"
                }
            };
            metrics::counter!("damper_reloads_total", "outcome" => outcome).increment(1);
        }
    }
}
