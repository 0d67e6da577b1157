//! A publish that is due for a refusal, kept until it shows whether it has a caller who could pass that on.
//!
//! It is kept beside the connection's other bytes, so that the acks of other channels go on and a refusal leaves no trace.
//!
//! ```text
//! Undecided ─┬─ the broker takes publishes again ─────────────────────▶ forwarded
//!            ├─ the client goes on without an answer, or leaves ──────▶ forwarded, or buffered in an alarm
//!            └─ it has had its time, and no job can be waiting for it ─▶ refused
//! ```

use damper_codec::Frame;
use damper_policy::{ShedReason, Time};

use crate::shared::Lease;

/// With confirms it is one publish. In a transaction it is all of them up to the commit.
pub struct Undecided {
    pub reason: ShedReason,
    pub published_at: Time,
    pub refusable_at: Time,
    /// It is delivered even if it is nacked, since its publisher may never look at the nack.
    pub outlives_nack: bool,
    /// The commit of its transaction has come, and waits with it.
    pub has_commit: bool,
    /// Tells the status of it, once it waits for a job's sake.
    pub waiting: Option<Lease>,
    frames: Vec<u8>,
    /// Its share of the buffer.
    lease: Lease,
}

impl Undecided {
    pub fn new(reason: ShedReason, refusable_at: Time, lease: Lease, now: Time) -> Self {
        Self {
            reason,
            published_at: now,
            refusable_at,
            outlives_nack: false,
            has_commit: false,
            waiting: None,
            frames: Vec::new(),
            lease,
        }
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
