//! Stopping without losing anything.

use std::time::Duration;

use super::state::{Phase, Server};

/// The least time for copies and buffers to reach the broker once the clients have been told to go.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// A worker may close one connection just before it opens the next.
const RECONNECTS_WITHIN: Duration = Duration::from_millis(100);

/// New clients are still taken during the grace period, since a worker may need a connection to finish.
pub async fn drain(server: &Server, accepting: tokio::task::JoinHandle<()>) -> Result<(), String> {
    let connections = || server.shared.connections.get();
    let grace = server.config.shutdown_grace;
    server.phase.set(Phase::Grace);
    tracing::info!(connections = connections(), grace = %humantime::format_duration(grace), "draining; a second signal exits at once");
    let until_all_have_left = async {
        while connections() > 0 {
            wait_until(server, || connections() == 0, grace).await;
            tokio::time::sleep(RECONNECTS_WITHIN).await;
        }
    };
    let _ = tokio::time::timeout(grace, until_all_have_left).await;
    accepting.abort();
    server.phase.set(Phase::ClosingClients);
    for mailbox in server.sessions.borrow().values() {
        mailbox.wake();
    }
    wait_until(server, || server.sessions.borrow().is_empty(), FLUSH_TIMEOUT).await;
    // Publishes that damper has accepted are worth a longer wait than anything else.
    let has_publishes = || {
        server.movers.have_publishes()
            || server.sessions.borrow().values().any(|mailbox| mailbox.has_unsent_publishes.get())
    };
    wait_until(server, || !has_publishes(), grace).await;
    if has_publishes() {
        let bytes = server.shared.backlog.used();
        return Err(format!(
            "the broker has not taken all that clients published ({bytes} bytes still buffered); raise shutdown_grace to wait longer"
        ));
    }
    server.movers.shut_down();
    wait_until(server, || server.movers.are_idle(), FLUSH_TIMEOUT).await;
    tracing::info!("stopped");
    Ok(())
}

async fn wait_until(server: &Server, holds: impl Fn() -> bool, longest: Duration) {
    let wait = async {
        while !holds() {
            server.drain_progress.notified().await;
        }
    };
    let _ = tokio::time::timeout(longest, wait).await;
}
