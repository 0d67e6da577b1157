//! The exclusive queue that keeps other sidecars and commands out of the failed queue.

use std::time::Duration;

use damper_policy::Time;

/// Another sidecar has the lock for a moment, and a command for minutes.
const FIRST_WAIT: Duration = Duration::from_millis(50);
const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Free,
    /// From the moment that it is asked for, since a channel can close before the answer.
    Held,
    /// The login may not declare it, and goes without.
    Denied,
}

#[derive(Default)]
pub struct FailedQueueLock {
    state: State,
    /// How often in a row the lock has been refused.
    refusals: u32,
}

impl FailedQueueLock {
    pub fn is_held(&self) -> bool {
        self.state == State::Held
    }

    pub fn must_be_taken(&self) -> bool {
        self.state == State::Free
    }

    pub fn take(&mut self) {
        self.state = State::Held;
    }

    /// If another has it, returns when to ask again.
    pub fn on_refused(&mut self, is_anothers: bool, now: Time) -> Option<Time> {
        self.state = if is_anothers { State::Free } else { State::Denied };
        self.refusals = self.refusals.saturating_add(1);
        let doubled_wait = FIRST_WAIT.saturating_mul(2u32.saturating_pow(self.refusals));
        is_anothers.then(|| now + doubled_wait.min(LONGEST_WAIT))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anothers_lock_is_awaited_ever_longer_and_a_denied_one_not_at_all() {
        let mut lock = FailedQueueLock::default();
        let waits = [(); 8].map(|()| lock.on_refused(true, Time::EPOCH).unwrap().as_millis());
        assert_eq!(waits, [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
        assert!(lock.must_be_taken());
        assert_eq!(lock.on_refused(false, Time::EPOCH), None);
        assert!(!lock.must_be_taken() && !lock.is_held());
    }
}
