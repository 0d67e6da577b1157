//! Recent events and the worst messages, for the status, and the limit on log lines in a storm.

use std::collections::VecDeque;
use std::time::Duration;

use damper_codec::{Header, Property};
use damper_policy::Time;
use parking_lot::Mutex;

const MAX_EVENTS: usize = 100;
const MAX_OFFENDERS: usize = 20;
/// An old offender gives way to any new one.
const OFFENDER_LASTS: Duration = Duration::from_secs(600);
const LINES_A_WINDOW: u64 = 50;
const LOG_WINDOW: Duration = Duration::from_secs(10);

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
    message_lines: Mutex<LogWindow>,
    connection_lines: Mutex<LogWindow>,
}

#[derive(Default)]
struct LogWindow {
    began_at: Time,
    lines: u64,
    suppressed: u64,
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

    /// Whether a line about one message may be logged, and if so how many were suppressed before it.
    pub fn may_log(&self, now: Time) -> Option<u64> {
        self.message_lines.lock().admit(now)
    }

    /// The same for a line about one connection.
    pub fn may_log_connection(&self, now: Time) -> Option<u64> {
        self.connection_lines.lock().admit(now)
    }
}

impl LogWindow {
    fn admit(&mut self, now: Time) -> Option<u64> {
        if now - self.began_at >= LOG_WINDOW {
            (self.began_at, self.lines) = (now, 0);
        }
        self.lines += 1;
        if self.lines > LINES_A_WINDOW {
            self.suppressed += 1;
            return None;
        }
        Some(std::mem::take(&mut self.suppressed))
    }
}

/// What people know a message by.
pub fn message_id(header: &Header<'_>) -> String {
    let id = header.get(Property::MessageId).or(header.get(Property::CorrelationId));
    String::from_utf8_lossy(id.unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_lines_is_cut_and_counted() {
        let journal = Journal::default();
        assert_eq!((0..80).filter_map(|_| journal.may_log(Time::from_millis(20_000))).count(), 50);
        assert_eq!(journal.may_log(Time::from_millis(30_000)), Some(30));
    }
}
