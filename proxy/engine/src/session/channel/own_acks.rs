//! Damper's acks of the originals that it has copied, until a close can no longer lose them.
//!
//! The broker's channel keeps acks back while a quorum queue has yet to commit 32 of its commands, and drops them when
//! it ends. Their messages would then come back beside their copies. A `basic.cancel` sends them on, and is answered
//! once the queue has committed it. Where there is no consumer to cancel, or nobody hears the answer, only time helps.

use std::time::Duration;

use damper_broker::queue::QueueKind;
use damper_policy::Time;

use crate::session::delivery::Source;

/// A queue that works at all has committed an ack by then.
const COMMITTED_WITHIN: Duration = Duration::from_secs(10);
/// This is half of the 32 commands at which the broker begins to keep acks back, since the app's own count as well.
const MANY: u32 = 16;
/// A copy takes the broker one write to disk, as an ack does. A close allows this many times as long.
const MARGIN: u32 = 2;
/// A close waits at least this long, in case the copy was quick by chance.
const SHORTEST_WAIT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct OwnAcks {
    /// When damper sent its last ack, unless it has cancelled the consumers since.
    last_at: Option<Time>,
    /// The acks since the queues were last presumed to have caught up.
    burst: Burst,
}

#[derive(Default)]
struct Burst {
    count: u32,
    /// One of them was for a `basic.get`, which has no consumer to cancel.
    has_polled: bool,
    /// When the queues are presumed to have committed all of them.
    committed_by: Time,
}

/// Whether damper must guard its acks for this consumer against a close.
pub fn may_be_kept_back(source: &Source) -> bool {
    let Some(queue) = source.acked_queue() else { return false };
    let may_be_quorum = queue.kind() != Some(QueueKind::Classic);
    // An ordered queue gets few of damper's acks. And a cancel before the close could break its order, since the next
    // single active consumer would start before the unacked messages are back.
    queue.mode().intervenes() && may_be_quorum && !queue.may_be_ordered()
}

impl OwnAcks {
    /// Damper has acked an original, whose copy took this long.
    pub fn note(&mut self, source: &Source, copy_took: Duration, now: Time) {
        if !may_be_kept_back(source) {
            return;
        }
        if now >= self.burst.committed_by {
            self.burst = Burst::default();
        }
        let wait = copy_took.saturating_mul(MARGIN).max(SHORTEST_WAIT);
        self.burst.committed_by = self.burst.committed_by.max(now + wait);
        self.burst.count = self.burst.count.saturating_add(1);
        self.burst.has_polled |= source.polls;
        self.last_at = Some(now);
    }

    /// Whether the channel's consumers are to be cancelled before its close. It is true only once.
    pub fn take_need_to_cancel(&mut self, now: Time) -> bool {
        self.last_at.take().is_some_and(|at| now - at < COMMITTED_WITHIN)
    }

    /// Until when a close must wait for acks that no answer to a cancel vouches for.
    pub fn close_waits_until(&self, hears_answers: bool, now: Time) -> Option<Time> {
        let is_vouched_for = hears_answers && !self.burst.has_polled;
        let must_wait = !is_vouched_for && self.burst.count >= MANY && now < self.burst.committed_by;
        if must_wait { Some(self.burst.committed_by) } else { None }
    }
}
