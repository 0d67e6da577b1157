//! The ways in which damper's own path can fail, each with its fix.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use damper_policy::Time;

/// A trouble that comes and goes is one incident.
const WARN_AGAIN_AFTER: Duration = Duration::from_secs(600);
const ONE_INCIDENT_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    Permission,
    Declare,
    OtherArguments,
    Deleted,
    WaitQueueFull,
    FailedQueueFull,
    QueueFull,
    SideConnection,
    Alarm,
    NameTooLong,
    HeaderTooLarge,
    NoChannel,
    AutoReplay,
    Retention,
    Policy,
    NoAnswer,
}

impl Trouble {
    pub fn name(self) -> &'static str {
        match self {
            Self::Permission => "permission",
            Self::Declare => "declare",
            Self::OtherArguments => "other-arguments",
            Self::Deleted => "deleted",
            Self::WaitQueueFull => "wait-queue-full",
            Self::FailedQueueFull => "failed-queue-full",
            Self::QueueFull => "queue-full",
            Self::SideConnection => "side-connection",
            Self::Alarm => "alarm",
            Self::NameTooLong => "name-too-long",
            Self::HeaderTooLarge => "header-too-large",
            Self::NoChannel => "no-channel",
            Self::AutoReplay => "auto-replay",
            Self::Retention => "retention",
            Self::Policy => "policy",
            Self::NoAnswer => "no-answer",
        }
    }

    /// Whether one fault of the broker can bring it to every queue at once.
    fn is_broker_wide(self) -> bool {
        matches!(self, Self::SideConnection | Self::Alarm | Self::NoAnswer | Self::Declare | Self::Deleted)
    }

    /// What is wrong, what damper does meanwhile, and the fix.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Permission => {
                "the login lacks a permission that damper needs, so failures may be held instead of copied; \
                 `damper check QUEUE --url URL` prints what to grant"
            }
            Self::Declare => {
                "the broker refused one of damper's queues, so failures may be held instead of copied; \
                 lift the limit or fault that it names"
            }
            Self::OtherArguments => {
                "damper's wait queue or exchange exists with other arguments, so failures may be held instead \
                 of copied; delete it once it is empty, and damper declares it again"
            }
            Self::Deleted => {
                "one of damper's queues, bindings or exchanges was deleted, and damper declares it again; \
                 if nobody deleted it, `damper check QUEUE --url URL` looks for an `expires` policy; to remove them \
                 for good use `damper release`"
            }
            Self::WaitQueueFull => {
                "the wait queue is full, so failures are held; fix what fails, or raise retry.max_waiting \
                 and any policy that limits it"
            }
            Self::FailedQueueFull => {
                "the failed queue is full, so messages at the cap are kept unseen until there is room; \
                 use `damper failed replay`, or `export` and then `purge`"
            }
            Self::QueueFull => {
                "the app's queue is full, so its retries stay in the wait queue; drain it or raise its limit"
            }
            Self::SideConnection => {
                "the side connection is down, so failures are held; damper keeps dialling, so check the \
                 broker, the login and its connection limit"
            }
            Self::Alarm => {
                "a broker alarm has blocked the side connection, so failures are held; free memory or disk \
                 on the broker"
            }
            Self::NameTooLong => {
                "the queue's name is too long for damper's suffixes, so failures are held and then parked in \
                 damper.failed; use a name of at most 242 bytes"
            }
            Self::HeaderTooLarge => {
                "a message's headers leave no room for damper's under frame_max, so it is held; raise \
                 frame_max on the broker or send smaller headers"
            }
            Self::NoChannel => {
                "the side connection has no channel left for this queue, so failures are held; raise \
                 channel_max on the broker"
            }
            Self::Policy => {
                "a broker policy applies to damper's queues, so retries may come back early and parked messages may \
                 be deleted; `damper check QUEUE --url URL` prints a policy that exempts them"
            }
            Self::NoAnswer => {
                "the broker has not answered one of damper's copies or calls, so failures may be held and one may be \
                 duplicated; check that damper's queues have a leader and a majority"
            }
            Self::Retention => {
                "the failed queue was not declared with today's settings, so its own retention applies and damper \
                 cannot watch its messages' age; export it, delete it and import, or restore the settings"
            }
            Self::AutoReplay => {
                "auto_replay is off for a failed queue that damper did not declare with today's settings, or that takes \
                 no copies, since a search could spend its delivery limit, and after an edit that was cut off; use `damper failed replay --diagnosis outage`"
            }
        }
    }
}

/// One queue's troubles: whether each is active, and when it was last logged.
#[derive(Default)]
pub struct Troubles(BTreeMap<Trouble, (bool, Time)>);

impl Troubles {
    /// Whether it deserves a warning, or `None` if it had begun already.
    pub fn begin(&mut self, trouble: Trouble, now: Time) -> Option<bool> {
        let (is_active, warned_at) = self.0.entry(trouble).or_insert((false, Time::EPOCH));
        if std::mem::replace(is_active, true) {
            return None;
        }
        let is_news = *warned_at == Time::EPOCH || now - *warned_at >= WARN_AGAIN_AFTER;
        *warned_at = if is_news { now } else { *warned_at };
        Some(is_news)
    }

    pub fn end(&mut self, trouble: Trouble) {
        self.0.entry(trouble).and_modify(|(is_active, _)| *is_active = false);
    }

    pub fn end_all(&mut self) {
        self.0.values_mut().for_each(|(is_active, _)| *is_active = false);
    }

    pub fn active(&self) -> impl Iterator<Item = Trouble> {
        self.0.iter().filter(|(_, (is_active, _))| *is_active).map(|(trouble, _)| *trouble)
    }
}

/// When each trouble was last logged for any queue.
#[derive(Default)]
pub struct Warnings(RefCell<BTreeMap<Trouble, Time>>);

impl Warnings {
    /// A broker that restarts is one incident, however many queues it has. The status shows each.
    pub fn admit(&self, trouble: Trouble, now: Time) -> bool {
        let mut warned_at = self.0.borrow_mut();
        let is_echo = warned_at.get(&trouble).is_some_and(|at| now - *at < ONE_INCIDENT_WITHIN);
        if !is_echo && trouble.is_broker_wide() {
            warned_at.insert(trouble, now);
        }
        !is_echo
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_of_the_broker_is_one_warning_for_all_queues() {
        let warnings = Warnings::default();
        let admitted = |trouble| (0..500).filter(|_| warnings.admit(trouble, Time::from_millis(1))).count();
        assert_eq!([Trouble::SideConnection, Trouble::Permission].map(admitted), [1, 500]);
    }
}
