//! Under heavy traffic, lets the task that has the CPU finish its turn before the relay gets one.
//!
//! Waking costs the relay far more than a message does. Under Linux's `SCHED_BATCH` a wake takes an idle core at once,
//! as ever, but interrupts no other task. So batches grow just when CPU is short, and need no timer.
//! Batching by the clock does not pay: a pause of 200 µs saves under 4% of the CPU, and holding acks for 5 ms saves 6%.

use std::cell::RefCell;

use damper_policy::{HeavyTraffic, Time};

/// `None` where it is turned off, or the system does not allow it.
pub struct Batching(Option<RefCell<HeavyTraffic>>);

impl Batching {
    /// Call on the relay's thread. It makes its system call at once, so that a sandbox objects now and not under load.
    pub fn new(is_wanted: bool) -> Self {
        Self((is_wanted && has_default_policy() && set_batching(false)).then(RefCell::default))
    }

    #[inline]
    pub fn count(&self, messages: u32, now: Time) {
        if let Some(is_on) = self.0.as_ref().and_then(|traffic| traffic.borrow_mut().count(messages, now)) {
            let was_set = set_batching(is_on);
            tracing::debug!(is_on, was_set, "batch scheduling");
        }
    }
}

/// Any other is the operator's choice. The `scheduler` crate's own getter panics on a policy that it does not know.
fn has_default_policy() -> bool {
    const POLICY_AFTER_NAME: usize = 38;
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(POLICY_AFTER_NAME)) == Some("0")
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn set_batching(is_on: bool) -> bool {
    use scheduler::Policy;
    scheduler::set_self_policy(if is_on { Policy::Batch } else { Policy::Other }, 0).is_ok()
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn set_batching(_: bool) -> bool {
    false
}
