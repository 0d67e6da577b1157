//! Whether traffic is so heavy that larger batches are worth a wait for the CPU.
//!
//! ```text
//! light ── a window fills up ─▶ heavy ── a window ends unfilled ─▶ resting ── a second passes ─▶ light
//! ```

use std::time::Duration;

use crate::Time;

/// This many within `WINDOW` are 10,000 a second. Batching lighter traffic beside busy tasks would raise its median
/// latency from 0.3 ms to 3.9 ms.
const MESSAGES: u32 = 1000;
/// Batching ends this soon after the traffic has.
const WINDOW: Duration = Duration::from_millis(100);
/// The waits may be what ended the heavy traffic, as with a small prefetch. Trying again at once would keep such a flow
/// slow.
const REST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct HeavyTraffic {
    is_heavy: bool,
    messages: u32,
    window_ends_at: Time,
    rests_until: Time,
}

impl HeavyTraffic {
    /// Counts publishes and deliveries. Returns whether traffic is heavy, if that has changed.
    #[inline]
    pub fn count(&mut self, messages: u32, now: Time) -> Option<bool> {
        let was_heavy = self.is_heavy;
        let has_window_ended_unfilled = now >= self.window_ends_at;
        if has_window_ended_unfilled {
            if self.is_heavy {
                self.is_heavy = false;
                self.rests_until = self.window_ends_at + REST;
            }
            self.begin_window(now);
        }
        self.messages = self.messages.saturating_add(messages);
        if self.messages >= MESSAGES {
            self.is_heavy = now >= self.rests_until;
            self.begin_window(now);
        }
        (self.is_heavy != was_heavy).then_some(self.is_heavy)
    }

    #[inline]
    fn begin_window(&mut self, now: Time) {
        self.messages = 0;
        self.window_ends_at = now + WINDOW;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of 2.5 s in which traffic counts as heavy. `rate` gives the messages in each.
    fn millis_counted_as_heavy(rate: impl Fn(u64, bool) -> u32) -> usize {
        let mut traffic = HeavyTraffic::default();
        let mut is_on = false;
        let mut tick = |millis| {
            is_on = traffic.count(rate(millis, is_on), Time::from_millis(millis)).unwrap_or(is_on);
            is_on
        };
        (0..2500).filter(|millis| tick(*millis)).count()
    }

    #[test]
    fn only_heavy_traffic_counts_and_only_while_it_lasts() {
        assert_eq!(millis_counted_as_heavy(|_, _| 9), 0);
        assert_eq!(millis_counted_as_heavy(|_, _| 20), 2451);
        assert_eq!(millis_counted_as_heavy(|millis, _| if millis < 1000 { 20 } else { 0 }), 1050);
    }

    #[test]
    fn a_flow_that_batching_slows_is_mostly_left_alone() {
        assert_eq!(millis_counted_as_heavy(|_, is_on| if is_on { 3 } else { 20 }), 300);
    }
}
