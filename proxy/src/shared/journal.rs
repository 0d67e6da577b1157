//! Recent events and the worst messages, for the status.

use std::collections::VecDeque;
use std::time::Duration;

use damper_codec::{Header, Property};
use damper_policy::Time;
use parking_lot::Mutex;

const MAX_EVENTS: usize = 100;
const MAX_OFFENDERS: usize = 20;
/// An old offender gives way to any new one.
const OFFENDER_LASTS: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct Event {
    pub at: Time,
    /// A queue's name or a broker's address.
    pub subject: String,
    pub text: String,
}

#[derive(Clone, Debug)]
pub struct Offender {
    pub at: Time,
    pub vhost: String,
    pub queue: String,
    /// Empty where the message has none.
    pub id: String,
    pub routing_key: String,
    pub attempts: u32,
    pub reason: &'static str,
    /// The queues that it goes round, such as `main → retry → main`. Only `observe` reports it.
    pub path: String,
    /// `parked`, `would be parked` or `succeeded after the cap`.
    pub fate: &'static str,
}

#[derive(Default)]
pub struct Journal {
    events: Mutex<VecDeque<Event>>,
    offenders: Mutex<Vec<Offender>>,
}

impl Journal {
    pub fn record(&self, subject: &str, text: String, now: Time) {
        let mut events = self.events.lock();
        events.truncate(MAX_EVENTS - 1);
        events.push_front(Event { at: now, subject: subject.to_owned(), text });
    }

    /// Returns whether it has newly made the list.
    pub fn record_offender(&self, offender: Offender) -> bool {
        let mut offenders = self.offenders.lock();
        let listed = offenders.len();
        // A message that goes on looping has one row.
        offenders.retain(|old| {
            [&old.vhost, &old.queue, &old.id, &old.routing_key]
                != [&offender.vhost, &offender.queue, &offender.id, &offender.routing_key]
        });
        let is_new = offenders.len() == listed;
        if offenders.len() == MAX_OFFENDERS {
            offenders.retain(|old| offender.at - old.at < OFFENDER_LASTS);
        }
        let rank = offenders.partition_point(|worse| worse.attempts > offender.attempts);
        offenders.insert(rank, offender);
        offenders.truncate(MAX_OFFENDERS);
        is_new && rank < MAX_OFFENDERS
    }

    /// Newest first.
    pub fn events(&self) -> Vec<Event> {
        self.events.lock().iter().cloned().collect()
    }

    /// Most attempts first.
    pub fn offenders(&self) -> Vec<Offender> {
        self.offenders.lock().clone()
    }
}

/// What people know a message by.
pub fn message_id(header: &Header<'_>) -> String {
    let id = header.get(Property::MessageId).or(header.get(Property::CorrelationId));
    String::from_utf8_lossy(id.unwrap_or_default()).into_owned()
}
