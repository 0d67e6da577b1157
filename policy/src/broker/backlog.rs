//! How the broker is taking one connection's bytes, and so how far ahead of it the client may get.
//!
//! ```text
//! all written ─▶ backed up ─ no healthy rate for its patience ─▶ stuck
//!      ▲──────────────┴──────────── the socket takes the rest ─────┘
//! ```
//!
//! Throughout, `after` is `shed.after`.

use std::time::Duration;

use super::meter::{Meter, SLICES, patience_for};
use super::node::NodeHealth;
use crate::Time;

/// This much may always wait for the broker. Past it the client is not read, unless damper is buffering.
pub const SLACK_BYTES: u64 = 256 << 10;
/// A blocked writer wakes only once a third of its socket buffer, over 1 MB, has been read. So the allowance grows by at
/// least this many bytes a second, however small the buffer is.
const SLOWEST_INTAKE_A_SECOND: f64 = 4e6;
/// Otherwise it grows to the whole buffer in this many times `shed.after`.
const FILLS_BUFFER_IN: f64 = 2.0;
/// The allowance shrinks by one byte for each so many that a healthy broker takes, so the client is slowed and not stopped.
const WRITTEN_BYTES_TO_SHRINK: u64 = 8;
/// Among many busy connections, one may go this many times `shed.after` without its turn.
const TURNS: u32 = 5;
/// With smaller messages the broker runs out of CPU before its disk falls behind.
const BULKY_BYTES: u64 = 16 << 10;
/// The mean size of a publish follows about this many of the last ones, so that one odd message does not sway it.
const MEAN_OF_PUBLISHES: u64 = 8;
/// A healthy broker confirms in milliseconds. One that took `shed.after` divided by this had a queue of work.
const QUEUED_SHARE: u32 = 4;

#[derive(Default)]
pub struct Backlog {
    /// What the broker has taken while the connection was backed up.
    taken: Meter,
    mean_publish_bytes: u64,
    largest_publish_bytes: u64,
    /// The largest publish is remembered until a healthy broker would be well past it.
    largest_until: Time,
    backed_up: Option<BackedUp>,
}

struct BackedUp {
    since: Time,
    /// The broker is stuck if it has not looked healthy again by then.
    trusted_until: Time,
    /// How many bytes may wait beyond the slack.
    allowance: u64,
    reviewed_at: Time,
}

impl Backlog {
    pub fn published(&mut self, bytes: u64, now: Time) {
        self.mean_publish_bytes -= self.mean_publish_bytes / MEAN_OF_PUBLISHES;
        self.mean_publish_bytes += bytes / MEAN_OF_PUBLISHES;
        if bytes > self.largest_publish_bytes || now >= self.largest_until {
            let time_to_take_it = patience_for(bytes, Duration::from_secs(1));
            self.largest_publish_bytes = bytes;
            self.largest_until = now + time_to_take_it.saturating_mul(2);
        }
    }

    /// How long the broker may take over a publish on this connection.
    pub fn patience(&self, after: Duration) -> Duration {
        patience_for(self.largest_publish_bytes, after)
    }

    /// The part of that which a large message has earned.
    pub fn extra_patience(&self) -> Duration {
        patience_for(self.largest_publish_bytes, Duration::ZERO)
    }

    pub fn is_backed_up(&self) -> bool {
        self.backed_up.is_some()
    }

    #[inline]
    pub fn confirmed(&mut self, bytes: u64, latency: Duration, node: &NodeHealth, now: Time, after: Duration) {
        // A broker may read a bulk load as fast as it comes, so that only its confirms show how much it has taken.
        let is_bulk = bytes >= BULKY_BYTES && !self.is_backed_up();
        // A confirm that had to queue shows the broker at work, as a write to a full socket does.
        let had_to_queue = latency >= after / QUEUED_SHARE;
        if is_bulk {
            node.intake().write_pause.record(bytes, now, after.saturating_mul(TURNS));
        }
        if had_to_queue {
            node.intake().rate.record(1, bytes, now, after);
        }
        if is_bulk || had_to_queue {
            // This adds nothing to the rate, and marks that the connection has had its turn.
            self.taken.record(0, 0, now, after);
        }
    }

    /// The wait so far does not count against the broker.
    pub fn forgive(&mut self) {
        self.backed_up = None;
    }

    /// `written` bytes went to the socket, and `backlog` bytes remain. `buffer` is `shed.buffer`.
    pub fn review(&mut self, written: u64, backlog: u64, node: &NodeHealth, buffer: u64, now: Time, after: Duration) {
        // What an empty socket buffer swallows says nothing about the broker.
        if self.is_backed_up() && written > 0 {
            self.record_taken(written, node, now, after);
        }
        if backlog == 0 {
            self.backed_up = None;
            return;
        }
        let is_flowing = self.is_flowing(node, now, after);
        let until_rate_changes = after / SLICES as u32;
        let trust_if_flowing = self.extra_patience() + until_rate_changes;
        let fresh = BackedUp { since: now, trusted_until: now + self.patience(after), allowance: 0, reviewed_at: now };
        let backed_up = self.backed_up.get_or_insert(fresh);
        if is_flowing {
            backed_up.trusted_until = backed_up.trusted_until.max(now + trust_if_flowing);
        }

        // Buffering starts halfway to the verdict, so that the publisher is moving again within `after`. It is
        // gradual, so that a hiccup does not let a bulk loader fill the buffer and be refused.
        let halfway = after / 2;
        let is_silent = now - self.taken.last_progress() >= halfway;
        let is_buffering = now - backed_up.since >= halfway && (is_silent || !is_flowing);
        if is_buffering {
            let seconds_to_fill = FILLS_BUFFER_IN * after.as_secs_f64();
            let bytes_a_second = (buffer as f64 / seconds_to_fill).max(SLOWEST_INTAKE_A_SECOND);
            let growth = bytes_a_second * (now - backed_up.reviewed_at).as_secs_f64();
            backed_up.allowance = backed_up.allowance.saturating_add(growth as u64).min(buffer);
        } else {
            backed_up.allowance = backed_up.allowance.saturating_sub(written / WRITTEN_BYTES_TO_SHRINK);
        }
        backed_up.reviewed_at = now;
    }

    fn record_taken(&mut self, bytes: u64, node: &NodeHealth, now: Time, after: Duration) {
        let messages = u32::try_from(bytes / self.mean_publish_bytes.max(1)).unwrap_or(u32::MAX);
        self.taken.record(messages, bytes, now, after);
        let mut intake = node.intake();
        intake.rate.record(messages, bytes, now, after);
        intake.write_pause.record(bytes, now, after.saturating_mul(TURNS));
    }

    /// Whether the broker works at a healthy rate: on this connection, or on the node while this one still gets turns.
    pub fn is_flowing(&self, node: &NodeHealth, now: Time, after: Duration) -> bool {
        if self.taken.is_healthy(now, after) {
            return true;
        }
        let gets_turns = now - self.taken.last_progress() < after.saturating_mul(TURNS);
        if !gets_turns {
            return false;
        }
        let intake = node.intake();
        let is_writing_to_disk = !node.in_alarm() && intake.write_pause.excuses_silence(now, after);
        intake.rate.is_healthy(now, after) || is_writing_to_disk
    }

    pub fn is_stuck(&self, now: Time) -> bool {
        self.backed_up.as_ref().is_some_and(|backed_up| now >= backed_up.trusted_until)
    }

    pub fn within_allowance(&self, backlog: u64) -> bool {
        self.backed_up.as_ref().is_some_and(|backed_up| backlog < SLACK_BYTES + backed_up.allowance)
    }
}
