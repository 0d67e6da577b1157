//! Whether damper is reading the broker. An answer that goes unread is not late, so this decides from when a wait counts.

use std::time::Duration;

use super::meter::patience_for;
use crate::Time;

/// Copies that keep moving excuse the broker for this many times `shed.after`, or a stuck publish would hang behind them.
const COPIES_EXCUSE_FOR: u32 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Listening {
    #[default]
    Yes,
    /// The client has not taken what was read before.
    ClientLags,
    /// There is no room for more bodies until a copy is made. The next one has this many bytes.
    CopiesFirst(u64),
}

impl Listening {
    fn waits_for_copies(self) -> bool {
        matches!(self, Self::CopiesFirst(_))
    }
}

#[derive(Default)]
pub struct WaitClock {
    listening: Listening,
    client_lagged_until: Time,
    /// When damper last began or stopped waiting for copies, or one that it waited for was made.
    copies_moved_at: Time,
}

impl WaitClock {
    #[inline]
    pub fn set(&mut self, listening: Listening, now: Time) {
        let before = std::mem::replace(&mut self.listening, listening);
        if before == Listening::ClientLags {
            self.client_lagged_until = now;
        }
        if before.waits_for_copies() != listening.waits_for_copies() {
            self.copies_moved_at = now;
        }
    }

    pub fn copied(&mut self, now: Time) {
        if self.listening.waits_for_copies() {
            self.copies_moved_at = now;
        }
    }

    /// Whether a copy was made so lately that the next one is not overdue.
    pub fn are_copies_moving(&self, patience: Duration, now: Time) -> bool {
        let bytes = if let Listening::CopiesFirst(bytes) = self.listening { bytes } else { 0 };
        now - self.copies_moved_at < patience_for(bytes, patience)
    }

    /// How long damper has been reading for an answer to what was sent at that time.
    #[inline]
    pub fn listened_for(&self, sent_at: Time, now: Time) -> Duration {
        match self.listening {
            Listening::Yes => now - sent_at.max(self.client_lagged_until).max(self.copies_moved_at),
            Listening::ClientLags | Listening::CopiesFirst(_) => Duration::ZERO,
        }
    }

    /// From when the broker is to blame for that wait. A copy that is stuck is its fault too.
    pub fn blames_from(&self, sent_at: Time, now: Time, after: Duration) -> Time {
        let since = sent_at.max(self.client_lagged_until);
        let excused_until = since + after.saturating_mul(COPIES_EXCUSE_FOR);
        let moved_at = self.copies_moved_at.min(excused_until);
        match self.listening {
            Listening::Yes => since.max(moved_at),
            Listening::ClientLags => since.max(now),
            Listening::CopiesFirst(bytes) => {
                let time_for_next_copy = patience_for(bytes, Duration::ZERO);
                since.max(moved_at + time_for_next_copy)
            }
        }
    }
}
