//! Wakes the task of a session or a mover at its `wake_at`.

use std::pin::Pin;
use std::task::Context;

use damper_host::clock;
use damper_policy::Time;
use tokio::time::{Sleep, sleep_until};

/// Owns no timer until one is needed.
#[derive(Default)]
pub struct WakeTimer(Option<(Time, Pin<Box<Sleep>>)>);

impl WakeTimer {
    /// Has the task woken at `at`. False if that time has come.
    #[inline]
    pub fn arm(&mut self, at: Time, context: &mut Context<'_>) -> bool {
        match &self.0 {
            _ if at == Time::NEVER => self.0 = None,
            Some((armed_for, sleep)) if *armed_for == at && !sleep.is_elapsed() => {}
            _ => {
                let (_, sleep) = self.0.insert((at, Box::pin(sleep_until(clock::instant(at)))));
                return sleep.as_mut().poll(context).is_pending();
            }
        }
        true
    }
}
