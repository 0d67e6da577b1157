//! The broker's health as one connection sees it. It is told what was sent and answered, and gives the verdicts.

use std::rc::Rc;
use std::time::Duration;

use super::backlog::Backlog;
use super::limit::{Admission, Limit};
use super::meter::SLICES;
use super::node::{Destination, NodeHealth};
use super::wait_clock::{Listening, WaitClock};
use crate::Time;

/// A publish without confirms may still be ahead of later ones in the broker for this long. Nothing tells when it is done.
const UNCONFIRMED_MAY_QUEUE_FOR: Duration = Duration::from_secs(30);
/// Other traffic shows a broker at work, and excuses an overdue confirm for this many more times `shed.after`. It is short
/// once a later publish has been confirmed, since that suggests that this one is stuck.
const OVERTAKEN_CONFIRM_PATIENCE: u32 = 4;
/// Where none has, the publish may only be at the end of a long line.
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
    /// It counts the publishes of all the connection's channels.
    serial: u64,
    /// It is `NEVER` until its last byte has gone.
    sent_at: Time,
    bytes: u64,
    /// How many were in flight on the connection when it went.
    ahead: u32,
    slot: Option<Slot>,
    /// The stalled destination that it went to without a slot. Its confirm still shows that the stall is over.
    trial_of: Option<Destination>,
}

/// A publish's place under its destination's limit.
struct Slot {
    destination: Destination,
    /// How many were in flight there when it went.
    ahead: u32,
}

impl InFlight {
    pub fn sent(&mut self, bytes: u64, now: Time) {
        self.bytes = bytes;
        self.sent_at = now;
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
    node: Rc<NodeHealth>,
    /// `shed.after`.
    after: Duration,
    /// The connection's own limit, over all of its destinations.
    limit: Limit,
    backlog: Backlog,
    wait_clock: WaitClock,
    /// The address of the one destination that has publishes in flight, or `None` once there are several.
    sole_destination: Option<usize>,
    last_serial: u64,
    newest_confirmed: u64,
    published_without_confirm_at: Option<Time>,
    /// The broker has left a call unanswered, and has said nothing since.
    is_unresponsive: bool,
    is_blocked: bool,
}

impl BrokerHealth {
    pub fn new(node: Rc<NodeHealth>, after: Duration) -> Self {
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

    /// Those bytes have waited too long, with no sign of a healthy broker.
    pub fn is_backlog_overdue(&self, now: Time) -> bool {
        self.backlog.is_stuck(now)
    }

    /// The backlog is overdue, or waits for an alarm.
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

    /// Returns `Ok` to give up on a call that has had `patience` since `asked_at`, or else when to ask again.
    pub fn gives_up_on(&mut self, asked_at: Time, patience: Duration, now: Time) -> Result<(), Time> {
        let waited = now - self.wait_clock.blames_from(asked_at, now, self.after);
        let is_overdue = waited >= patience;
        if is_overdue && !self.is_flowing(now) {
            self.is_unresponsive = true;
        }
        if self.is_unresponsive || self.is_blocked || self.is_stuck(now) || self.limit.is_stalled() {
            return Ok(());
        }
        if is_overdue {
            return Err(self.rates_change_at(now));
        }
        Err(now + (patience - waited).min(self.after))
    }

    /// When a broker that looks healthy now may first look otherwise.
    fn rates_change_at(&self, now: Time) -> Time {
        now + (self.after / SLICES as u32).max(Duration::from_millis(1))
    }

    /// Publishes time out, on this connection or at that destination, and none is confirmed.
    pub fn is_stalled(&self, destination: Option<&Destination>) -> bool {
        self.limit.is_stalled() || destination.is_some_and(|destination| destination.0.borrow_mut().is_stalled())
    }

    /// Why a publish with confirms may not go now.
    #[inline]
    pub fn refusal(&mut self, destination: Option<&Destination>, now: Time) -> Option<ShedReason> {
        if self.in_alarm() {
            return Some(ShedReason::Alarm);
        }
        let mut destination_limit = destination.map(|destination| destination.0.borrow_mut());
        let reason = match self.admission(destination_limit.as_deref_mut(), now) {
            Admission::Open if !self.is_backlog_overdue(now) => return None,
            Admission::Open | Admission::Full => ShedReason::Limit,
            Admission::Stalled => ShedReason::Stall,
        };
        let is_destination_healthy = destination_limit.is_some_and(|limit| limit.is_healthy(now, self.after));
        if is_destination_healthy || self.is_flowing(now) { None } else { Some(reason) }
    }

    /// The stricter of the connection's limit and the destination's.
    #[inline]
    fn admission(&mut self, destination: Option<&mut Limit>, now: Time) -> Admission {
        // What is stuck on this connection may be bound for another destination.
        let is_destination_idle = destination.as_ref().is_some_and(|limit| limit.in_flight() == 0);
        let own = self.limit.admit(is_destination_idle && !self.is_blocked, now, self.after);
        // A trial at the destination would be wasted on a publish that its own connection refuses.
        if own == Admission::Stalled {
            return own;
        }
        let Some(destination) = destination else { return own };
        let is_connection_idle = self.limit.in_flight() == 0;
        own.max(destination.admit(is_connection_idle, now, self.after))
    }

    /// Takes the slots for a publish.
    #[inline]
    pub fn begin_publish(&mut self, destination: Option<&Destination>, now: Time) -> InFlight {
        // Behind publishes to another destination, its latency would say nothing about its own. It takes no slot there.
        let address = destination.map(|destination| Rc::as_ptr(&destination.0).addr());
        let follows_others = self.limit.in_flight() > 0 && self.sole_destination != address;
        let follows_unconfirmed =
            self.published_without_confirm_at.is_some_and(|at| now - at <= UNCONFIRMED_MAY_QUEUE_FOR);
        let mut slot = None;
        let mut trial_of = None;
        self.sole_destination = None;
        if let Some(destination) = destination
            && !follows_others
            && !follows_unconfirmed
        {
            self.sole_destination = address;
            slot = Some(Slot { destination: destination.clone(), ahead: destination.0.borrow_mut().sent() });
        } else if let Some(destination) = destination
            && destination.0.borrow().is_stalled()
        {
            trial_of = Some(destination.clone());
        }
        self.last_serial += 1;
        InFlight { serial: self.last_serial, sent_at: Time::NEVER, bytes: 0, ahead: self.limit.sent(), slot, trial_of }
    }

    /// A publish that `may_have_waited` out an alarm says nothing of the broker's pace.
    #[inline]
    pub fn confirmed(&mut self, publish: InFlight, may_have_waited: bool, now: Time) {
        let waited = self.wait_clock.listened_for(publish.sent_at, now);
        let latency =
            if may_have_waited { Duration::ZERO } else { waited.saturating_sub(self.backlog.extra_patience()) };
        self.limit.confirmed(publish.ahead, publish.bytes, latency, now, self.after);
        if let Some(slot) = publish.slot {
            slot.destination.0.borrow_mut().confirmed(slot.ahead, publish.bytes, latency, now, self.after);
        }
        if let Some(destination) = publish.trial_of {
            destination.0.borrow_mut().end_stall();
        }
        self.backlog.confirmed(publish.bytes, latency, &self.node, now, self.after);
        self.newest_confirmed = self.newest_confirmed.max(publish.serial);
    }

    /// Frees a publish's slots, and learns nothing.
    pub fn release(&mut self, publish: InFlight) {
        self.limit.release();
        if let Some(slot) = publish.slot {
            slot.destination.0.borrow_mut().release();
        }
    }

    /// A later publish has been confirmed.
    fn is_overtaken(&self, publish: &InFlight) -> bool {
        publish.serial < self.newest_confirmed
    }

    pub fn is_lost(&self, publish: &InFlight, now: Time) -> bool {
        self.is_overtaken(publish) && now - publish.sent_at >= self.after.saturating_mul(LOST_AFTER)
    }

    /// `overdue_since` is from when its channel has had an overdue publish, and no older one confirmed.
    pub fn check_confirm(&mut self, publish: &InFlight, overdue_since: Time, now: Time) -> Lateness {
        let after = self.after;
        let patience = self.backlog.patience(after);
        let deadline = self.wait_clock.blames_from(publish.sent_at, now, after) + patience;
        if now < deadline {
            // The deadline comes closer once a large copy is made.
            return Lateness::InTime(deadline.min(now + patience));
        }
        let overdue_for = now - overdue_since.max(deadline);
        if self.excuses(publish, overdue_for, now) {
            return Lateness::Excused(self.rates_change_at(now));
        }
        // A broker that takes damper's copies has not stalled.
        if !self.wait_clock.are_copies_moving(patience, now) {
            self.limit.timed_out(now, after);
        }
        // Its confirm may be among what is unread, so other connections must learn nothing from that.
        let is_unanswered = self.wait_clock.listened_for(publish.sent_at, now) >= patience;
        if is_unanswered && let Some(slot) = &publish.slot {
            slot.destination.0.borrow_mut().timed_out(now, after);
        }
        Lateness::TimedOut
    }

    /// Whether the broker is busy enough with other publishes to be late with this one.
    fn excuses(&self, publish: &InFlight, overdue_for: Duration, now: Time) -> bool {
        let is_overtaken = self.is_overtaken(publish);
        // The broker is working through the publishes ahead of it, and will get there.
        if !is_overtaken && self.limit.is_healthy(now, self.after) {
            return true;
        }
        let times_after = if is_overtaken { OVERTAKEN_CONFIRM_PATIENCE } else { LAST_CONFIRM_PATIENCE };
        if overdue_for >= self.after.saturating_mul(times_after) {
            return false;
        }
        let is_destination_healthy =
            publish.slot.as_ref().is_some_and(|slot| slot.destination.0.borrow_mut().is_healthy(now, self.after));
        is_destination_healthy || self.is_flowing(now)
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
        let node = Rc::<NodeHealth>::default();
        let mut stuck = BrokerHealth::new(node.clone(), AFTER);
        let mut other = BrokerHealth::new(node.clone(), AFTER);
        let slow = node.destination(b"slow");
        let quick = node.destination(b"quick");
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
    fn a_trial_ends_a_stall_even_if_it_took_no_slot() {
        let node = Rc::<NodeHealth>::default();
        let mut health = BrokerHealth::new(node.clone(), AFTER);
        let queue = node.destination(b"q");
        let mut lost = health.begin_publish(queue.as_ref(), at(0));
        lost.sent(0, at(0));
        assert_eq!(health.check_confirm(&lost, at(1000), at(1000)), Lateness::TimedOut);
        health.published_without_confirm(at(2000));
        assert_eq!(health.refusal(queue.as_ref(), at(4000)), None, "that is the trial");
        let mut trial = health.begin_publish(queue.as_ref(), at(4000));
        trial.sent(0, at(4000));
        health.confirmed(trial, false, at(4010));
        assert_eq!(health.refusal(queue.as_ref(), at(4020)), None);
    }

    #[test]
    fn an_answer_that_goes_unread_is_not_late() {
        let mut health = BrokerHealth::new(Rc::default(), AFTER);
        health.set_listening(Listening::ClientLags, at(0));
        health.set_listening(Listening::Yes, at(5000));
        assert_eq!(health.gives_up_on(at(0), AFTER, at(5400)), Err(at(6000)));
        assert_eq!(health.gives_up_on(at(0), AFTER, at(6000)), Ok(()));
    }
}
