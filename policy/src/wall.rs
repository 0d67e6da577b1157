//! The wall clock, as seen from the steady one that timers run on.

use std::time::Duration;

use crate::Time;

/// Reading two clocks in turn is never exact, so a smaller change is not followed.
const TOLERANCE_MILLIS: u64 = 50;

/// How far the wall clock has moved beyond the steady one, by a step or while the machine slept. Times in headers
/// are wall times, since other sidecars read them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WallOffset {
    millis: i64,
}

impl WallOffset {
    /// The offset after a reading of both clocks.
    #[must_use]
    pub fn updated(self, steady: Time, wall: Time) -> Self {
        let millis = (wall.as_millis() as i64).saturating_sub(steady.as_millis() as i64);
        if millis.abs_diff(self.millis) > TOLERANCE_MILLIS { Self { millis } } else { self }
    }

    pub fn to_wall(self, steady: Time) -> Time {
        shift(steady, self.millis)
    }

    pub fn to_steady(self, wall: Time) -> Time {
        shift(wall, -self.millis)
    }
}

fn shift(time: Time, millis: i64) -> Time {
    // These two stand for "before anything" and "never" on either clock.
    if time == Time::EPOCH || time == Time::NEVER {
        return time;
    }
    let span = Duration::from_millis(millis.unsigned_abs());
    if millis >= 0 { time + span } else { time.earlier_by(span) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_either_way_is_followed_and_jitter_is_not() {
        let at = Time::from_millis;
        let wall_after = |wall| WallOffset::default().updated(at(5000), at(wall)).to_wall(at(6000)).as_millis();
        assert_eq!([9000, 2000, 5020].map(wall_after), [10_000, 3000, 6000]);
        let offset = WallOffset::default().updated(at(5000), at(9000));
        assert_eq!([at(10_000), Time::NEVER].map(|wall| offset.to_steady(wall)), [at(6000), Time::NEVER]);
    }
}
