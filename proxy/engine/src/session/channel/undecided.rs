//! A publish that is due for a refusal, kept until it shows whether it has a caller who could pass that on.
//!
//! It is kept beside the connection's other bytes, so that the acks of other channels go on and a refusal leaves no trace.
//!
//! ```text
//! Undecided ─┬─ the broker takes publishes again ─────────────────────▶ forwarded
//!            ├─ the client goes on without an answer, or leaves ──────▶ forwarded, or buffered in an alarm
//!            ├─ its body is too slow or too large, or the broker goes ▶ the same
//!            └─ it has had its time, and no job can be waiting for it ─▶ refused, and forwarded if it `outlives_nack`
//! ```

use std::time::Duration;

use damper_codec::Frame;
use damper_policy::{ShedReason, Time};

use super::confirms::Confirms;
use super::origin::Origin;
use crate::session::shedder::Shedder;
use crate::session::timers::{Timer, Timers};
use crate::shared::Lease;

#[must_use]
pub enum Verdict {
    Wait,
    Forward,
    Refuse(ShedReason),
    /// Its publisher may be waiting, or may never look at the nack.
    NackAndForward,
}

/// With confirms it is one publish. In a transaction it is all of them up to the commit.
pub struct Undecided {
    pub reason: ShedReason,
    pub published_at: Time,
    /// The commit of its transaction has come, and waits with it.
    pub has_commit: bool,
    refusable_at: Time,
    /// It is delivered even if it is nacked.
    pub outlives_nack: bool,
    /// The status shows that publishes wait while this is held. It is taken once the wait is for a job's sake.
    waiting: Option<Lease>,
    frames: Vec<u8>,
    /// Its share of the buffer.
    lease: Lease,
}

impl Undecided {
    /// Returns `None` for a publish that can be refused at once. In a transaction there are no `confirms`.
    pub fn begin(
        reason: ShedReason,
        origin: Origin,
        confirms: Option<&Confirms>,
        shedder: &Shedder,
        now: Time,
    ) -> Option<Self> {
        // At a full buffer a job's publish has been spared already, and the one that is refused is still delivered.
        if !shedder.refuses_only_callers() || reason == ShedReason::BufferFull {
            return None;
        }
        let after = shedder.sheds_after()?;
        let outlives_nack = confirms.is_some() && origin.may_overlook_nack(shedder, now);
        let time_to_show = match confirms {
            // Every commit is waited for.
            None => Duration::ZERO,
            // Its nack is never prompt, or a publisher that tries again would fill the buffer with duplicates.
            Some(_) if outlives_nack => after,
            Some(confirms) => confirms.habit.time_to_show(now, after),
        };
        let wait = time_to_show.max(shedder.time_to_find_jobs(now));
        if wait.is_zero() && !origin.is_worker {
            return None;
        }
        Some(Self {
            reason,
            published_at: now,
            has_commit: false,
            refusable_at: if origin.is_worker { now } else { now + wait },
            outlives_nack,
            waiting: None,
            frames: Vec::new(),
            lease: shedder.empty_share_of_buffer(),
        })
    }

    /// For a publish that has all come.
    pub fn review(
        &mut self,
        origin: Origin,
        confirms: Option<&Confirms>,
        shedder: &mut Shedder,
        timers: &mut Timers,
    ) -> Verdict {
        let now = timers.now();
        let is_due = now >= self.refusable_at;
        let waits_for_job = is_due && (origin.is_worker || shedder.may_be_part_of_job(self.published_at));
        if waits_for_job && confirms.is_some() {
            self.outlives_nack = true;
        }
        if self.may_go(confirms, waits_for_job, shedder, now) {
            return Verdict::Forward;
        }
        if is_due && !waits_for_job {
            return if self.outlives_nack { Verdict::NackAndForward } else { Verdict::Refuse(self.reason) };
        }
        if !is_due {
            timers.set(Timer::Caller, self.refusable_at);
        } else if self.waiting.is_none() {
            self.waiting = Some(shedder.begin_wait(now));
        }
        shedder.look_again(timers);
        Verdict::Wait
    }

    /// For a publish that has not all come, and so cannot be refused yet. It has reserved the room for its whole body,
    /// which a client that never sends the rest must not keep from others.
    pub fn review_partial(&self, shedder: &Shedder, timers: &mut Timers) -> Verdict {
        let is_alarm_over = self.reason == ShedReason::Alarm && !shedder.health.in_alarm();
        let is_overdue = timers.now() - self.published_at >= shedder.sheds_after().unwrap_or_default();
        if is_alarm_over || is_overdue {
            return Verdict::Forward;
        }
        shedder.look_again(timers);
        Verdict::Wait
    }

    /// Whether the reason for its refusal has passed.
    fn may_go(&self, confirms: Option<&Confirms>, waits_for_job: bool, shedder: &mut Shedder, now: Time) -> bool {
        let health = &mut shedder.health;
        if health.in_alarm() {
            return false;
        }
        let Some(confirms) = confirms else { return true };
        if self.reason == ShedReason::Limit {
            // A caller has had its wait for a slot. A job needs none, or the callers could keep it out for good.
            return waits_for_job;
        }
        // A caller that became a stall's trial would wait `shed.after` a second time.
        if !waits_for_job && health.is_stalled(confirms.destination()) {
            return false;
        }
        health.refusal(confirms.destination(), now).is_none()
    }

    /// Takes the room for a body before it comes, so that many channels cannot each be promised the same room.
    pub fn reserve(&mut self, bytes: u64) {
        self.lease.resize(self.lease.amount() + bytes);
    }

    pub fn push(&mut self, frame: &[u8]) {
        self.frames.extend_from_slice(frame);
        self.lease.resize(self.lease.amount().max(self.bytes()));
    }

    pub fn frames(&self) -> impl Iterator<Item = Frame<'_>> {
        Frame::all(&self.frames)
    }

    pub fn bytes(&self) -> u64 {
        self.frames.len() as u64
    }
}
