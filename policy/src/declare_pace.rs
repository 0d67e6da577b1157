//! When a sidecar may create its next queue.
//!
//! Creating a quorum queue is heavy work for the broker. Many at once, on a broker that is short of CPU, can stop
//! at-least-once dead-lettering in every vhost for good. So a sidecar creates one at a time, each after a random pause
//! that grows with the time that the broker last took. Sidecars know nothing of each other, but they all see a slow
//! broker, and so spread out.
//!
//! ```text
//! Idle ── ask ─▶ Pausing ── ask, once the pause is over ─▶ Declaring ── finished ─▶ Idle
//! ```

use std::time::Duration;

use crate::Time;

/// The longest pause is this many times what the broker last took. The average is half of that, so the broker spends
/// two thirds of its time on other work.
const PAUSE_FACTOR: u32 = 4;
/// This spreads out a fleet that begins together on a quick broker. It is short beside a first backoff.
const LEAST_SPREAD: Duration = Duration::from_millis(50);
/// However slow the broker is, a queue gets its turn.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Another side connection's declare ends without a word to this one, which must therefore look for itself.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// Whoever had the turn may have gone without finishing it. This is far longer than damper waits for an answer.
const LONGEST_TURN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Idle,
    Pausing {
        until: Time,
    },
    Declaring {
        since: Time,
    },
}

#[derive(Default)]
pub struct DeclarePace {
    state: State,
    /// What the last declare took, or a slower change to the broker's metadata since.
    slowness: Duration,
}

impl DeclarePace {
    /// Gives the turn, or says when to ask again.
    pub fn ask(&mut self, random: &mut fastrand::Rng, now: Time) -> Result<(), Time> {
        let until = match self.state {
            State::Declaring { since } if now - since < LONGEST_TURN => return Err(now + LOOK_AGAIN_AFTER),
            State::Pausing { until } => until,
            State::Idle | State::Declaring { .. } => {
                let spread = (self.slowness * PAUSE_FACTOR).clamp(LEAST_SPREAD, LONGEST_PAUSE);
                now + spread.mul_f64(random.f64())
            }
        };
        if now < until {
            self.state = State::Pausing { until };
            return Err(until);
        }
        self.state = State::Declaring { since: now };
        Ok(())
    }

    /// The broker has answered the declare, or damper has stopped waiting.
    pub fn finished(&mut self, now: Time) {
        if let State::Declaring { since } = self.state {
            self.slowness = now - since;
            self.state = State::Idle;
        }
    }

    /// The turn was not used, so the next may have it at once.
    pub fn give_back(&mut self, now: Time) {
        self.state = State::Pausing { until: now };
    }

    /// A binding shows how busy the broker is before the first declare does.
    pub fn saw_binding_take(&mut self, took: Duration) {
        self.slowness = self.slowness.max(took);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns when the turn was given.
    fn await_turn(pace: &mut DeclarePace, random: &mut fastrand::Rng, now: Time) -> Time {
        let at = pace.ask(random, now).err().unwrap_or(now);
        assert!(at == now || pace.ask(random, at).is_ok());
        at
    }

    #[test]
    fn one_declare_runs_at_a_time_and_a_slow_broker_is_left_alone_for_most_of_it() {
        let mut pace = DeclarePace::default();
        let random = &mut fastrand::Rng::with_seed(1);
        let mut now = Time::EPOCH;
        for _ in 0..100 {
            now = await_turn(&mut pace, random, now) + Duration::from_secs(1);
            assert!(pace.ask(random, now).is_err());
            pace.finished(now);
        }
        assert!((250..350).contains(&(now - Time::EPOCH).as_secs()), "{now:?}");
    }

    #[test]
    fn a_fleet_that_sees_a_slow_broker_spreads_out() {
        let mut declares_in_second = [0; 8];
        for seed in 0..800 {
            let mut pace = DeclarePace::default();
            pace.saw_binding_take(Duration::from_secs(2));
            let at = await_turn(&mut pace, &mut fastrand::Rng::with_seed(seed), Time::EPOCH);
            declares_in_second[(at.as_millis() / 1000) as usize] += 1;
        }
        assert!(declares_in_second.iter().all(|count| (60..140).contains(count)), "{declares_in_second:?}");
    }
}
