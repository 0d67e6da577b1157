//! The broker's health as one connection sees it. It is told what was sent and answered, and gives the verdicts.

use std::sync::Arc;
use std::time::Duration;

use super::backlog::Backlog;
use super::limit::{Admission, Limit};
use super::meter::SLICES;
use super::node::{Destination, NodeHealth};
use super::wait_clock::{Listening, WaitClock};
use crate::Time;

const UNCONFIRMED_MAY_QUEUE_FOR: Duration = Duration::from_secs(30);
/// Other traffic shows a broker at work, and excuses an overdue confirm for this many more times `shed.after`: if a
/// later publish has been confirmed, and if none has.
const OVERTAKEN_CONFIRM_PATIENCE: u32 = 4;
const LAST_CONFIRM_PATIENCE: u32 = 30;
/// After this many times `shed.after`, a confirm that was overtaken is taken for lost.
const LOST_AFTER: u32 = 10;

/// Why a publish was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShedReason {
    Alarm,
    Stall,
    /// It got no slot under the adaptive limit.
    Limit,
    /// It was forwarded and not answered in time, so it may still arrive.
    Timeout,
    /// Its publisher waits for no confirm, and the buffer is full.
    BufferFull,
}

impl ShedReason {
    pub const ALL: [Self; 5] = [Self::Alarm, Self::Stall, Self::Limit, Self::Timeout, Self::BufferFull];

    pub fn name(self) -> &'static str {
        match self {
            Self::Alarm => "alarm",
            Self::Stall => "stall",
            Self::Limit => "limit",
            Self::Timeout => "timeout",
            Self::BufferFull => "buffer-full",
        }
    }
}

/// A publish that awaits its confirm. Hand it back with `confirmed` or `release`.
pub struct InFlight {
    /// Counts across the connection.
    serial: u64,
    /// `NEVER` until its last byte has gone.
    sent_at: Time,
    bytes: u64,
    /// How many were in flight on the connection when it went.
    ahead: u32,
    /// Its slot at its destination, and how many were in flight there.
    slot: Option<(Destination, u32)>,
}

impl InFlight {
    pub fn sent(&mut self, bytes: u64, now: Time) {
        (self.bytes, self.sent_at) = (bytes, now);
    }

    pub fn sent_at(&self) -> Time {
        self.sent_at
    }
}

/// Each time says when to ask again.
#[derive(Debug, PartialEq, Eq)]
#[must_use]
pub enum Lateness {
    InTime(Time),
    /// It is overdue, but the broker is busy with other publishes.
    Excused(Time),
    TimedOut,
}

pub struct BrokerHealth {
    node: Arc<NodeHealth>,
    /// `shed.after`.
    after: Duration,
    /// Over all of this connection's destinations.
    limit: Limit,
    backlog: Backlog,
    wait_clock: WaitClock,
    /// The address of the one destination that has publishes in flight, or `None` once there are several.
    sole_destination: Option<usize>,
    last_serial: u64,
    newest_confirmed: u64,
    /// The last publish without confirms.
    published_without_confirm_at: Option<Time>,
    /// The broker has left a call unanswered, and has said nothing since.
    is_unresponsive: bool,
    is_blocked: bool,
}

impl BrokerHealth {
    pub fn new(node: Arc<NodeHealth>, after: Duration) -> Self {
        Self {
            node,
            after,
            limit: Limit::default(),
            backlog: Backlog::default(),
            wait_clock: WaitClock::default(),
            sole_destination: None,
            last_serial: 0,
            newest_confirmed: 0,
            published_without_confirm_at: None,
            is_unresponsive: false,
            is_blocked: false,
        }
    }

    #[inline]
    pub fn in_alarm(&self) -> bool {
        self.node.in_alarm()
    }

    /// The broker has said that it does not read this connection.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub fn set_blocked(&mut self, is_blocked: bool) {
        self.is_blocked = is_blocked;
    }

    /// The wait so far was not the broker's fault.
    pub fn start_afresh(&mut self) {
        self.backlog.forgive();
    }

    /// Bytes wait for the broker's socket.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.backlog.is_backed_up()
    }

    /// They have waited too long, with no sign of a healthy broker.
    pub fn is_backlog_overdue(&self, now: Time) -> bool {
        self.backlog.is_stuck(now)
    }

    /// That, or they wait for an alarm.
    #[inline]
    pub fn is_stuck(&self, now: Time) -> bool {
        self.is_backlog_overdue(now) || (self.in_alarm() && self.is_backed_up())
    }

    /// Whether the client may be read while this many of its bytes wait.
    pub fn allows_backlog(&self, bytes: u64) -> bool {
        self.in_alarm() || self.backlog.within_allowance(bytes)
    }

    /// The broker takes this connection's publishes at a healthy rate, however many of them wait.
    fn is_flowing(&self, now: Time) -> bool {
        self.limit.is_healthy(now, self.after) || self.backlog.is_flowing(&self.node, now, self.after)
    }

    pub fn published_without_confirm_at(&self) -> Option<Time> {
        self.published_without_confirm_at
    }

    #[inline]
    pub fn published_without_confirm(&mut self, now: Time) {
        self.published_without_confirm_at = Some(now);
    }

    #[inline]
    pub fn published_bytes(&mut self, bytes: u64, now: Time) {
        self.backlog.published(bytes, now);
    }

    /// `written` bytes went to the socket, and `backlog` bytes remain, of at most `buffer`.
    pub fn wrote(&mut self, written: u64, backlog: u64, buffer: u64, now: Time) {
        self.backlog.review(written, backlog, &self.node, buffer, now, self.after);
    }

    #[inline]
    pub fn set_listening(&mut self, listening: Listening, now: Time) {
        self.wait_clock.set(listening, now);
    }

    pub fn copy_was_answered(&mut self, now: Time) {
        self.wait_clock.copied(now);
    }

    #[inline]
    pub fn answered(&mut self) {
        self.is_unresponsive = false;
    }

    pub fn is_unresponsive(&self) -> bool {
        self.is_unresponsive
    }

    /// Whether to give up on a call that has had `patience` since `asked_at`, or when to ask again.
    pub fn gives_up_on(&mut self, asked_at: Time, patience: Duration, now: Time) -> Result<(), Time> {
        let left = patience.saturating_sub(now - self.wait_clock.blames_from(asked_at, now, self.after));
        self.is_unresponsive |= left.is_zero() && !self.is_flowing(now);
        if self.is_unresponsive || self.is_blocked || self.is_stuck(now) || self.limit.is_stalled() {
            return Ok(());
        }
        Err(if left.is_zero() { self.rates_change_at(now) } else { now + left.min(self.after) })
    }

    fn rates_change_at(&self, now: Time) -> Time {
        now + (self.after / SLICES as u32).max(Duration::from_millis(1))
    }

    /// Publishes time out, on this connection or at that destination, and none is confirmed.
    pub fn is_stalled(&self, destination: Option<&Destination>) -> bool {
        self.limit.is_stalled() || destination.is_some_and(|destination| destination.0.lock().is_stalled())
    }

    /// Why a publish with confirms may not go now.
    #[inline]
    pub fn refusal(&mut self, destination: Option<&Destination>, now: Time) -> Option<ShedReason> {
        if self.in_alarm() {
            return Some(ShedReason::Alarm);
        }
        let (after, mut destination) = (self.after, destination.map(|destination| destination.0.lock()));
        // What is stuck on this connection may be bound for another destination.
        let may_try = destination.as_ref().is_some_and(|limit| limit.in_flight() == 0) && !self.is_blocked;
        let admission = self.limit.admit(may_try, now, after);
        // A trial at the destination would be wasted on a publish that its own connection refuses.
        let shared = destination.as_mut().filter(|_| admission != Admission::Stalled);
        let shared = shared.map_or(Admission::Open, |limit| limit.admit(self.limit.in_flight() == 0, now, after));
        let refusal = match admission.max(shared) {
            Admission::Open if !self.is_backlog_overdue(now) => return None,
            Admission::Open | Admission::Full => ShedReason::Limit,
            Admission::Stalled => ShedReason::Stall,
        };
        let is_healthy = destination.is_some_and(|limit| limit.is_healthy(now, after)) || self.is_flowing(now);
        (!is_healthy).then_some(refusal)
    }

    #[inline]
    pub fn begin_publish(&mut self, destination: Option<&Destination>, now: Time) -> InFlight {
        // Behind publishes to another destination, its latency would say nothing about its own.
        let address = destination.map(|destination| Arc::as_ptr(&destination.0).addr());
        let is_sole = (self.limit.in_flight() == 0 || self.sole_destination == address)
            && self.published_without_confirm_at.is_none_or(|at| now - at > UNCONFIRMED_MAY_QUEUE_FOR);
        (self.sole_destination, self.last_serial) = (address.filter(|_| is_sole), self.last_serial + 1);
        let slot =
            destination.filter(|_| is_sole).map(|destination| (destination.clone(), destination.0.lock().sent()));
        InFlight { serial: self.last_serial, sent_at: Time::NEVER, bytes: 0, ahead: self.limit.sent(), slot }
    }

    /// A publish that `may_have_waited` out an alarm says nothing of the broker's pace.
    #[inline]
    pub fn confirmed(&mut self, publish: InFlight, may_have_waited: bool, now: Time) {
        let (after, waited) = (self.after, self.wait_clock.listened_for(publish.sent_at, now));
        let latency =
            if may_have_waited { Duration::ZERO } else { waited.saturating_sub(self.backlog.patience(after) - after) };
        self.limit.confirmed(publish.ahead, publish.bytes, latency, now, after);
        if let Some((destination, ahead)) = publish.slot {
            destination.0.lock().confirmed(ahead, publish.bytes, latency, now, after);
        }
        self.backlog.confirmed(publish.bytes, latency, &self.node, now, after);
        self.newest_confirmed = self.newest_confirmed.max(publish.serial);
    }

    /// Frees a publish's slots, and learns nothing.
    pub fn release(&mut self, publish: InFlight) {
        self.limit.release();
        publish.slot.inspect(|(destination, _)| destination.0.lock().release());
    }

    pub fn is_lost(&self, publish: &InFlight, now: Time) -> bool {
        publish.serial < self.newest_confirmed && now - publish.sent_at >= self.after.saturating_mul(LOST_AFTER)
    }

    /// `overdue_since` is from when its channel has had an overdue publish, and no older one confirmed.
    pub fn check_confirm(&mut self, publish: &InFlight, overdue_since: Time, now: Time) -> Lateness {
        let (after, patience) = (self.after, self.backlog.patience(self.after));
        let deadline = self.wait_clock.blames_from(publish.sent_at, now, after) + patience;
        if now < deadline {
            // The deadline comes closer once a large copy is made.
            return Lateness::InTime(deadline.min(now + patience));
        }
        if self.excuses(publish, now - overdue_since.max(deadline), now) {
            return Lateness::Excused(self.rates_change_at(now));
        }
        if !self.wait_clock.are_copies_moving(patience, now) {
            self.limit.timed_out(now, after);
        }
        // Its confirm may be among what is unread, so other connections must learn nothing from that.
        let is_unanswered = self.wait_clock.listened_for(publish.sent_at, now) >= patience;
        if let Some((destination, _)) = publish.slot.as_ref().filter(|_| is_unanswered) {
            destination.0.lock().timed_out(now, after);
        }
        Lateness::TimedOut
    }

    fn excuses(&self, publish: &InFlight, overdue_for: Duration, now: Time) -> bool {
        let is_overtaken = publish.serial < self.newest_confirmed;
        if !is_overtaken && self.limit.is_healthy(now, self.after) {
            return true;
        }
        let is_healthy = |(destination, _): &(Destination, _)| destination.0.lock().is_healthy(now, self.after);
        overdue_for
            < self.after.saturating_mul(if is_overtaken { OVERTAKEN_CONFIRM_PATIENCE } else { LAST_CONFIRM_PATIENCE })
            && (self.is_flowing(now) || publish.slot.as_ref().is_some_and(is_healthy))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AFTER: Duration = Duration::from_secs(1);

    fn at(millis: u64) -> Time {
        Time::from_millis(100_000 + millis)
    }

    #[test]
    fn one_connections_stall_refuses_only_its_destination() {
        let node = Arc::<NodeHealth>::default();
        let [mut stuck, mut other] = [(); 2].map(|()| BrokerHealth::new(node.clone(), AFTER));
        let (slow, quick) = (node.destination(b"slow"), node.destination(b"quick"));
        let mut publish = stuck.begin_publish(slow.as_ref(), at(0));
        publish.sent(0, at(0));
        assert_eq!(stuck.check_confirm(&publish, at(999), at(999)), Lateness::InTime(at(1000)));
        assert_eq!(stuck.check_confirm(&publish, at(1000), at(1000)), Lateness::TimedOut);
        assert_eq!(other.refusal(slow.as_ref(), at(1001)), Some(ShedReason::Stall));
        assert_eq!(other.refusal(quick.as_ref(), at(1001)), None);
        stuck.confirmed(publish, false, at(1002));
        assert_eq!(other.refusal(slow.as_ref(), at(1003)), None);
    }

    #[test]
    fn an_answer_that_goes_unread_is_not_late() {
        let mut health = BrokerHealth::new(Arc::default(), AFTER);
        health.set_listening(Listening::ClientLags, at(0));
        health.set_listening(Listening::Yes, at(5000));
        assert_eq!(health.gives_up_on(at(0), AFTER, at(5400)), Err(at(6000)));
        assert_eq!(health.gives_up_on(at(0), AFTER, at(6000)), Ok(()));
    }
}
