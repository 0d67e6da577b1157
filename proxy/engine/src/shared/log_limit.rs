//! Keeps a storm, or a client that reconnects in a loop, from flooding the log.

use std::cell::RefCell;
use std::time::Duration;

use damper_policy::Time;

/// Enough lines to show what kind of message fails, and few enough for any log shipper.
const LINES_A_WINDOW: u64 = 50;
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct LogLimit(RefCell<Window>);

#[derive(Default)]
struct Window {
    began_at: Time,
    lines: u64,
    suppressed: u64,
}

impl LogLimit {
    /// Whether a line may be logged, and if so how many were suppressed before it.
    pub fn admit(&self, now: Time) -> Option<u64> {
        let mut window = self.0.borrow_mut();
        if now - window.began_at >= WINDOW {
            window.began_at = now;
            window.lines = 0;
        }
        window.lines += 1;
        if window.lines > LINES_A_WINDOW {
            window.suppressed += 1;
            return None;
        }
        Some(std::mem::take(&mut window.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_lines_is_cut_and_counted() {
        let limit = LogLimit::default();
        assert_eq!((0..80).filter_map(|_| limit.admit(Time::from_millis(20_000))).count(), 50);
        assert_eq!(limit.admit(Time::from_millis(30_000)), Some(30));
    }
}
