//! A session's time, and what it next wakes for. Only the earliest timer is kept: at each wake, every part that
//! still waits for something sets its own again.

use std::rc::Rc;
use std::time::Duration;

use damper_policy::Time;

use crate::shared::{Announcer, Listener};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    /// `PendingFailures`: a requeue has waited long enough for a cancel.
    Grace,
    /// `Copies`: the mover has had long enough for a copy.
    Copy,
    /// The gate: a held delivery is due.
    Hold,
    /// The gate: the app has had long enough with a suspect or a group, or the brake lets a delivery through.
    Turn,
    /// `Consumers`: the broker would have refused a consume with `nowait` by now.
    Consume,
    /// `UnsettledWatch`: the queues are told of the oldest messages that the app holds.
    Unsettled,
    /// `Confirms`: a publish is overdue.
    Confirm,
    /// `Confirms`: a slot may have come free.
    Slot,
    /// `Publisher`: a publish has had its time to show a caller, or the jobs that it may be part of may have ended.
    Caller,
    /// `Shedder`: a call is overdue.
    Call,
    /// `Shedder`: the broker's pace is to be sampled.
    Backlog,
    /// `Shedder`: a blocked connection probes.
    Alarm,
    /// `Wire`: a stand-in heartbeat is due.
    Heartbeat,
    /// `Wire`: the broker has surely read what it was sent.
    InDoubt,
    /// The client's next frame has waited long enough.
    PausedFrame,
    /// `Connection`: the next step of its end.
    Ending,
    /// `Departure`: the broker should have answered the close.
    Departure,
}

#[derive(Default)]
pub struct Timers {
    now: Time,
    next: Option<(Time, Timer)>,
    /// Since when the client's next frame has been made to wait.
    paused_at: Option<Time>,
    /// No requeue's grace ends before then, on any channel.
    graces_last_until: Time,
    listener: Rc<Listener>,
}

impl Timers {
    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    pub fn advance_to(&mut self, now: Time) {
        self.now = now;
    }

    #[inline]
    pub fn set(&mut self, timer: Timer, at: Time) {
        if at < self.next_at() {
            self.next = Some((at, timer));
        }
    }

    #[inline]
    pub fn set_in(&mut self, timer: Timer, delay: Duration) {
        self.set(timer, self.now + delay);
    }

    /// Wakes at its next announcement.
    pub fn await_news(&mut self, announcer: &Announcer) {
        announcer.subscribe(&self.listener);
    }

    pub fn listener(&self) -> &Listener {
        &self.listener
    }

    #[cfg(test)]
    pub fn next_timer(&self) -> Option<Timer> {
        self.next.map(|(_, timer)| timer)
    }

    #[inline]
    pub fn wake_at(&self) -> Time {
        if self.listener.has_news() { self.now } else { self.next_at() }
    }

    #[inline]
    fn next_at(&self) -> Time {
        self.next.map_or(Time::NEVER, |(at, _)| at)
    }

    pub fn clear(&mut self) {
        self.next = None;
        self.listener.clear();
    }

    /// Makes the client's next frame wait, for at most `longest` from the first call. Returns false once that has passed.
    pub fn pause_within(&mut self, longest: Duration) -> bool {
        let paused_at = *self.paused_at.get_or_insert(self.now);
        let until = paused_at + longest;
        if self.now >= until {
            return false;
        }
        self.set(Timer::PausedFrame, until);
        true
    }

    /// Keeps every grace of the connection open for this long from now, whatever an earlier call said.
    pub fn prolong_graces(&mut self, span: Duration) {
        self.graces_last_until = self.now + span;
        self.set(Timer::Grace, self.graces_last_until);
    }

    pub fn graces_last_until(&self) -> Time {
        self.graces_last_until
    }

    pub fn paused_at(&self) -> Option<Time> {
        self.paused_at
    }

    #[inline]
    pub fn end_pause(&mut self) {
        self.paused_at = None;
    }
}
