//! What the broker last reported of one queue's wait queue and failed queue.

use damper_policy::Time;

#[derive(Clone, Copy, Default)]
pub struct Depths {
    /// The messages in the wait queue, with those that this sidecar has in its window.
    pub waiting: Option<u64>,
    /// How many of those are in the window. The broker counts no sidecar's window.
    pub in_window: u64,
    /// The sidecars that have a window.
    pub wait_consumers: u32,
    pub parked: Option<u64>,
    /// When the first message in the failed queue last failed. It is looked up only where a retention is set.
    pub oldest_parked_at: Option<Time>,
    /// When the wait queue was last counted, and whether it had any. This outlasts the worker that asked.
    pub last_wait_count: (Time, bool),
}

impl Depths {
    pub(super) fn counted_waiting(&mut self, ready: Option<u64>, in_window: u64, asked_at: Time) {
        self.waiting = ready.map(|ready| ready + in_window);
        self.in_window = in_window;
        self.last_wait_count = (asked_at, self.has_waiting());
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.waiting.is_some_and(|waiting| waiting > 0)
    }

    /// The broker counts no window, so each other sidecar is taken to have as many as this one.
    pub(super) fn waiting_in_all_sidecars(&self, unconfirmed_copies: u64) -> u64 {
        let here = self.waiting.unwrap_or(0) + unconfirmed_copies;
        let sidecars = self.wait_consumers.max(1);
        here.saturating_mul(sidecars.into())
    }
}
