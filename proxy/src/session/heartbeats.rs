//! Stands in for a peer's heartbeats while damper does not read it, or passes nothing of it on.

use std::time::Duration;

use damper_codec::put;
use damper_policy::Time;

use super::link::{Link, POLL};

#[derive(Default)]
pub struct Heartbeats {
    /// Half the negotiated timeout, or `None` where heartbeats are off.
    pub interval: Option<Duration>,
    pub client: Peer,
    pub broker: Peer,
}

#[derive(Clone, Copy, Default)]
pub struct Peer {
    pub heard_at: Time,
    pub told_at: Time,
    /// Damper is not reading it.
    pub unread: bool,
}

impl Heartbeats {
    fn due_to_broker(&self) -> Option<Time> {
        self.due(self.client, self.broker)
    }

    fn due_to_client(&self) -> Option<Time> {
        self.due(self.broker, self.client)
    }

    /// A peer that is simply silent gets no stand-in, so that the other still notices when it dies.
    fn due(&self, from: Peer, to: Peer) -> Option<Time> {
        self.interval.filter(|_| from.unread || from.heard_at > to.told_at).map(|interval| to.told_at + interval)
    }
}

impl Link {
    pub fn plan_heartbeats(&mut self, reads_client: bool, reads_broker: bool) {
        (self.heartbeats.client.unread, self.heartbeats.broker.unread) = (!reads_client, !reads_broker);
        for due in [self.heartbeats.due_to_broker(), self.heartbeats.due_to_client()].into_iter().flatten() {
            self.wake(due.max(self.now + POLL));
        }
    }

    pub(super) fn send_heartbeats(&mut self) {
        let is_due = |due: Option<Time>| due.is_some_and(|due| due <= self.now);
        if is_due(self.heartbeats.due_to_broker()) && self.to_broker.unsent().is_empty() {
            put::heartbeat(self.to_broker.ahead_of_fences());
        }
        if is_due(self.heartbeats.due_to_client()) && self.to_client.unsent().is_empty() {
            put::heartbeat(self.to_client.tail());
        }
    }
}
